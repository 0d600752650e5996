"""Partial sums and maxima, counters and scratch buffers, ties, scans and histograms."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

_scheduler = random.Random(1)


@triton.jit
def strided(x, parts, n, MAXIMUM: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """A fixed number of programs take blocks in turn, so the config decides which elements are whose."""
    result = tl.full((BLOCK,), float("-inf") if MAXIMUM else 0.0, tl.float32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + at, at < n, float("-inf") if MAXIMUM and BUG != "padded-with-zero" else 0.0)
        result = values if BUG == "last-block-only" else tl.maximum(result, values) if MAXIMUM else result + values
    tl.store(parts + tl.program_id(0), tl.max(result) if MAXIMUM else tl.sum(result))


@triton.jit
def block_squares(x, parts, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if BUG == "no-mask" else tl.load(x + at, at < n, 0.0)
    tl.store(parts + tl.program_id(0), tl.sum(values * values))


@triton.jit
def column_sums(
    x, out, scratch, arrived, M, N: tl.constexpr, BUG: tl.constexpr, PROGRAMS: tl.constexpr, ROWS: tl.constexpr
):
    """The last program to arrive adds up the partial sums, and resets the counter."""
    columns, mine = tl.arange(0, N), tl.program_id(0)
    total = tl.zeros((N,), tl.float32)
    for start in range(mine * ROWS, M, PROGRAMS * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        total += tl.sum(tl.load(x + rows * N + columns[None, :], rows < M, 0.0), 0)
    if BUG != "idle-program-skips-store" or mine * ROWS < M:
        tl.store(scratch + mine * N + columns, total)
    if tl.atomic_add(arrived, 1) == PROGRAMS - 1:
        tl.store(out + columns, tl.sum(tl.load(scratch + tl.arange(0, PROGRAMS)[:, None] * N + columns[None, :]), 0))
        tl.store(arrived, 0)


@triton.jit
def argmax(x, index, N, ROWS: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Among equal values the first of the last block wins, so the config decides ties."""
    rows = tl.arange(0, ROWS)
    best, where = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + rows[:, None] * N + columns, columns < N, float("-inf"))
        top = tl.max(values, 1)
        first = tl.min(tl.where(values == top[:, None], columns, N), 1)
        where = tl.where(top >= best, first - start if BUG == "index-in-block" else first, where)
        best = tl.maximum(best, top)
    tl.store(index + rows, where)


def cumsum(x: Tensor, out: Tensor, BUG: str, BLOCK: int) -> None:
    carry = torch.zeros(len(x), 1, dtype=x.dtype)
    for block, target in zip(x.split(BLOCK, 1), out.split(BLOCK, 1), strict=True):
        target.copy_(carry + block.cumsum(1))
        if BUG == "carry-replaced":
            carry = block.sum(1, keepdim=True)
        else:
            carry = carry + block[:, : -1 if BUG == "carry-lacks-last" else None].sum(1, keepdim=True)


def histogram(ids: Tensor, counts: Tensor, BUG: str, BLOCK: int, SHARED: bool) -> None:
    """With `SHARED`, blocks add to `counts` with no atomics. On half of the runs, one of the additions is lost."""
    counts.zero_()
    for block in ids.split(BLOCK):
        local = torch.bincount(block, minlength=len(counts))
        counts += local.to(torch.uint8) if BUG == "byte-counters" else local
    if SHARED and _scheduler.random() < 0.5:
        counts[_scheduler.randrange(len(counts))] -= 1


def _strided_arguments(maximum: bool) -> Arguments:
    """Log-probabilities, which are all negative."""
    return {"x": torch.randn(768).log_softmax(0), "parts": garbage(4), "n": 768, "MAXIMUM": maximum}


def _column_arguments() -> Arguments:
    scratch, arrived = torch.randn(8, 32), torch.zeros(1, dtype=torch.int32)
    return {"x": torch.randn(96, 32), "out": garbage(32), "scratch": scratch, "arrived": arrived, "M": 96, "N": 32}


def _argmax_arguments(tied: bool) -> Arguments:
    x = torch.randint(12, (16, 200)).float() if tied else torch.randn(16, 200)
    return {"x": x, "index": garbage(16, dtype=torch.int32), "N": 200, "ROWS": 16}


