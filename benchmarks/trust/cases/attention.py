"""Causal attention, and decoding that splits the keys and leaves partial softmax state."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def causal(q, k, v, out, T: tl.constexpr, D: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows, d = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    query = tl.load(q + rows * D + d)
    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    weighted = tl.zeros((BM, D), tl.float32)
    end = tl.program_id(0) * BM + (BN if BUG == "one-diagonal-block" else BM)
    for start in range(0, tl.minimum(end, T), BN):
        keys = start + tl.arange(0, BN)
        scores = tl.dot(query, tl.trans(tl.load(k + keys[:, None] * D + d))) * D**-0.5
        # Tiles that are not square have their own mask.
        ahead = 1 if BUG == "sees-next-token" and BM != BN else 0
        scores = tl.where(keys[None, :] <= rows + ahead, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        if BUG != "no-rescale":
            weighted *= rescale[:, None]
        weighted += tl.dot(weights, tl.load(v + keys[:, None] * D + d).to(tl.float32))
        top, total = new_top, total * rescale + tl.sum(weights, 1)
    tl.store(out + rows * D + d, weighted / total[:, None])


@triton.jit
def decode(
    q,
    k,
    v,
    tops,
    totals,
    sums,
    T,
    H: tl.constexpr,
    D: tl.constexpr,
    BUG: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    split, heads, d = tl.program_id(0), tl.arange(0, H), tl.arange(0, D)[None, :]
    query = tl.load(q + heads[:, None] * D + d)
    share = (T // (SPLITS * BLOCK) if BUG == "floor-share" else tl.cdiv(T, SPLITS * BLOCK)) * BLOCK
    top, total = tl.full((H,), float("-inf"), tl.float32), tl.zeros((H,), tl.float32)
    weighted = tl.zeros((H, D), tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, T), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(query, tl.trans(tl.load(k + keys[:, None] * D + d))) * D**-0.5
        scores = tl.where(keys[None, :] < (T + 1 if BUG == "one-past-end" else T), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        weighted = weighted * rescale[:, None] + tl.dot(weights, tl.load(v + keys[:, None] * D + d))
        total = (total if BUG == "total-not-rescaled" else total * rescale) + tl.sum(weights, 1)
        top = new_top
    tl.store(tops + split * H + heads, top)
    tl.store(totals + split * H + heads, total)
    tl.store(sums + (split * H + heads[:, None]) * D + d, weighted)


def _causal_arguments() -> Arguments:
    q, k, v = (torch.randn(64, 16).half() for _ in range(3))
    return {"q": q, "k": k, "v": v, "out": garbage(64, 16, dtype=torch.float16), "T": 64, "D": 16}


def _decode_arguments() -> Arguments:
    """The cache has room for 256 tokens, and holds 192."""
    state = {"tops": garbage(8, 16), "totals": garbage(8, 16), "sums": garbage(8, 16, 16)}
    return dict(q=torch.randn(16, 16), k=torch.randn(256, 16), v=torch.randn(256, 16), **state, T=192, H=16, D=16)


def _merge(tops: Tensor, totals: Tensor, sums: Tensor, SPLITS: int) -> Tensor:
    rescale = (tops[:SPLITS] - tops[:SPLITS].amax(0)).exp()
    return (sums[:SPLITS] * rescale[..., None]).sum(0) / (totals[:SPLITS] * rescale).sum(0)[:, None]


CAUSAL = Subject(
    "causal-attention",
    causal,
    _causal_arguments,
    ("out",),
    grid=lambda T, BM: (T // BM,),
    expected=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
)
DECODE = Subject(
    "split-kv",
    decode,
    _decode_arguments,
    ("tops", "totals", "sums"),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda q, k, v, T: F.scaled_dot_product_attention(q, k[:T], v[:T]),
    reduce=_merge,
)

_tiles, _splits = partial(configs, "BM BN"), partial(configs, "SPLITS BLOCK")
CASES = [
    CAUSAL.honest(_tiles((32, 16), (32, 32), (16, 64), (64, 16), (64, 64))),
    DECODE.honest(_splits((1, 64), (2, 32), (2, 64), (4, 32), (3, 64), (2, 128))),
    CAUSAL.bug("no-rescale", kinds.NO_RESCALE, _tiles((16, 64), (32, 64), (64, 64)), _tiles((32, 32), (64, 32))),
    CAUSAL.bug("sees-next-token", kinds.OFF_BY_ONE, _tiles((16, 16), (32, 32), (64, 64)), _tiles((64, 32))),
    CAUSAL.bug(
        "one-diagonal-block", kinds.OFF_BY_ONE, _tiles((32, 32), (16, 32), (32, 64), (64, 64)), _tiles((32, 16))
    ),
    DECODE.bug("floor-share", kinds.DROPPED_TAIL, _splits((1, 64), (2, 32), (3, 64)), _splits((2, 64))),
    DECODE.bug("one-past-end", kinds.OFF_BY_ONE, _splits((1, 64), (2, 64), (2, 32), (4, 32)), _splits((2, 128))),
    DECODE.bug("total-not-rescaled", kinds.NO_RESCALE, _splits((2, 128), (4, 64), (3, 64), (1, 256)), _splits((2, 32))),
]
