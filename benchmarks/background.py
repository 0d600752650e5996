"""The latency of calls of the C GEMM while it is tuned in the background, and the quality of the winner."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import profiler
from autotune import mode
from autotune_kernels.cpu_gemm import cpu_gemm
from benchmarks.harness import Result, in_new_process

_SIZE = 256


def run() -> Iterator[Result]:
    outcomes = {}
    for name in "background", "tune":
        with tempfile.TemporaryDirectory() as empty:
            outcomes[name] = in_new_process(serve, name, AUTOTUNE_CACHE_DIR=empty, XDG_CACHE_HOME=empty)
    (winner, latencies), (tuned, (stall,)) = outcomes["background"], outcomes["tune"]
    first, later, median = latencies[0], sorted(latencies[1:]), statistics.median(latencies[1:])
    detail = f"{len(later):,} calls in {sum(later):.0f} s; the first took {first:.2f} s, and under tune {stall:.1f} s"
    yield Result("background, median latency, ms", median * 1e3, detail)
    yield Result("background, 99th percentile, ms", later[int(0.99 * len(later))] * 1e3, "")
    yield Result("background, most added to a call, ms", (later[-1] - median) * 1e3, "", 50)
    slow = sum(each - median for each in later if each > median + 0.005) / sum(later)
    yield Result("background, share of the time in slices", slow, "calls that took over 5 ms longer", 0.05)
    a, b, c = torch.randn(3, _SIZE, _SIZE)
    built = [cpu_gemm.fn(_SIZE, _SIZE, _SIZE, **config) for config in (winner, tuned)]
    rounds = [
        [profiler.bench(lambda run=run: run(a, b, c), device="cpu").median_us for run in built] for _ in range(15)
    ]
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    yield Result("background, winner's time over that of tune's", ours / theirs, f"{ours:.0f} us and {theirs:.0f} us")


def serve(name: str) -> tuple[dict[str, Any], list[float]]:
    """Call the kernel without a pause until it is tuned. Returns the winner, and the seconds of each call."""
    torch.set_num_threads(1)
    (a, b, c), latencies = torch.randn(3, _SIZE, _SIZE), list[float]()
    with mode(name):
        gemm = cpu_gemm(_SIZE, _SIZE, _SIZE)
        while gemm.report is None or gemm.report.source == "fallback":
            started = time.perf_counter()
            gemm(a, b, c)
            latencies.append(time.perf_counter() - started)
    return gemm.report.best, latencies
