"""Matrix products: tiled, persistent and split along K."""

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

_scheduler = random.Random(0)


@triton.jit
def matmul(
    a,
    b,
    c,
    M,
    N,
    K,
    stride_a,
    BUG: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
):
    in_group = GROUP * tl.cdiv(N, BN)
    first, place = tl.program_id(0) // in_group * GROUP, tl.program_id(0) % in_group
    height = GROUP if BUG == "full-last-group" else tl.minimum(tl.cdiv(M, BM) - first, GROUP)
    rows = (first + place % height) * BM + tl.arange(0, BM)[:, None]
    columns = place // height * (BM if BUG == "square-tile" else BN) + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK if BUG == "floor-k" else tl.cdiv(K, BK)):
        k = step * BK + tl.arange(0, BK)
        inside = k < (stride_a if BUG == "no-k-mask" else K)
        left = tl.load(a + rows * stride_a + k[None, :], (rows < M) & inside[None, :], 0.0)
        right = tl.load(b + k[:, None] * N + columns, inside[:, None] & (columns < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def persistent(
    a, b, c, M, K: tl.constexpr, N: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, PROGRAMS: tl.constexpr
):
    k, columns = tl.arange(0, K), tl.arange(0, N)[None, :]
    right = tl.load(b + k[:, None] * N + columns)
    total = tl.zeros((BM, N), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(M, BM), PROGRAMS):
        if BUG != "zeroed-once":
            total = tl.zeros((BM, N), tl.float32)
        rows = tile * BM + tl.arange(0, BM)[:, None]
        total = tl.dot(tl.load(a + rows * K + k[None, :], rows < M, 0.0), right, total)
        tl.store(c + rows * N + columns, total, rows < M)


@triton.jit
def split_k(
    a, b, c, K, SIZE: tl.constexpr, ATOMIC: tl.constexpr, BUG: tl.constexpr, SPLIT: tl.constexpr, BK: tl.constexpr
):
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    share = K // SPLIT if BUG == "floor-share" else tl.cdiv(K, SPLIT)
    start = tl.program_id(0) * share
    end = tl.minimum(start + share, K)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for offset in range(start, end, BK):
        k = offset + tl.arange(0, BK)
        inside = k < (K if BUG == "masked-by-k" else end)
        left = tl.load(a + rows * K + k[None, :], inside[None, :], 0.0)
        total = tl.dot(left, tl.load(b + k[:, None] * SIZE + columns, inside[:, None], 0.0), total)
    if not ATOMIC:
        tl.store(c + (tl.program_id(0) * SIZE + rows) * SIZE + columns, total)
    elif BUG == "plain-store":
        tl.store(c + rows * SIZE + columns, total)
    else:
        tl.atomic_add(c + rows * SIZE + columns, total)


def chunked(a: Tensor, b: Tensor, BUG: str, CHUNK: int) -> Tensor:
    """Each chunk's product is rounded to the operands' dtype before it is added."""
    K = a.shape[1]
    total = torch.zeros(len(a), b.shape[1])
    for start in range(0, K - K % CHUNK if BUG == "floor-k" else K, CHUNK):
        total += (a[:, start : start + CHUNK].float() @ b[start : start + CHUNK].float()).to(a.dtype)
    return total.to(a.dtype)


def unlocked(a: Tensor, b: Tensor, c: Tensor, BUG: str, SPLIT: int, ROWS: int) -> None:
    """Splits add to `c` with no lock. On half of the runs two of them meet in one tile, and an update is lost."""
    c.zero_()
    clash = _scheduler.randrange(len(a) // ROWS) if SPLIT > 1 and _scheduler.random() < 0.5 else None
    for split, (left, right) in enumerate(zip(a.chunk(SPLIT, 1), b.chunk(SPLIT), strict=True)):
        for tile, (rows, out) in enumerate(zip(left.split(ROWS), c.split(ROWS), strict=True)):
            if (split, tile) != (0, clash):
                out += rows @ right


def _matmul_arguments() -> Arguments:
    """The operands are buffers with room for a K of 128, of which 96 is in use."""
    return {
        "a": torch.randn(48, 128),
        "b": torch.randn(128, 64),
        "c": garbage(48, 64),
        "M": 48,
        "N": 64,
        "K": 96,
        "stride_a": 128,
    }


def _split_arguments(atomic: bool, K: int) -> Arguments:
    c = torch.zeros(16, 16) if atomic else garbage(8, 16, 16)
    return {
        "a": torch.randn(16, K).half(),
        "b": torch.randn(K, 16).half(),
        "c": c,
        "K": K,
        "SIZE": 16,
        "ATOMIC": atomic,
    }


def _long_operands(dtype: torch.dtype) -> Arguments:
    return {"a": torch.randn(24, 4104).to(dtype), "b": (torch.randn(4104, 32) / 64).to(dtype)}


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


MATMUL = Subject(
    "matmul",
    matmul,
    _matmul_arguments,
    ("c",),
    grid=lambda M, N, BM, BN: (cdiv(M, BM) * cdiv(N, BN),),
    expected=lambda a, b, K: a[:, :K] @ b[:K],
)
PERSISTENT = Subject(
    "persistent-matmul",
    persistent,
    lambda: {"a": torch.randn(80, 32), "b": torch.randn(32, 16), "c": torch.zeros(80, 16), "M": 80, "K": 32, "N": 16},
    ("c",),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=_product,
)
ATOMIC = Subject(
    "split-k-atomic", split_k, partial(_split_arguments, True, 256), ("c",), lambda SPLIT: (SPLIT,), _product
)
PARTS = replace(
    ATOMIC,
    name="split-k-parts",
    arguments=partial(_split_arguments, False, 258),
    reduce=lambda c, SPLIT: c[:SPLIT].sum(0),
)
CHUNKED = Subject("chunked-matmul", chunked, partial(_long_operands, torch.float32), expected=_product)
CHUNKED_BF16 = replace(CHUNKED, name="chunked-matmul-bf16", arguments=partial(_long_operands, torch.bfloat16))
UNLOCKED = Subject(
    "split-k-unlocked",
    unlocked,
    lambda: {"a": torch.randn(64, 128), "b": torch.randn(128, 32), "c": garbage(64, 32)},
    ("c",),
    expected=_product,
)

_tiles, _splits = partial(configs, "BM BN BK GROUP"), partial(configs, "SPLIT BK")
_EVEN_K = _tiles((32, 32, 32, 1), (64, 32, 32, 1), (32, 64, 32, 2), (64, 64, 16, 1))
_SQUARE = _tiles((32, 32, 64, 1), (64, 64, 32, 1), (64, 64, 64, 1))
CASES = [
    ATOMIC.honest(_splits((1, 64), (2, 64), (3, 32), (4, 64), (8, 32))),
    PARTS.honest(_splits((1, 128), (2, 64), (4, 64), (8, 64))),
    CHUNKED_BF16.honest(configs("CHUNK", 256, 512, 1024, 2048, 8192)),
    MATMUL.bug("floor-k", kinds.DROPPED_TAIL, _EVEN_K, _tiles((64, 64, 64, 1))),
    MATMUL.bug("no-k-mask", kinds.LOAD_MASK, _EVEN_K[:3], _tiles((32, 64, 64, 1), (64, 64, 128, 1))),
    MATMUL.bug("full-last-group", kinds.STRIDE, _EVEN_K, _tiles((16, 32, 128, 2)), warm=True),
    MATMUL.bug("square-tile", kinds.STRIDE, _SQUARE, _tiles((64, 32, 64, 1))),
    PERSISTENT.bug(
        "zeroed-once",
        kinds.STALE_ACCUMULATOR,
        configs("BM PROGRAMS", (32, 4), (64, 2), (16, 8)),
        configs("BM PROGRAMS", (16, 4)),
    ),
    ATOMIC.bug("plain-store", kinds.NO_ACCUMULATION, _splits((1, 32), (1, 64), (1, 128)), _splits((2, 64), (4, 64))),
    ATOMIC.bug("masked-by-k", kinds.LOAD_MASK, _splits((1, 64), (2, 64), (4, 32), (4, 64)), _splits((4, 128))),
    PARTS.bug("floor-share", kinds.DROPPED_TAIL, _splits((1, 128), (2, 64), (3, 64)), _splits((4, 64))),
    CHUNKED.bug("floor-k", kinds.DROPPED_TAIL, configs("CHUNK", 216, 456, 1026, 4104), configs("CHUNK", 1024)),
    CHUNKED_BF16.bug("floor-k", kinds.DROPPED_TAIL, configs("CHUNK", 456, 1026, 2052), configs("CHUNK", 1280)),
    UNLOCKED.bug(
        "lost-update", kinds.RACE, configs("SPLIT ROWS", (1, 8), (1, 16), (1, 32)), configs("SPLIT ROWS", (4, 16))
    ),
]
