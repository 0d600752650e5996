"""On a real GPU, against `triton.autotune` on the same configs, each with its own default timer."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.testing

from autotune import autotune
from benchmarks import launch, subjects
from benchmarks.harness import Result, in_new_process
from tests import emulation

_SIZES = 2048, 512, 4096


def run() -> Iterator[Result]:
    if emulation.ACTIVE:
        raise SystemExit("The GPU benchmarks need a real GPU: the emulation's times are the host's.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    outcomes = []
    for tuner in "ours", "triton":
        with tempfile.TemporaryDirectory() as empty:
            outcomes.append(in_new_process(tune_sizes, tuner, TRITON_CACHE_DIR=empty, AUTOTUNE_CACHE_DIR=empty))
    kernel = subjects.matmul_kernel()
    for size, (our_seconds, ours), (their_seconds, theirs) in zip(_SIZES, *outcomes, strict=True):
        state = "empty compiler cache" if size == _SIZES[0] else "compiled already"
        detail = f"ours {our_seconds:.2f} s, triton.autotune {their_seconds:.2f} s"
        yield Result(f"tuning time, matmul {size}, {state}", our_seconds / their_seconds, detail, 0.60, 0.50)
        arguments = subjects.matmul_arguments("cuda", size)
        rounds = [[_time_ms(kernel, arguments, config) for config in (ours, theirs)] for _ in range(5)]
        our_ms, their_ms = (statistics.median(column) for column in zip(*rounds, strict=True))
        detail = f"ours {our_ms * 1e3:.1f} us, triton.autotune {their_ms * 1e3:.1f} us, by triton.testing.do_bench"
        yield Result(f"winner's time, matmul {size}", our_ms / their_ms, detail, 1.03, 1.0)
    # The targets are set for the stand-in driver; here both sides also pay for the real one.
    yield from (Result(result.name, result.value, result.detail) for result in launch.run("cuda"))


def tune_sizes(tuner: str) -> list[tuple[float, dict[str, Any]]]:
    decorator = autotune if tuner == "ours" else triton.autotune
    kernel = decorator(subjects.MATMUL_CONFIGS, ["M", "N", "K"])(subjects.matmul_kernel())
    outcomes = []
    for size in _SIZES:
        arguments = subjects.matmul_arguments("cuda", size)
        torch.cuda.synchronize()
        start = time.perf_counter()
        kernel[subjects.matmul_grid](*arguments)
        torch.cuda.synchronize()
        outcomes.append((time.perf_counter() - start, kernel.best_config.all_kwargs()))
    return outcomes


def _time_ms(kernel: Any, arguments: tuple[Any, ...], config: dict[str, Any]) -> float:
    return float(
        triton.testing.do_bench(lambda: kernel[subjects.matmul_grid](*arguments, **config), return_mode="median")
    )
