"""Dropout, masks of 0 and 1, and sequences of ragged length."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def dropout(x, out, keep, p, seed, n, PER_PROGRAM: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """With `PER_PROGRAM`, each program has its own random stream, so the config decides what is dropped."""
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + lanes
    draw = tl.rand(seed + tl.program_id(0), lanes) if PER_PROGRAM else tl.rand(seed, at)
    kept = draw < p if BUG == "wide-path-inverted" and BLOCK >= 2048 else draw >= p
    tl.store(out + at, tl.where(kept, tl.load(x + at, at < n) / (1 - p), 0.0), at < n)
    tl.store(keep + at, kept.to(tl.int8), at < n)


def padding_mask(lengths: Tensor, width: int, BUG: str, BLOCK: int, TRANSPOSED: bool) -> Tensor:
    parts = []
    for positions in torch.arange(width).split(BLOCK):
        if not TRANSPOSED:
            parts.append(positions < lengths[:, None])
        elif BUG == "inverted":
            parts.append((positions[:, None] >= lengths).T)
        else:
            parts.append((positions[:, None] <= lengths).T)
    return torch.cat(parts, 1).to(torch.int32)


@triton.jit
def mean_pool(x, lengths, out, T, D: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    sequence, d = tl.program_id(0), tl.arange(0, D)
    length, total = tl.load(lengths + sequence), tl.zeros((D,), tl.float32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)[:, None]
        total += tl.sum(tl.load(x + (sequence * T + tokens) * D + d[None, :], tokens < length, 0.0), 0)
    count = tl.cdiv(length, BLOCK) * BLOCK if BUG == "padded-count" else tl.maximum(length, 1)
    tl.store(out + sequence * D + d, total / count)


@triton.jit
def append_to_cache(new, cache, start, count, D: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    tokens, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    values = tl.load(new + tokens * D + d, tokens < count, 0.0)
    tl.store(cache + (start + tokens) * D + d, values, None if BUG == "no-store-mask" else tokens < count)


def _dropout_arguments(per_program: bool) -> Arguments:
    outputs = {"out": garbage(4000), "keep": garbage(4000, dtype=torch.int8)}
    return dict(x=torch.randn(4000), **outputs, p=0.1, seed=1234, n=4000, PER_PROGRAM=per_program)


def _is_dropout(x: Tensor, out: Tensor, keep: Tensor, p: float) -> bool:
    return abs(keep.float().mean().item() - (1 - p)) < 0.03 and torch.allclose(out, x * keep / (1 - p))


def _pool_arguments(lengths: list[int]) -> Arguments:
    """The padding holds NaN, as memory that was never written may."""
    x = torch.randn(len(lengths), 64, 32)
    x[torch.arange(64) >= torch.tensor(lengths)[:, None]] = torch.nan
    return {
        "x": x,
        "lengths": torch.tensor(lengths, dtype=torch.int32),
        "out": garbage(len(lengths), 32),
        "T": 64,
        "D": 32,
    }


DROPOUT = Subject(
    "dropout",
    dropout,
    partial(_dropout_arguments, False),
    ("out", "keep"),
    lambda n, BLOCK: (cdiv(n, BLOCK),),
    holds=_is_dropout,
)
STREAMS = replace(DROPOUT, name="dropout-stream-per-program", arguments=partial(_dropout_arguments, True))
PADDING = Subject(
    "padding-mask",
    padding_mask,
    lambda: {"lengths": torch.randint(1, 128, (16,)), "width": 128},
    expected=lambda lengths, width: (torch.arange(width) < lengths[:, None]).int(),
)
POOL = Subject(
    "ragged-mean",
    mean_pool,
    partial(_pool_arguments, [37, 0, 64, 5]),
    ("out",),
    grid=lambda lengths: (len(lengths),),
    expected=lambda x, lengths: x.nansum(1) / lengths.clamp(min=1)[:, None],
)
PAGED_POOL = replace(POOL, name="paged-mean", arguments=partial(_pool_arguments, [32, 16, 48]))
APPEND = Subject(
    "append-to-cache",
    append_to_cache,
    lambda: {
        "new": torch.randn(24, 16).half(),
        "cache": torch.randn(256, 16).half(),
        "start": 100,
        "count": 24,
        "D": 16,
    },
    ("cache",),
    grid=lambda count, BLOCK: (cdiv(count, BLOCK),),
    expected=lambda new, cache, start, count: torch.cat([cache[:start], new, cache[start + count :]]),
)

_blocks, _layouts = partial(configs, "BLOCK"), partial(configs, "BLOCK TRANSPOSED")
_PLAIN = _layouts((32, False), (64, False), (128, False))
_NARROW = configs("BLOCK num_warps", (1024, 2), (1024, 4), (1024, 8))
CASES = [
    DROPOUT.honest(_NARROW[:2] + configs("BLOCK num_warps", (2048, 4), (4096, 8))),
    STREAMS.honest(_NARROW + configs("BLOCK num_warps", (2048, 4), (4096, 8))),
    POOL.honest(_blocks(16, 32, 64, 128)),
    DROPOUT.bug("wide-path-inverted", kinds.INVERTED_MASK, _NARROW, configs("BLOCK num_warps", (4096, 8))),
    PADDING.bug("inverted", kinds.INVERTED_MASK, _PLAIN, _layouts((64, True))),
    PADDING.bug("inclusive-length", kinds.OFF_BY_ONE, _PLAIN, _layouts((64, True))),
    PAGED_POOL.bug("padded-count", kinds.DIVISOR, _blocks(4, 8, 16), _blocks(32)),
    APPEND.bug("no-store-mask", kinds.STORE_MASK, _blocks(2, 4, 8), _blocks(16)),
]
