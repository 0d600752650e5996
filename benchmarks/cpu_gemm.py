"""The tuned C GEMM against `torch.mm`, both on one thread."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import profiler
from autotune_kernels.demos import on_cpu
from benchmarks.harness import Result


def run() -> Iterator[Result]:
    with on_cpu(512) as demo:
        best = demo.run().best
        rounds = [[profiler.bench(call, device="cpu").median_us for call in (demo.run, demo.peer)] for _ in range(15)]
    ours, theirs = (demo.flops / statistics.median(column) / 1e3 for column in zip(*rounds, strict=True))
    detail = f"ours {ours:.0f} GFLOP/s, torch.mm {theirs:.0f} GFLOP/s, with {best}"
    yield Result("cpu_gemm at 512, speed", ours / theirs, detail, 0.6, 0.9, higher_is_better=True)
