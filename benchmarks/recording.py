"""What recording adds to a warm launch, and how it grows with the number of distinct calls."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton

from autotune import autotune, mode
from autotune.batch.recorded import RecordedCalls
from autotune.cli.calls import listing
from autotune.recording import recorder
from autotune.recording.folder import Recording
from benchmarks import subjects
from benchmarks.harness import Result, host_us, in_new_process
from tests import standin
from tests.support import peak_mib


def run() -> Iterator[Result]:
    standin.install()
    add = subjects.ADD_CONFIGS, ["n"], subjects.add_kernel, subjects.add_arguments("cpu"), subjects.add_grid
    sizes, arguments = ["M", "N", "K"], subjects.matmul_arguments("cpu")
    matmul = subjects.MATMUL_CONFIGS[:2], sizes, subjects.matmul_kernel, arguments, subjects.matmul_grid
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AUTOTUNE_RECORD=folder):
        yield _warm_launch("matmul", *matmul)
        yield _warm_launch("add", *add)
        recorder.current().writer.flush()
    few, many = (in_new_process(record_and_plan, count) for count in (10_000, 100_000))
    for place, (what, unit) in enumerate([("time", "s"), ("memory", "MiB")]):
        detail = f"{many[place]:.1f} {unit} and {few[place]:.1f} {unit}"
        yield Result(f"100,000 distinct calls over 10,000, {what}", many[place] / few[place], detail, 12, 10)


def _warm_launch(name: str, configs: Any, key: list[str], make: Any, args: tuple[Any, ...], grid: Any) -> Result:
    ours, theirs = (tuner(configs, key, do_bench=subjects.one_launch)(make()) for tuner in (autotune, triton.autotune))
    us = host_us({"ours": lambda: ours[grid](*args), "triton.autotune": lambda: theirs[grid](*args)})
    detail = ", ".join(f"{who} {each:.2f} us" for who, each in us.items())
    return Result(f"warm launch while recording, {name}", us["ours"] / us["triton.autotune"], detail, 0.35, 0.20)


def record_and_plan(count: int) -> tuple[float, float]:
    """The seconds and the growth of the peak MiB to record calls of as many lengths, list them and plan a run."""
    standin.install().reset(recording=False)
    kernel = autotune(subjects.ADD_CONFIGS, ["n"], buckets={"n": "pow2"})(subjects.add_kernel())
    end = 100_018  # The lengths start above those of the warm-up, whose repeats would not be recorded.
    x, y, out, _ = subjects.add_arguments("cpu", end)
    with tempfile.TemporaryDirectory() as folder, mode("off"):
        for n in 1, 16, 17:  # Compiling is not what is measured.
            kernel[subjects.add_grid](x, y, out, n)
        os.environ["AUTOTUNE_RECORD"], before, started = folder, peak_mib(), time.perf_counter()
        for n in range(end - count, end):
            kernel[subjects.add_grid](x[:n], y[:n], out[:n], n)
        recorder.current().writer.flush()
        recording = Recording(Path(folder))
        assert list(listing(recording.signatures))[-1].endswith(f"{count:,} calls")
        op = RecordedCalls(recording)
        assert op.source.kernels and all(op.parcel(shape).sample for shape in op.signatures)
        return time.perf_counter() - started, peak_mib() - before
