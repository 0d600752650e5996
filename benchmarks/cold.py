"""The first call: with nothing cached, and in a second process with everything cached."""

from __future__ import annotations

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence

import triton

from autotune import autotune
from benchmarks import subjects
from benchmarks.harness import Result, in_new_process
from tests import standin

_KEY = ["M", "N", "K"]


def tuning(rounds: int = 9) -> Iterator[Result]:
    seconds: dict[str, list[float]] = {"ours": [], "triton": []}
    for _ in range(rounds):
        for tuner, times in seconds.items():
            with tempfile.TemporaryDirectory() as empty:
                times.append(in_new_process(first_call, tuner, TRITON_CACHE_DIR=empty, AUTOTUNE_CACHE_DIR=empty))
    ours, theirs = map(statistics.median, seconds.values())
    yield Result(
        "cold tuning, 24 matmul configs",
        ours / theirs,
        f"ours {ours:.1f} s, triton.autotune {theirs:.1f} s",
        0.55,
        0.50,
    )


def large_spaces(seeds: Sequence[int] = (0, 1, 2)) -> Iterator[Result]:
    """Samples of a space in which many configs cannot fit, or must spill."""
    seconds = {}
    for seed, tuner in itertools.product(seeds, ("ours", "triton")):
        with tempfile.TemporaryDirectory() as empty:
            caches = {"TRITON_CACHE_DIR": empty, "AUTOTUNE_CACHE_DIR": empty}
            seconds[tuner, seed] = in_new_process(first_call, tuner, False, seed, **caches)
    ours, theirs = (sum(seconds[tuner, seed] for seed in seeds) for tuner in ("ours", "triton"))
    each = ", ".join(f"{seconds['ours', seed]:.1f} s of {seconds['triton', seed]:.1f} s" for seed in seeds)
    yield Result("cold tuning, 3 samples of 40 matmul configs", ours / theirs, each, 0.15, 0.05)


def second_process(rounds: int = 9) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRITON_CACHE_DIR": folder, "AUTOTUNE_CACHE_DIR": folder}
        in_new_process(first_call, "ours", **caches)
        runs = [
            [in_new_process(first_call, tuner, True, **caches) for tuner in ("ours", "plain")] for _ in range(rounds)
        ]
    ours, plain = (statistics.median(column) * 1e3 for column in zip(*runs, strict=True))
    yield Result(
        "first call of a second process, ms added", ours - plain, f"ours {ours:.1f} ms, plain jit {plain:.1f} ms", 10, 2
    )


def first_call(tuner: str, started: bool = False, sample: int | None = None) -> float:
    """Seconds. With `started`, another kernel is launched first: Triton's own start-up, mostly a hash of its
    libraries, is the same on both sides, and varies by more than the difference to be measured."""
    standin.install()
    if started:
        subjects.add_kernel()[(1,)](*subjects.add_arguments("cpu"), BLOCK=256)
    kernel, arguments = subjects.matmul_kernel(), subjects.matmul_arguments("cpu")
    configs = subjects.MATMUL_CONFIGS if sample is None else random.Random(sample).sample(subjects.LARGE_SPACE, 40)
    config = subjects.MATMUL_CONFIGS[0].all_kwargs() if tuner == "plain" else {}
    if tuner != "plain":
        decorator = autotune if tuner == "ours" else triton.autotune
        kernel = decorator(configs, _KEY, do_bench=subjects.one_launch)(kernel)
    start = time.perf_counter()
    kernel[subjects.matmul_grid](*arguments, **config)
    return time.perf_counter() - start
