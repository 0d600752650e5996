"""Optimizer steps and other updates in place, with learning rates as small as real ones."""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs


@triton.jit
def sgd(p, g, lr, n, BUG: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    for step in tl.static_range(1 if BUG == "not-unrolled" else UNROLL):
        first = tl.program_id(0) * BLOCK * UNROLL
        if BUG == "last-block-moved-back":  # To do without a mask.
            first = tl.minimum(first, n - BLOCK * UNROLL)
        at = first + step * BLOCK + tl.arange(0, BLOCK)
        tl.store(p + at, tl.load(p + at, at < n) - lr * tl.load(g + at, at < n), at < n)


@triton.jit
def adamw(p, g, m, v, lr, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Steps the first `n` elements of flat buffers. The rest belong to a frozen parameter."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < (tl.num_programs(0) * BLOCK if BUG == "no-mask" else n)
    if BUG == "whole-blocks-only":
        inside = at < n // BLOCK * BLOCK
    gradient = tl.load(g + at, inside, 0.0)
    mean = 0.9 * tl.load(m + at, inside, 0.0) + 0.1 * gradient
    square = 0.999 * tl.load(v + at, inside, 0.0) + 0.001 * gradient * gradient
    tl.store(m + at, mean, inside)
    tl.store(v + at, square, inside)
    tl.store(p + at, tl.load(p + at, inside) * (1 - lr * 0.01) - lr * mean / (tl.sqrt(square) + 1e-8), inside)


@triton.jit
def row_decay(weight, rate, N, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * N + columns
    tl.store(weight + at, tl.load(weight + at, columns < N) * (1 - rate), columns < N)


def ema(average: Tensor, weight: Tensor, rate: float, BUG: str, CHUNK: int) -> None:
    for start in range(0, len(average), CHUNK):
        end = start + CHUNK + (BUG == "inclusive-end")
        average[start:end].lerp_(weight[start:end], rate)


def accumulate(grad: Tensor, x: Tensor, dy: Tensor, BUG: str, MICRO: int) -> None:
    """Adds a linear layer's mean gradient to `grad`, a micro-batch at a time."""
    for inputs, upstream in zip(x.split(MICRO), dy.split(MICRO), strict=True):
        grad += upstream.T @ inputs / (len(inputs) if BUG == "micro-batch-mean" else len(x))


def _adamw_arguments() -> Arguments:
    p, g, m = torch.randn(1024) * 0.02, torch.randn(1024) * 1e-2, torch.randn(1024) * 3e-3
    return {"p": p, "g": g, "m": m, "v": (0.5 + torch.rand(1024)) * 1e-4, "lr": 3e-4, "n": 896}


def _adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor, lr: float, n: int) -> tuple[Tensor, ...]:
    mean, square = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    stepped = p * (1 - lr * 0.01) - lr * mean / (square.sqrt() + 1e-8)
    return tuple(torch.cat([new[:n], old[n:]]) for new, old in [(stepped, p), (mean, m), (square, v)])


def _ema_arguments() -> Arguments:
    average = torch.randn(4096) * 0.02
    return {"average": average, "weight": average + torch.randn(4096) * 0.005, "rate": 1e-3}


SGD = Subject(
    "sgd",
    sgd,
    lambda: {"p": torch.randn(1536) * 0.05, "g": torch.randn(1536) * 0.02, "lr": 1e-3, "n": 1536},
    ("p",),
    grid=lambda n, BLOCK, UNROLL: (cdiv(n, BLOCK * UNROLL),),
    expected=lambda p, g, lr: p - lr * g,
    in_place=True,
)
ADAMW = Subject(
    "adamw", adamw, _adamw_arguments, ("p", "m", "v"), lambda n, BLOCK: (cdiv(n, BLOCK),), _adamw, in_place=True
)
DECAY = Subject(
    "weight-decay",
    row_decay,
    lambda: {"weight": torch.randn(8, 500) * 0.02, "rate": 1e-4, "N": 500},
    ("weight",),
    grid=lambda ROWS: (8 // ROWS,),
    expected=lambda weight, rate: weight * (1 - rate),
    in_place=True,
)
EMA = Subject(
    "ema",
    ema,
    _ema_arguments,
    ("average",),
    expected=lambda average, weight, rate: average.lerp(weight, rate),
    in_place=True,
)
ACCUMULATE = Subject(
    "accumulate-gradient",
    accumulate,
    lambda: {"grad": torch.randn(16, 24), "x": torch.randn(64, 24), "dy": torch.randn(64, 16)},
    ("grad",),
    expected=lambda grad, x, dy: grad + dy.T @ x / len(x),
    in_place=True,
)

_unrolled, _rows = partial(configs, "BLOCK UNROLL"), partial(configs, "ROWS BLOCK")
_EVEN = configs("BLOCK num_warps", (128, 2), (128, 4), (128, 8))
CASES = [
    SGD.honest(_unrolled((256, 1), (512, 1), (256, 4), (1024, 2))),
    ADAMW.honest(configs("BLOCK", 128, 256, 512, 1024)),
    EMA.honest(configs("CHUNK", 500, 1024, 2048, 4096)),
    SGD.bug("not-unrolled", kinds.PARTIAL_STEP, _unrolled((256, 1), (512, 1), (1024, 1)), _unrolled((256, 4))),
    SGD.bug("last-block-moved-back", kinds.DOUBLE_STEP, _unrolled((256, 1), (512, 1), (256, 2)), _unrolled((1024, 1))),
    ADAMW.bug("whole-blocks-only", kinds.PARTIAL_STEP, _EVEN, configs("BLOCK num_warps", (256, 4))),
    ADAMW.bug("no-mask", kinds.STORE_MASK, _EVEN, configs("BLOCK num_warps", (512, 4))),
    DECAY.bug("short-majority", kinds.PARTIAL_STEP, _rows((2, 512), (4, 512)), _rows((2, 128), (4, 128), (8, 128))),
    EMA.bug("inclusive-end", kinds.DOUBLE_STEP, configs("CHUNK", 4096, 8192, 16384), configs("CHUNK", 512)),
    ACCUMULATE.bug("micro-batch-mean", kinds.DIVISOR, configs("MICRO", 64, 128), configs("MICRO", 16, 32)),
]
