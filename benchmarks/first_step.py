"""The time to the end of a first training step of fla's gated delta rule, with empty caches.

It needs CUDA and fla. On the emulation, set EMULATED_CUDA_COMPUTE=0: what is measured is then compiling.
"""

from __future__ import annotations

import functools
import importlib.util
import tempfile
import time
from collections.abc import Iterator

import torch

from autotune import patch_triton
from benchmarks.harness import Result, in_new_process


def run() -> Iterator[Result]:
    if not importlib.util.find_spec("fla"):
        print("fla is not installed, so the first step was not measured.")
        return
    for mode, must, goal in ("background", 0.15, 0.08), ("tune", 0.60, 0.50):
        yield compared(f"first step of fla, {mode}", seconds_with_empty_caches(True, AUTOTUNE_MODE=mode), must, goal)


def compared(name: str, seconds: float, must: float, goal: float) -> Result:
    theirs = _tritons_seconds()
    return Result(name, seconds / theirs, f"ours {seconds:.1f} s, triton.autotune {theirs:.1f} s", must, goal)


def seconds_with_empty_caches(is_ours: bool, **variables: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return float(in_new_process(first_step, is_ours, TRITON_CACHE_DIR=empty, AUTOTUNE_CACHE_DIR=empty, **variables))


@functools.cache
def _tritons_seconds() -> float:
    return seconds_with_empty_caches(False)


def first_step(is_ours: bool, length: int = 512) -> float:
    if is_ours:
        patch_triton(all_kernels=True)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = torch.randn(3, 1, length, 4, 128, device="cuda", dtype=torch.bfloat16)
    decay, beta = -torch.rand(1, length, 4, device="cuda"), torch.rand(1, length, 4, device="cuda", dtype=q.dtype)
    inputs = [tensor.requires_grad_() for tensor in (q / 11, k / 11, v.clone(), decay, beta)]
    torch.cuda.synchronize()
    started = time.perf_counter()
    chunk_gated_delta_rule(*inputs)[0].sum().backward()
    torch.cuda.synchronize()
    return time.perf_counter() - started
