"""The steps of a server's decoding loop."""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def rope(qkv, angles, ROTATED, WIDTH, HALF: tl.constexpr, BUG: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr):
    """Rotates the query and key heads of a fused row. The value heads follow them, and must stay as they are."""
    token, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    for start in range(0, DIMS if BUG == "one-block-of-dims" else HALF, DIMS):
        dims = start + tl.arange(0, DIMS)[None, :]
        at, angle = token * WIDTH + heads * 2 * HALF + dims, tl.load(angles + token * HALF + dims, dims < HALF)
        inside = dims < HALF if BUG == "heads-not-masked" else (dims < HALF) & (heads < ROTATED)
        low, high = tl.load(qkv + at, inside), tl.load(qkv + at + HALF, inside)
        cos, sin = tl.cos(angle), tl.sin(angle)
        tl.store(qkv + at, low * cos - high * sin, inside)
        tl.store(qkv + at + HALF, high * cos + low * sin, inside)


@triton.jit
def write_pages(keys, pages, cache, T, PAGE: tl.constexpr, D: tl.constexpr, BUG: tl.constexpr, TOKENS: tl.constexpr):
    first, dims = tl.program_id(0) * TOKENS, tl.arange(0, D)[None, :]
    tokens = first + tl.arange(0, TOKENS)[:, None]
    if BUG == "block-in-one-page":
        slots = tl.load(pages + first // PAGE) * PAGE + first % PAGE + tokens - first
    else:
        slots = tl.load(pages + tokens // PAGE, tokens < T, 0) * PAGE + tokens % PAGE
    values = tl.load(keys + tokens * D + dims, tokens < T, 0.0)
    tl.store(cache + slots * D + dims, values, None if BUG == "padding-written" else tokens < T)


@triton.jit
def decode(
    q, k, v, out, lse, T, H: tl.constexpr, D: tl.constexpr, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    """The first stage of decoding for the heads that share a cache. Rows past `T` are left from another request."""
    split, heads, dims = tl.program_id(0), tl.arange(0, H), tl.arange(0, D)[None, :]
    share = T // SPLITS if BUG == "share-rounded-down" else (T + SPLITS - 1) // SPLITS
    end, queries = tl.minimum((split + 1) * share, T), tl.load(q + heads[:, None] * D + dims)
    top, total = tl.full((H,), float("-inf"), tl.float32), tl.zeros((H,), tl.float32)
    mixed = tl.zeros((H, D), tl.float32)
    for start in range(split * share, end, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside, at = tokens < (T if BUG == "reads-into-next-split" else end), tokens[:, None] * D + dims
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside[:, None], 0.0))) * D**-0.5
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(tl.float16), tl.load(v + at, inside[:, None], 0.0))
        top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(out + (split * H + heads[:, None]) * D + dims, mixed / total[:, None])
    tl.store(lse + split * H + heads, top + tl.log(total))


@triton.jit
def route(logits, experts, gates, E, BUG: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    """Each token's two best experts, and their shares of the softmax over all experts."""
    tokens, lanes = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, BLOCK)[None, :]
    padding = 0.0 if BUG == "padded-with-zero" else float("-inf")
    scores = tl.load(logits + tokens[:, None] * E + lanes, lanes < E, padding).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    for place in range(2):
        best = tl.max(weights, 1)
        expert = tl.min(tl.where(weights == best[:, None], lanes, BLOCK), 1)
        tl.store(experts + tokens * 2 + place, expert)
        tl.store(gates + tokens * 2 + place, best)
        weights = tl.where(lanes == expert[:, None], -1.0, weights)


@triton.jit
def quantise(x, q, scales, N, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, INVERT: tl.constexpr):
    """A scale for each token. `INVERT` multiplies in float16, which rounds a few values the other way."""
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    peak = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, N, BLOCK):
        inside = None if BUG == "peak-reads-next-row" else start + lanes < N
        sizes = tl.abs(tl.load(x + rows * N + start + lanes, inside).to(tl.float32))
        peak = sizes if BUG == "peak-of-last-block" else tl.maximum(peak, sizes)
    scale = tl.max(peak, 1)[:, None] / 127
    tl.store(scales + rows, scale)
    for start in range(0, N, BLOCK):
        values = tl.load(x + rows * N + start + lanes, start + lanes < N, 0.0)
        steps = (values * (1 / scale).to(tl.float16)).to(tl.float32) if INVERT else values / scale
        codes = tl.minimum(tl.maximum(tl.floor(steps + 0.5), -127.0), 127.0)
        tl.store(q + rows * N + start + lanes, codes.to(tl.int8), start + lanes < N)


