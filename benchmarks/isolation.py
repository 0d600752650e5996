"""What tuning in a worker costs, against tuning the same configs in process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Result, in_new_process

_CONFIGS, _BEST, _TIMEOUT, _ROUNDS = 200, 137, 0.5, 5
_ENDINGS = ("segfault", "abort", "exit", "overrun", "hang")
_BAD = {block: _ENDINGS[place % len(_ENDINGS)] for place, block in enumerate(range(5, _CONFIGS, 10))}
_GOOD = [block for block in range(_CONFIGS) if block not in _BAD]


def run() -> Iterator[Result]:
    shared_before, mark = set(os.listdir("/dev/shm")), uuid.uuid4().hex
    found = in_new_process(measure, BENCHMARK_MARK=mark)
    left = _processes_marked(mark) + len(set(os.listdir("/dev/shm")) - shared_before)
    here, there, troubled = found["in process"], found["isolated"], found["with bad configs"]
    waited = _TIMEOUT * sum(ending == "hang" for ending in _BAD.values())

    detail = (
        f"{len(_GOOD)} configs: {there:.2f} s, and {here:.2f} s in process; the first worker {found['start']:.1f} s"
    )
    yield Result("isolation, ms for each healthy config", (there - here) / len(_GOOD) * 1e3, detail, 5)
    detail = f"{troubled:.1f} s with {len(_BAD)} bad configs, {waited:g} s of it waiting for timeouts"
    yield Result("isolation, s for each crash or hang", (troubled - there - waited) / len(_BAD), detail, 1)
    yield Result("isolation, configs with the wrong status", found["misjudged"], f"of {_CONFIGS}, in each round", 0)
    yield Result("isolation, rounds with the wrong winner", found["wrong winners"], f"of {_ROUNDS}", 0)
    yield Result("isolation, processes and shared memory left", left, "", 0)


def measure() -> dict[str, float]:
    import torch

    from autotune import Space, autotune

    def double(x: Any, out: Any, BLOCK: int) -> None:
        ending = _BAD.get(BLOCK)
        if ending == "segfault":
            ctypes.string_at(0)
        elif ending == "abort":
            os.abort()
        elif ending == "exit":
            os._exit(1)
        elif ending == "overrun":
            ctypes.memset(out.data_ptr() + out.nbytes, 0, 16)
        elif ending == "hang":
            ctypes.PyDLL(None).pause()
        done = time.perf_counter() + (100e-6 if BLOCK == _BEST else 150e-6 + BLOCK * 1e-6)
        torch.mul(x, 2, out=out)
        while time.perf_counter() < done:
            pass

    def tune(blocks: list[int], **options: Any) -> tuple[float, Any]:
        kernel = autotune(Space(BLOCK=blocks), strategy="exhaustive", reference=lambda x: 2 * x, **options)(double)
        started = time.perf_counter()
        report = kernel.tune(torch.randn(4096), torch.empty(4096))
        return time.perf_counter() - started, report

    tune(_GOOD[:2])
    start, _ = tune(_GOOD[:2], timeout=_TIMEOUT)
    runs = {"in process": (_GOOD, None), "isolated": (_GOOD, _TIMEOUT), "with bad configs": (range(_CONFIGS), _TIMEOUT)}
    rounds = [
        {name: tune(list(blocks), timeout=limit) for name, (blocks, limit) in runs.items()} for _ in range(_ROUNDS)
    ]
    reports = [found["with bad configs"][1] for found in rounds]
    expected = dict.fromkeys(_GOOD, "ok") | {b: "timeout" if how == "hang" else "fault" for b, how in _BAD.items()}
    statuses = [{(trial.config["BLOCK"], trial.status) for trial in report.trials} for report in reports]
    return {
        "start": start,
        "misjudged": max(len(expected.items() - found) for found in statuses),
        "wrong winners": sum(report.best != {"BLOCK": _BEST} for report in reports),
        **{name: statistics.median(found[name][0] for found in rounds) for name in runs},
    }


def _processes_marked(mark: str) -> int:
    count = 0
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            count += mark.encode() in environment.read_bytes()
    return count
