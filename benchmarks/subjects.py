"""The kernels that the benchmarks tune. Each function makes a new one, so that no two tuners share a cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

ADD_CONFIGS = [triton.Config({"BLOCK": block}) for block in (256, 1024)]
MATMUL_CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps)
    for m, n, k, warps in itertools.product((32, 64, 128), (64, 128), (32, 64), (4, 8))
]
_BLOCKS = (32, 64, 128, 256)
LARGE_SPACE = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in itertools.product(_BLOCKS, _BLOCKS, (32, 64, 128), (2, 4, 8), (2, 3, 4, 5))
]


def add_kernel() -> Any:
    @triton.jit
    def add(x, y, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = None if EVEN else i < n
        tl.store(out + i, tl.load(x + i, mask) + tl.load(y + i, mask), mask)

    return add


def matmul_kernel() -> Any:
    @triton.jit
    def matmul(
        a, b, c, M, N, K, am, ak, bk, bn, cm, cn,
        BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN: tl.constexpr = False,
    ):  # fmt: skip
        rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            left = tl.load(a + rows * am + k[None, :] * ak, (rows < M) & ((k[None, :] < K) | EVEN), 0.0)
            right = tl.load(b + k[:, None] * bk + columns * bn, (columns < N) & ((k[:, None] < K) | EVEN), 0.0)
            total = tl.dot(left, right, total)
        tl.store(c + rows * cm + columns * cn, total, (rows < M) & (columns < N))

    return matmul


def add_arguments(device: str, n: int = 4096) -> tuple[Any, ...]:
    return *(torch.randn(n, device=device) for _ in range(3)), n


def matmul_arguments(device: str, size: int = 256) -> tuple[Any, ...]:
    a, b, c = (torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(3))
    return a, b, c, size, size, size, *a.stride(), *b.stride(), *c.stride()


def add_grid(meta: Mapping[str, int]) -> tuple[int]:
    return ((meta["n"] + meta["BLOCK"] - 1) // meta["BLOCK"],)


def matmul_grid(meta: Mapping[str, int]) -> tuple[int, int]:
    return -(-meta["M"] // meta["BLOCK_M"]), -(-meta["N"] // meta["BLOCK_N"])


def one_launch(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """A `do_bench` for the stand-in driver, where there is no time to measure."""
    call()
    return [1.0] * len(quantiles)
