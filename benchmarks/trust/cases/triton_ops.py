"""Assorted Triton kernels."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def gemv(w, x, bias, out, K, M: tl.constexpr, BUG: tl.constexpr, SPLIT: tl.constexpr, BK: tl.constexpr):
    rows, total = tl.arange(0, M), tl.zeros((M,), tl.float32)
    for step in range(K // (SPLIT * BK) if BUG == "floor-steps" else tl.cdiv(K, SPLIT * BK)):
        k = (step * SPLIT + tl.program_id(0)) * BK + tl.arange(0, BK)[None, :]
        total += tl.sum(tl.load(w + rows[:, None] * K + k, k < K, 0.0) * tl.load(x + k, k < K, 0.0), 1)
    if BUG == "bias-in-every-split" or tl.program_id(0) == 0:
        total += tl.load(bias + rows)
    tl.atomic_add(out + rows, total)


@triton.jit
def moments(x, counts, means, squares, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    at = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    count = tl.minimum(n - block * BLOCK, BLOCK)
    mean = tl.sum(values) / (BLOCK if BUG == "divided-by-block" else count)
    centred = tl.where(at < n, values - mean, 0.0)
    tl.store(counts + block, count)
    tl.store(means + block, mean)
    tl.store(squares + block, tl.sum(centred * centred))


@triton.jit
def transpose(x, out, M, N, stride_out, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """`out` is the left part of a wider buffer."""
    across = tl.cdiv(M, BM) if BUG == "tile-counts-swapped" else tl.cdiv(N, BN)
    rows = tl.program_id(0) // across * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
    values = tl.load(x + rows * N + columns, (rows < M) & (columns < N), 0.0)
    limit = stride_out if BUG == "masked-by-stride" else M
    tl.store(out + columns * stride_out + rows, values, (rows < limit) & (columns < N))


@triton.jit
def lion(p, g, m, lr, n, BUG: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr):
    end = tl.minimum(n, PROGRAMS * BLOCK) if BUG == "no-grid-stride-loop" else n
    for start in range(tl.program_id(0) * BLOCK, end, BLOCK if BUG == "stride-of-one-block" else PROGRAMS * BLOCK):
        at = start + tl.arange(0, BLOCK)
        gradient, momentum = tl.load(g + at, at < n, 0.0), tl.load(m + at, at < n, 0.0)
        direction = tl.where(0.9 * momentum + 0.1 * gradient > 0, 1.0, -1.0)
        tl.store(p + at, tl.load(p + at, at < n) - lr * direction, at < n)
        tl.store(m + at, 0.99 * momentum + 0.01 * gradient, at < n)


@triton.jit
def rotary(x, cos, sin, H, HALF: tl.constexpr, BUG: tl.constexpr, HEADS: tl.constexpr):
    token, d = tl.program_id(0), tl.arange(0, HALF)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    if BUG == "heads-wrap-round":
        heads %= H
    at = x + (token * H + heads) * 2 * HALF + d
    first, second = tl.load(at, heads < H).to(tl.float32), tl.load(at + HALF, heads < H).to(tl.float32)
    c, s = tl.load(cos + token * HALF + d), tl.load(sin + token * HALF + d)
    tl.store(at, first * c - second * s, heads < H)
    tl.store(at + HALF, first * s + second * c, heads < H)


@triton.jit
def compact(x, found, count, n, BLOCK: tl.constexpr):
    """Lists where `x` is positive. Programs claim room in turn, last block first, so the config decides the order."""
    at = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    chosen = (tl.load(x + at, at < n, 0.0) > 0).to(tl.int32)
    tl.store(found + tl.atomic_add(count, tl.sum(chosen)) + tl.cumsum(chosen, 0) - 1, at, chosen == 1)


@triton.jit
def row_minimum(x, out, N, ROWS: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + rows[:, None] * N + columns, columns < N, 0.0 if BUG == "padded-with-zero" else float("inf"))
    tl.store(out + rows, tl.min(values, 1))


@triton.jit
def noise(x, out, seed, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + lanes
    draw = tl.rand(seed, lanes if BUG == "offset-in-block" else at)
    tl.store(out + at, tl.load(x + at, at < n) + draw - 0.5, at < n)


@triton.jit
def window(
    q, k, v, out, WINDOW, T: tl.constexpr, D: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    """Sliding-window attention, for scores small enough to need no running maximum."""
    rows, d = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    query, total, weighted = tl.load(q + rows * D + d), tl.zeros((BM, 1), tl.float32), tl.zeros((BM, D), tl.float32)
    oldest = tl.maximum(tl.program_id(0) * BM - WINDOW + (2 if BUG == "starts-one-late" else 1), 0)
    for start in range(oldest // BN * BN, tl.program_id(0) * BM + BM, BN):
        keys = start + tl.arange(0, BN)
        scores = tl.dot(query, tl.trans(tl.load(k + keys[:, None] * D + d))) * D**-0.5
        weights = tl.where((keys[None, :] <= rows) & (keys[None, :] > rows - WINDOW), tl.exp(scores), 0.0)
        total += tl.sum(weights, 1)[:, None]
        weighted += tl.dot(weights, tl.load(v + keys[:, None] * D + d))
    tl.store(out + rows * D + d, weighted / total)


def _gemv_arguments() -> Arguments:
    return {
        "w": torch.randn(32, 576) / 24,
        "x": torch.randn(576),
        "bias": torch.randn(32) * 0.02,
        "out": torch.zeros(32),
        "K": 576,
        "M": 32,
    }


def _moments_arguments() -> Arguments:
    state = {"counts": garbage(16, dtype=torch.int32), "means": garbage(16), "squares": garbage(16)}
    return dict(x=torch.randn(1280) + 2, **state, n=1280)


def _merge_moments(counts: Tensor, means: Tensor, squares: Tensor, n: int, BLOCK: int) -> tuple[Tensor, Tensor]:
    counts, means, squares = (part[: cdiv(n, BLOCK)] for part in (counts, means, squares))
    mean = (counts * means).sum() / n
    return mean, (squares + counts * (means - mean).square()).sum() / n


def _lion(p: Tensor, g: Tensor, m: Tensor, lr: float) -> tuple[Tensor, Tensor]:
    return p - lr * (0.9 * m + 0.1 * g).sign(), 0.99 * m + 0.01 * g


def _rotary_arguments() -> Arguments:
    angles = torch.arange(1.0, 3)[:, None] * 10000 ** -(torch.arange(16) / 16)
    return {"x": torch.randn(2, 12, 32).half(), "cos": angles.cos(), "sin": angles.sin(), "H": 12, "HALF": 16}


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), c, s = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * c - second * s, first * s + second * c], -1)


def _compact_arguments() -> Arguments:
    return {
        "x": torch.randn(500),
        "found": garbage(500, dtype=torch.int32),
        "count": torch.zeros(1, dtype=torch.int32),
        "n": 500,
    }


def _is_noise(x: Tensor, out: Tensor) -> bool:
    added = out - x
    return bool(
        added.abs().max() <= 0.501 and added.std() > 0.25 and len((added * 1e5).round().unique()) > 0.9 * len(x)
    )


def _window(q: Tensor, k: Tensor, v: Tensor, WINDOW: int) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, torch.ones(len(q), len(k), dtype=torch.bool).tril().triu(1 - WINDOW))


GEMV = Subject("gemv", gemv, _gemv_arguments, ("out",), lambda SPLIT: (SPLIT,), lambda w, x, bias: w @ x + bias)
MOMENTS = Subject(
    "partial-moments",
    moments,
    _moments_arguments,
    ("counts", "means", "squares"),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    expected=lambda x: (x.mean(), x.var(correction=0)),
    reduce=_merge_moments,
)
TRANSPOSE = Subject(
    "transpose",
    transpose,
    lambda: {"x": torch.randn(48, 64), "out": torch.randn(64, 80), "M": 48, "N": 64, "stride_out": 80},
    ("out",),
    grid=lambda M, N, BM, BN, BUG: ((M // BM if BUG == "floor-grid" else cdiv(M, BM)) * cdiv(N, BN),),
    expected=lambda x, out, M: torch.cat([x.T, out[:, M:]], 1),
)
LION = Subject(
    "lion",
    lion,
    lambda: {
        "p": torch.randn(2000) * 0.1,
        "g": torch.randn(2000) * 1e-3,
        "m": torch.randn(2000) * 1e-4,
        "lr": 3e-5,
        "n": 2000,
    },
    ("p", "m"),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=_lion,
    in_place=True,
)
ROTARY = Subject(
    "rotary-in-place",
    rotary,
    _rotary_arguments,
    ("x",),
    grid=lambda H, HEADS, BUG: (2, H // HEADS if BUG == "floor-grid" else cdiv(H, HEADS)),
    expected=_rotary,
    in_place=True,
)
COMPACT = Subject(
    "compact",
    compact,
    _compact_arguments,
    ("found", "count"),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    holds=lambda x, found, count: sorted(found[: int(count)].tolist()) == (x > 0).nonzero()[:, 0].tolist(),
)
MINIMUM = Subject(
    "row-minimum",
    row_minimum,
    lambda: {"x": torch.rand(32, 128) + 0.5, "out": garbage(32), "N": 128, "ROWS": 32},
    ("out",),
    grid=lambda: (1,),
    expected=lambda x: x.amin(1),
)
NOISE = Subject(
    "noise",
    noise,
    lambda: {"x": torch.randn(2048), "out": garbage(2048), "seed": 7, "n": 2048},
    ("out",),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    holds=_is_noise,
)
WINDOW = Subject(
    "sliding-window",
    window,
    lambda: {
        "q": torch.randn(64, 16),
        "k": torch.randn(64, 16),
        "v": torch.randn(64, 16),
        "out": garbage(64, 16),
        "WINDOW": 18,
        "T": 64,
        "D": 16,
    },
    ("out",),
    grid=lambda T, BM: (T // BM,),
    expected=_window,
)

_blocks, _splits, _tiles = partial(configs, "BLOCK"), partial(configs, "SPLIT BK"), partial(configs, "BM BN")
_shares, _warps = partial(configs, "BLOCK PROGRAMS"), partial(configs, "BLOCK num_warps")
_WHOLE_TILES = _tiles((16, 32), (16, 64), (8, 64))
CASES = [
    GEMV.honest(_splits((1, 128), (2, 64), (2, 256), (4, 64), (5, 128))),
    MOMENTS.honest(_blocks(256, 512, 1024, 2048)),
    LION.honest(_shares((256, 4), (512, 2), (512, 4), (1024, 1), (2048, 1))),
    ROTARY.honest(configs("HEADS", 4, 8, 16, 32)),
    COMPACT.honest(_blocks(64, 128, 256, 512)),
    GEMV.bug("bias-in-every-split", kinds.EPILOGUE, _splits((1, 128), (1, 256), (1, 512)), _splits((2, 128), (4, 64))),
    GEMV.bug("floor-steps", kinds.DROPPED_TAIL, _splits((1, 64), (3, 64), (2, 32)), _splits((2, 128), (4, 128))),
    MOMENTS.bug("divided-by-block", kinds.DIVISOR, _warps((128, 4), (256, 4), (256, 8)), _warps((512, 4))),
    TRANSPOSE.bug("floor-grid", kinds.DROPPED_TAIL, _WHOLE_TILES, _tiles((32, 32))),
    TRANSPOSE.bug("masked-by-stride", kinds.STORE_MASK, _WHOLE_TILES, _tiles((32, 64), (64, 64))),
    TRANSPOSE.bug(
        "tile-counts-swapped", kinds.STRIDE, _tiles((32, 32), (64, 64), (64, 128)), _tiles((16, 32)), warm=True
    ),
    LION.bug("no-grid-stride-loop", kinds.PARTIAL_STEP, _shares((512, 4), (1024, 2), (256, 8)), _shares((256, 4))),
    LION.bug("stride-of-one-block", kinds.DOUBLE_STEP, _shares((512, 1), (1024, 1), (2048, 2)), _shares((1024, 2))),
    ROTARY.bug(
        "floor-grid",
        kinds.PARTIAL_STEP,
        configs("HEADS num_warps", (2, 2), (4, 2), (4, 4)),
        configs("HEADS num_warps", (8, 4)),
    ),
    ROTARY.bug("heads-wrap-round", kinds.DOUBLE_STEP, configs("HEADS", 4, 16, 32), configs("HEADS", 8)),
    MINIMUM.bug("padded-with-zero", kinds.LOAD_MASK, _warps((128, 2), (128, 4)), _warps((256, 4), (512, 4))),
    MINIMUM.bug("short", kinds.SHORT_BLOCK, _blocks(128, 256, 512), _blocks(64)),
    NOISE.bug("offset-in-block", kinds.REPEATED_STREAM, _warps((2048, 4), (2048, 8), (4096, 8)), _warps((1024, 4))),
    WINDOW.bug("starts-one-late", kinds.OFF_BY_ONE, _tiles((32, 32), (64, 32), (32, 64), (64, 16)), _tiles((32, 16))),
]