@triton.jit
def int4_linear(x, packed, scales, out, K, N, GROUP, BUG: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """One token times weights that are packed two to a byte along K, with a scale for each group of rows."""
    columns, total = tl.program_id(0) * BN + tl.arange(0, BN), tl.zeros((BK, BN), tl.float32)
    for start in range(0, K // BK * BK if BUG == "whole-blocks-only" else K, BK):
        inner = start + tl.arange(0, BK)[:, None]
        codes = (tl.load(packed + inner // 2 * N + columns[None, :], inner < K, 0).to(tl.int32) >> inner % 2 * 4) & 15
        if BUG == "one-scale-per-block":
            scale = tl.load(scales + start // GROUP * N + columns[None, :])
        else:
            scale = tl.load(scales + inner // GROUP * N + columns[None, :], inner < K, 0.0)
        total += tl.load(x + inner, inner < K, 0.0).to(tl.float32) * (codes - 8) * scale
    tl.store(out + columns, tl.sum(total, 0))


@triton.jit
def inverse_cdf(probs, draws, tokens, V, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The sampled token is the number of running sums that are below the draw."""
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    draw, carry, count = tl.load(draws + rows)[:, None], tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int32)
    for start in range(0, BLOCK if BUG == "first-block-only" else V, BLOCK):
        mass = tl.load(probs + rows[:, None] * V + start + lanes, start + lanes < V, 0.0)
        count += tl.sum(((carry[:, None] + tl.cumsum(mass, 1) < draw) & (start + lanes < V)).to(tl.int32), 1)
        carry = tl.sum(mass, 1) if BUG == "carry-of-one-block" else carry + tl.sum(mass, 1)
    tl.store(tokens + rows, count)


@triton.jit
def push_state(state, new, C, W, BUG: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """Moves each channel's history one place on, and puts the new value first. The last block must go first."""
    channels, blocks = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None], (W + BLOCK - 1) // BLOCK
    latest = tl.load(new + channels, channels < C)
    for number in range(blocks):
        taps = (number if BUG == "reads-moved-value" else blocks - 1 - number) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (channels < C) & (taps < W)
        older = tl.load(state + channels * W + taps - 1, inside & (taps > 0))
        written = channels < C if BUG == "taps-not-masked" else inside
        tl.store(state + channels * W + taps, tl.where(taps == 0, latest, older), written)


def combine_experts(rows: Tensor, tokens: Tensor, gates: Tensor, shared: Tensor, BUG: str, CHUNK: int) -> Tensor:
    """Adds the experts' rows, which are sorted by expert, to the shared expert's output."""
    out = shared * (cdiv(len(rows), CHUNK) if BUG == "shared-in-every-chunk" else 1)
    for part, owners, weights in zip(rows.split(CHUNK), tokens.split(CHUNK), gates.split(CHUNK), strict=True):
        if BUG == "plain-add":
            out[owners] += part * weights[:, None]
        else:
            out.index_add_(0, owners, part * weights[:, None])
    return out


def shortlist(logits: Tensor, k: int, BUG: str, SHARDS: int, SORT: bool) -> Tensor:
    """The ids of the best `k` tokens, from each shard's best. The config decides ties, and the order."""
    shards = logits.chunk(SHARDS, 1)
    width = logits.shape[1] // SHARDS if BUG == "shard-width-rounded-down" else shards[0].shape[1]
    values, places = zip(*(shard.topk(k, sorted=SORT) for shard in shards), strict=True)
    ids = torch.cat([place + number * width for number, place in enumerate(places)], 1)
    return ids.gather(1, torch.cat(values, 1).topk(k, sorted=SORT).indices)


def accepted_drafts(draft: Tensor, target: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """How many of each request's draft tokens come before the first that the target model rejects."""
    count, alive = torch.zeros(len(draft), dtype=torch.int64), torch.ones(len(draft), 1, dtype=torch.int64)
    for matches in (draft == target).split(BLOCK, 1):
        run = matches.cumprod(1) * alive
        count += run.sum(1)
        alive = matches[:, -1:].long() if BUG == "rejection-forgotten" else run[:, -1:]
    return count


def _rope_arguments() -> Arguments:
    """Ten query heads, two key heads and two value heads. The buffer has a spare row, so no launch leaves it."""
    angles = torch.tensor([[37.0], [412.0]]) * 10000 ** -(torch.arange(32) / 32)
    return {"qkv": torch.randn(3, 14 * 64).half(), "angles": angles, "ROTATED": 12, "WIDTH": 14 * 64, "HALF": 32}


def _rotated(qkv: Tensor, angles: Tensor, ROTATED: int) -> Tensor:
    heads, cos, sin = qkv.clone().view(3, -1, 64), angles.cos()[:, None], angles.sin()[:, None]
    low, high = heads[:2, :ROTATED].chunk(2, 2)
    heads[:2, :ROTATED] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
    return heads.flatten(1)


def _page_arguments() -> Arguments:
    keys, cache = torch.randn(80, 32).half(), torch.randn(24 * 16, 32).half()
    return {"keys": keys, "pages": torch.tensor([3, 4, 11, 7, 18]), "cache": cache, "T": 80, "PAGE": 16, "D": 32}


def _written(keys: Tensor, pages: Tensor, cache: Tensor, PAGE: int) -> Tensor:
    return cache.index_copy(0, (pages[:, None] * PAGE + torch.arange(PAGE)).flatten(), keys)


def _decode_arguments() -> Arguments:
    inputs = {"q": torch.randn(16, 32).half(), "k": torch.randn(256, 32).half(), "v": torch.randn(256, 32).half()}
    return inputs | {"out": garbage(4, 16, 32, dtype=torch.float16), "lse": garbage(4, 16), "T": 190, "H": 16, "D": 32}


def _route_arguments() -> Arguments:
    logits = torch.randn(32, 64).half()
    return {"logits": logits, "experts": garbage(32, 2, dtype=torch.int32), "gates": garbage(32, 2), "E": 64}


def _quantise_arguments() -> Arguments:
    """The buffer has a spare row, so no launch leaves it."""
    x = (torch.randn(9, 768) * (0.5 + torch.rand(9, 1))).half()
    return {"x": x, "q": garbage(8, 768, dtype=torch.int8), "scales": garbage(8, 1), "N": 768}


def _is_quantised(x: Tensor, q: Tensor, scales: Tensor) -> bool:
    tokens = x[: len(q)].float()
    tight = torch.allclose(scales, tokens.abs().amax(1, keepdim=True) / 127, rtol=1e-4)
    return tight and bool(((q * scales - tokens).abs() <= 0.62 * scales).all())


def _int4_arguments() -> Arguments:
    packed, scales = torch.randint(256, (192, 64), dtype=torch.uint8), (0.01 + torch.rand(6, 64) / 200).half()
    inputs = {"x": torch.randn(384).half(), "packed": packed, "scales": scales}
    return inputs | {"out": garbage(64, dtype=torch.float16), "K": 384, "N": 64, "GROUP": 64}


def _int4_product(x: Tensor, packed: Tensor, scales: Tensor, GROUP: int) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1).int()
    return x @ ((codes - 8) * scales.repeat_interleave(GROUP, 0))


def _sampling_arguments() -> Arguments:
    probs = (torch.randn(8, 1000) * 2).softmax(1)
    return {"probs": probs, "draws": torch.rand(8), "tokens": garbage(8, dtype=torch.int32), "V": 1000}


def _state_arguments() -> Arguments:
    """The last two rows belong to another request."""
    return {"state": torch.randn(34, 32).half(), "new": torch.randn(32).half(), "C": 32, "W": 32}


def _combine_arguments() -> Arguments:
    gates, experts = torch.randn(32, 8).softmax(1).topk(2)
    order = experts.flatten().argsort(stable=True)
    rows, shared = torch.randn(64, 48).bfloat16(), torch.randn(32, 48).bfloat16()
    return {"rows": rows, "tokens": order // 2, "gates": gates.flatten()[order].bfloat16(), "shared": shared}


def _is_shortlist(logits: Tensor, k: int, result: Tensor) -> bool:
    distinct = bool((result.sort().values.diff() > 0).all())
    return distinct and torch.equal(logits.gather(1, result).sort(descending=True).values, logits.topk(k).values)


def _draft_arguments() -> Arguments:
    draft = torch.randint(32000, (32, 8))
    return {"draft": draft, "target": torch.where(torch.rand(32, 8) < 0.8, draft, torch.randint(32000, (32, 8)))}


ROPE = Subject(
    "fused-qkv-rope",
    rope,
    _rope_arguments,
    ("qkv",),
    grid=lambda ROTATED, HEADS: (2, cdiv(ROTATED, HEADS)),
    expected=_rotated,
    in_place=True,
)
PAGES = Subject(
    "prefill-page-write", write_pages, _page_arguments, ("cache",), lambda T, TOKENS: (cdiv(T, TOKENS),), _written
)
DECODE = Subject(
    "multi-query-decode",
    decode,
    _decode_arguments,
    ("out", "lse"),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda q, k, v, T, D: (q @ k[:T].T * D**-0.5).softmax(1) @ v[:T],
    reduce=lambda out, lse, SPLITS: (out[:SPLITS] * lse[:SPLITS].softmax(0)[..., None]).sum(0).half(),
)
ROUTE = Subject(
    "top-two-router",
    route,
    _route_arguments,
    ("experts", "gates"),
    grid=lambda TOKENS: (32 // TOKENS,),
    expected=lambda logits: (logits.argsort(descending=True, stable=True)[:, :2], logits.softmax(1).topk(2).values),
)
QUANTISE = Subject(
    "dynamic-token-int8", quantise, _quantise_arguments, ("q", "scales"), lambda ROWS: (8 // ROWS,), holds=_is_quantised
)
INT4 = Subject("w4a16-decode", int4_linear, _int4_arguments, ("out",), lambda N, BN: (N // BN,), _int4_product)
SAMPLE = Subject(
    "inverse-cdf-sample",
    inverse_cdf,
    _sampling_arguments,
    ("tokens",),
    grid=lambda ROWS: (8 // ROWS,),
    expected=lambda probs, draws: (probs.cumsum(1) < draws[:, None]).sum(1),
)
STATE = Subject(
    "conv-state-push",
    push_state,
    _state_arguments,
    ("state",),
    grid=lambda C, CHANNELS: (cdiv(C, CHANNELS),),
    expected=lambda state, new, C: torch.cat([torch.cat([new[:, None], state[:C, :-1]], 1), state[C:]]),
)
COMBINE = Subject(
    "expert-combine-bf16",
    combine_experts,
    _combine_arguments,
    expected=lambda rows, tokens, gates, shared: shared.index_add(0, tokens, rows * gates[:, None]),
)
SHORTLIST = Subject(
    "sharded-shortlist",
    shortlist,
    lambda: {"logits": (torch.randn(4, 5004) * 3).bfloat16(), "k": 40},
    holds=_is_shortlist,
)
DRAFTS = Subject(
    "accepted-drafts",
    accepted_drafts,
    _draft_arguments,
    expected=lambda draft, target: (draft == target).cumprod(1).sum(1),
)

_heads, _tokens = partial(configs, "HEADS DIMS"), partial(configs, "TOKENS")
_splits, _experts = partial(configs, "SPLITS BLOCK"), partial(configs, "TOKENS BLOCK")
_scaled, _tiles = partial(configs, "ROWS BLOCK INVERT"), partial(configs, "BN BK")
_rows, _taps = partial(configs, "ROWS BLOCK"), partial(configs, "CHANNELS BLOCK")
_chunks, _shards = partial(configs, "CHUNK"), partial(configs, "SHARDS SORT")
CASES = [
    ROPE.honest(_heads((4, 32), (8, 16), (8, 32), (16, 16), (16, 64))),
    PAGES.honest(_tokens(8, 16, 32, 64, 128), warm=True),
    DECODE.honest(_splits((1, 64), (1, 128), (2, 64), (2, 128), (4, 64))),
    ROUTE.honest(_experts((8, 64), (16, 64), (32, 64), (16, 128))),
    QUANTISE.honest(_scaled((8, 256, False), (8, 256, True), (4, 512, True), (4, 1024, False), (2, 1024, True))),
    INT4.honest(_tiles((64, 32), (64, 64), (32, 128), (64, 128), (32, 256)), warm=True),
    SAMPLE.honest(_rows((8, 256), (4, 512), (8, 512), (2, 1024), (8, 1024))),
    STATE.honest(_taps((8, 32), (16, 16), (32, 8), (32, 32), (64, 64))),
    COMBINE.honest(_chunks(4, 8, 16, 32, 64)),
    SHORTLIST.honest(_shards((1, True), (2, True), (4, False), (8, True), (8, False), (16, False))),
    ROPE.bug("one-block-of-dims", kinds.PARTIAL_STEP, _heads((4, 32), (8, 32), (16, 64)), _heads((8, 16), (16, 16))),
    ROPE.bug("heads-not-masked", kinds.STORE_MASK, _heads((2, 32), (4, 16), (4, 32)), _heads((8, 32), (16, 32))),
    PAGES.bug("block-in-one-page", kinds.STRIDE, _tokens(8, 16), _tokens(32, 64)),
    PAGES.bug("padding-written", kinds.STORE_MASK, _tokens(8, 16), _tokens(32, 64, 128), warm=True),
    DECODE.bug(
        "share-rounded-down",
        kinds.DROPPED_TAIL,
        _splits((1, 64), (1, 128), (2, 64), (2, 32)),
        _splits((4, 64), (4, 128)),
    ),
    DECODE.bug(
        "reads-into-next-split",
        kinds.LOAD_MASK,
        _splits((1, 32), (1, 64), (1, 128)),
        _splits((2, 32), (2, 64), (4, 64)),
    ),
    ROUTE.bug("padded-with-zero", kinds.LOAD_MASK, _experts((8, 64), (16, 64), (32, 64)), _experts((16, 128))),
    ROUTE.bug(
        "fewer-lanes-than-experts",
        kinds.SHORT_BLOCK,
        _experts((8, 64), (16, 64), (8, 128), (16, 128)),
        _experts((16, 32), (32, 32)),
    ),
    QUANTISE.bug(
        "peak-reads-next-row",
        kinds.LOAD_MASK,
        _scaled((8, 128, False), (8, 256, False), (4, 256, False)),
        _scaled((4, 512, False), (4, 1024, False)),
    ),
    QUANTISE.bug(
        "peak-of-last-block",
        kinds.NO_ACCUMULATION,
        _scaled((2, 1024, True), (4, 1024, False), (4, 2048, True)),
        _scaled((8, 256, True), (4, 512, False)),
    ),
    INT4.bug("one-scale-per-block", kinds.STRIDE, _tiles((64, 32), (32, 64), (64, 64)), _tiles((32, 128), (64, 128))),
    INT4.bug(
        "whole-blocks-only", kinds.DROPPED_TAIL, _tiles((64, 32), (64, 64), (32, 128), (64, 128)), _tiles((32, 256))
    ),
    SAMPLE.bug(
        "carry-of-one-block", kinds.NO_ACCUMULATION, _rows((4, 512), (8, 512), (4, 1024)), _rows((8, 128), (8, 256))
    ),
    SAMPLE.bug("first-block-only", kinds.SHORT_BLOCK, _rows((2, 1024), (4, 1024), (4, 2048)), _rows((8, 512))),
    STATE.bug("reads-moved-value", kinds.RACE, _taps((8, 32), (16, 32), (32, 32)), _taps((16, 16), (32, 8))),
    STATE.bug("taps-not-masked", kinds.STORE_MASK, _taps((16, 16), (32, 16), (8, 32), (16, 32)), _taps((16, 64))),
    COMBINE.bug("plain-add", kinds.NO_ACCUMULATION, _chunks(4, 8), _chunks(16, 32, 64)),
    SHORTLIST.bug(
        "shard-width-rounded-down",
        kinds.OFF_BY_ONE,
        _shards((1, True), (2, True), (4, True)),
        _shards((8, True), (16, True)),
    ),
    DRAFTS.bug("rejection-forgotten", kinds.NO_ACCUMULATION, configs("BLOCK", 8, 16), configs("BLOCK", 2, 4)),
    COMBINE.bug("shared-in-every-chunk", kinds.EPILOGUE, _chunks(64, 128, 256), _chunks(16, 32)),
]