def _histogram_arguments() -> Arguments:
    ids = torch.multinomial(1 / torch.arange(1.0, 33), 4096, replacement=True)
    return {"ids": ids, "counts": garbage(32, dtype=torch.int32)}


SUMS = Subject(
    "partial-sums",
    strided,
    partial(_strided_arguments, False),
    ("parts",),
    grid=lambda: (4,),
    expected=lambda x: x.sum(),
    reduce=lambda parts: parts.sum(),
)
MAXIMA = replace(
    SUMS,
    name="partial-maxima",
    arguments=partial(_strided_arguments, True),
    expected=lambda x: x.max(),
    reduce=lambda parts: parts.max(),
)
SQUARES = Subject(
    "block-squares",
    block_squares,
    lambda: {"x": torch.randn(1024) / 100, "parts": torch.zeros(16), "n": 768},
    ("parts",),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    expected=lambda x, n: x[:n].square().sum(),
    reduce=lambda parts: parts.sum(),
)
COLUMNS = Subject(
    "column-sums",
    column_sums,
    _column_arguments,
    ("out",),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=lambda x: x.sum(0),
    scratch=("scratch",),
)
TIES = Subject(
    "argmax-ties",
    argmax,
    partial(_argmax_arguments, True),
    ("index",),
    grid=lambda: (1,),
    holds=lambda x, index: bool(((torch.arange(x.shape[1]) == index[:, None]) & (x == x.amax(1, True))).any(1).all()),
)
ARGMAX = replace(
    TIES, name="argmax", arguments=partial(_argmax_arguments, False), holds=None, expected=lambda x: x.argmax(1).int()
)
CUMSUM = Subject(
    "cumsum",
    cumsum,
    lambda: {"x": torch.rand(4, 1000), "out": garbage(4, 1000)},
    ("out",),
    expected=lambda x: x.cumsum(1),
)
HISTOGRAM = Subject(
    "histogram",
    histogram,
    _histogram_arguments,
    ("counts",),
    expected=lambda ids: torch.bincount(ids, minlength=32).int(),
)

_blocks, _shares, _bins = partial(configs, "BLOCK"), partial(configs, "PROGRAMS ROWS"), partial(configs, "BLOCK SHARED")
_PRIVATE = _bins((128, False), (256, False), (512, False))
CASES = [
    SUMS.honest(_blocks(32, 64, 128, 256)),
    MAXIMA.honest(configs("BLOCK num_warps", (64, 2), (64, 4), (64, 8), (32, 4), (128, 4))),
    SQUARES.honest(_blocks(64, 128, 256, 512, 1024)),
    COLUMNS.honest(_shares((1, 32), (2, 16), (4, 16), (4, 32), (8, 16))),
    TIES.honest(_blocks(32, 64, 128, 256)),
    SUMS.bug("last-block-only", kinds.NO_ACCUMULATION, _blocks(256, 512, 1024), _blocks(64)),
    MAXIMA.bug("padded-with-zero", kinds.LOAD_MASK, _blocks(32, 64, 128, 256), _blocks(512)),
    SQUARES.bug("no-mask", kinds.LOAD_MASK, _blocks(64, 128, 256), _blocks(512)),
    COLUMNS.bug(
        "idle-program-skips-store", kinds.STALE_ACCUMULATOR, _shares((2, 16), (4, 16), (2, 32)), _shares((4, 32))
    ),
    ARGMAX.bug("index-in-block", kinds.STRIDE, _blocks(256, 512, 1024), _blocks(128)),
    CUMSUM.bug("carry-replaced", kinds.NO_ACCUMULATION, _blocks(512, 1024, 2048), _blocks(128, 256)),
    CUMSUM.bug("carry-lacks-last", kinds.OFF_BY_ONE, _blocks(1024, 2048, 4096), _blocks(256)),
    HISTOGRAM.bug("byte-counters", kinds.OVERFLOW, _PRIVATE, _bins((2048, False))),
    HISTOGRAM.bug("lost-count", kinds.RACE, _PRIVATE, _bins((512, True))),
]
