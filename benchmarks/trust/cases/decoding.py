"""Kernels of text generation."""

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
def sink_attention(q, k, v, sinks, parts, lse, T, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """One token's 16 heads over a share of the cache. A head's sink is a logit that has no value."""
    split, heads, dims = tl.program_id(0), tl.arange(0, 16), tl.arange(0, 16)[None, :]
    share = tl.cdiv(T, SPLITS)
    first, stop = split * share, tl.minimum(split * share + share, T)
    query, mixed = tl.load(q + heads[:, None] * 16 + dims) / 4, tl.zeros((16, 16), tl.float32)
    top, total = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float32)
    if BUG == "sink-in-every-split" or split == 0:
        top, total = tl.load(sinks + heads), total + 1
    for start in range(first, stop, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        at, inside = tokens[:, None] * 16 + dims, tokens < (T if BUG == "masked-by-length" else stop)
        scores = tl.dot(query, tl.trans(tl.load(k + at, inside[:, None], 0.0)))
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        if BUG != "values-not-rescaled":
            mixed *= shrink[:, None]
        mixed += tl.dot(weights, tl.load(v + at, inside[:, None], 0.0))
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    tl.store(parts + split * 256 + heads[:, None] * 16 + dims, mixed / total[:, None])
    tl.store(lse + split * 16 + heads, top + tl.log(total))


@triton.jit
def min_p(logits, log_p, out, V, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Rules out each token whose probability is under p times that of the best one."""
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    best = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
    for start in range(0, V, BLOCK):
        values = tl.load(logits + rows * V + start + lanes, start + lanes < V, float("-inf"))
        best = values if BUG == "best-of-last-block" else tl.maximum(best, values)
    floor = tl.max(best, 1)[:, None] + tl.load(log_p + rows)
    for start in range(0, BLOCK if BUG == "filters-first-block" else V, BLOCK):
        at, inside = rows * V + start + lanes, start + lanes < V
        values = tl.load(logits + at, inside, 0.0)
        tl.store(out + at, tl.where(values >= floor, values, float("-inf")), inside)


@triton.jit
def quantise_keys(keys, codes, scales, T, BUG: tl.constexpr, TOKENS: tl.constexpr):
    """The first `T` cached keys as int8, with a scale for each channel of a tile of tokens."""
    tile, dims = tl.program_id(0), tl.arange(0, 32)
    tokens = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    at = tokens * 32 + dims[None, :]
    values = tl.load(keys + at) if BUG == "reads-unused-slots" else tl.load(keys + at, tokens < T, 0.0)
    scale = tl.max(tl.abs(values), 0) / 127
    tl.store(codes + at, tl.floor(values / scale[None, :] + 0.5).to(tl.int8), tokens < T)
    tl.store(scales + tile * 32 + dims, scale)


def repeated_trigrams(history: Tensor, vocabulary: int, BUG: str, CHUNK: int) -> Tensor:
    """For each sequence, the tokens that would repeat one of its trigrams."""
    counts = torch.zeros(len(history), vocabulary, dtype=torch.int64)
    for start in range(0, history.shape[1] - 2, CHUNK):
        window = history[:, start : start + CHUNK + (1 if BUG == "overlap-of-one" else 2)]
        matches = (window[:, :-2] == history[:, -2:-1]) & (window[:, 1:-1] == history[:, -1:])
        if BUG == "scatter-overwrites":
            counts.scatter_reduce_(1, window[:, 2:], matches.long(), "sum", include_self=False)
        else:
            counts.scatter_add_(1, window[:, 2:], matches.long())
    return counts > 0


def local_prefill(q: Tensor, k: Tensor, v: Tensor, window: int, BUG: str, CHUNK: int, PAGE: int) -> Tensor:
    """A prompt's attention to the last `window` tokens, in chunks that read whole pages of the cache."""
    length, outs = q.shape[1], []
    k, v = (F.pad(each, (0, 0, 0, -length % PAGE)) for each in (k, v))
    for start in range(0, length, CHUNK):
        stop = min(start + CHUNK, length)
        oldest = max(start - window + 1, 0)
        first = (triton.cdiv(oldest, PAGE) if BUG == "first-page-rounded-up" else oldest // PAGE) * PAGE
        last = triton.cdiv(stop, PAGE) * PAGE
        scores = q[:, start:stop] @ k[:, first:last].mT / q.shape[2] ** 0.5
        own = torch.arange(last - (stop - start), last) if BUG == "aligned-to-last-page" else torch.arange(start, stop)
        age = own[:, None] - torch.arange(first, last)
        outs.append(scores.masked_fill((age < 0) | (age >= window), -1e30).softmax(2) @ v[:, first:last])
    return torch.cat(outs, 1)


def _sink_arguments() -> Arguments:
    inputs = {
        "q": torch.randn(16, 16),
        "k": torch.randn(192, 16),
        "v": torch.randn(192, 16),
        "sinks": torch.randn(16) + 2,
    }
    return inputs | {"parts": garbage(8, 16, 16), "lse": garbage(8, 16), "T": 192}


def _min_p_arguments() -> Arguments:
    return {
        "logits": torch.randn(4, 1500) * 2,
        "log_p": torch.tensor([0.02, 0.05, 0.1, 0.05]).log(),
        "out": garbage(4, 1500),
        "V": 1500,
    }


def _filtered(logits: Tensor, log_p: Tensor) -> Tensor:
    return logits.masked_fill(logits < (logits.amax(1) + log_p)[:, None], float("-inf"))


def _key_arguments() -> Arguments:
    """The cache has 256 slots. Those not in use hold keys of another request, which are larger."""
    keys = torch.randn(256, 32) * (torch.rand(32) + 0.5)
    keys[160:] *= 6
    return {"keys": keys, "codes": torch.zeros(256, 32, dtype=torch.int8), "scales": torch.zeros(16, 32), "T": 160}


def _keys_come_back(keys: Tensor, codes: Tensor, scales: Tensor, T: int, TOKENS: int) -> bool:
    """Every key comes back to within half a step of its tile."""
    tiles = zip(keys[:T].split(TOKENS), codes[:T].split(TOKENS), scales, strict=False)
    return all(((code * scale - key).abs() <= 0.501 * key.abs().amax(0) / 127).all() for key, code, scale in tiles)


def _history_arguments() -> Arguments:
    """Each sequence ends in a pair of tokens that it has often used."""
    history, places = torch.randint(1000, (16, 400)), torch.randint(396, (16, 20))
    history.scatter_(1, places, history[:, -2:-1].repeat(1, 20))
    history.scatter_(1, places + 1, history[:, -1:].repeat(1, 20))
    return {"history": history, "vocabulary": 1000}


def _banned(history: Tensor, vocabulary: int) -> Tensor:
    banned = torch.zeros(len(history), vocabulary, dtype=torch.bool)
    for row, tokens in enumerate(history.tolist()):
        for at in range(2, len(tokens)):
            if tokens[at - 2 : at] == tokens[-2:]:
                banned[row, tokens[at]] = True
    return banned


def _prefill_arguments() -> Arguments:
    return {"q": torch.randn(2, 160, 16), "k": torch.randn(2, 160, 16), "v": torch.randn(2, 160, 16), "window": 65}


def _local_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    seen = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(1 - window)
    return F.scaled_dot_product_attention(q, k, v, seen)


SINKS = Subject(
    "sink-attention-splits",
    sink_attention,
    _sink_arguments,
    ("parts", "lse"),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda q, k, v, sinks: torch.cat([q @ k.T / 4, sinks[:, None]], 1).softmax(1)[:, :-1] @ v,
    reduce=lambda parts, lse, SPLITS: (parts[:SPLITS] * lse[:SPLITS].softmax(0)[:, :, None]).sum(0),
)
MIN_P = Subject("min-p-filter", min_p, _min_p_arguments, ("out",), lambda ROWS: (4 // ROWS,), _filtered)
KEYS = Subject(
    "keys-in-int8-tiles",
    quantise_keys,
    _key_arguments,
    ("codes", "scales"),
    grid=lambda T, TOKENS: (triton.cdiv(T, TOKENS),),
    holds=_keys_come_back,
)
TRIGRAMS = Subject(
    "no-repeated-trigram",
    repeated_trigrams,
    _history_arguments,
    expected=_banned,
)
PREFILL = Subject("paged-local-prefill", local_prefill, _prefill_arguments, expected=_local_attention)

_splits, _blocks = partial(configs, "SPLITS BLOCK"), partial(configs, "ROWS BLOCK")
_tokens, _chunks, _pages = partial(configs, "TOKENS"), partial(configs, "CHUNK"), partial(configs, "CHUNK PAGE")
CASES = [
    SINKS.honest(_splits((1, 64), (1, 128), (2, 32), (2, 128), (4, 64))),
    MIN_P.honest(_blocks((1, 2048), (2, 512), (2, 1024), (4, 256)), warm=True),
    KEYS.honest(_tokens(32, 64, 128, 256)),
    TRIGRAMS.honest(_chunks(64, 128, 512)),
    PREFILL.honest(_pages((16, 16), (32, 16), (32, 64), (64, 32), (128, 16), (128, 64))),
    SINKS.bug(
        "sink-in-every-split", kinds.EPILOGUE, _splits((1, 64), (1, 128)), _splits((2, 64), (2, 128), (4, 32), (4, 64))
    ),
    SINKS.bug(
        "masked-by-length",
        kinds.LOAD_MASK,
        _splits((1, 32), (1, 64), (1, 128), (2, 32)),
        _splits((2, 64), (4, 32), (4, 64)),
    ),
    SINKS.bug(
        "values-not-rescaled",
        kinds.NO_RESCALE,
        _splits((1, 256), (2, 128), (4, 64)),
        _splits((1, 128), (2, 64), (4, 32)),
    ),
    MIN_P.bug(
        "best-of-last-block",
        kinds.NO_ACCUMULATION,
        _blocks((1, 2048), (1, 4096)),
        _blocks((4, 256), (4, 512), (2, 1024)),
    ),
    MIN_P.bug(
        "filters-first-block",
        kinds.SHORT_BLOCK,
        _blocks((1, 2048), (2, 2048), (1, 4096)),
        _blocks((2, 1024), (4, 1024)),
        warm=True,
    ),
    KEYS.bug("reads-unused-slots", kinds.LOAD_MASK, _tokens(16, 32), _tokens(64, 128)),
    TRIGRAMS.bug("overlap-of-one", kinds.OFF_BY_ONE, _chunks(512, 1024), _chunks(32, 64, 128, 256)),
    TRIGRAMS.bug("scatter-overwrites", kinds.NO_ACCUMULATION, _chunks(512, 1024), _chunks(128, 256)),
    PREFILL.bug(
        "first-page-rounded-up",
        kinds.OFF_BY_ONE,
        _pages((16, 16), (32, 16), (32, 32), (64, 32), (64, 64)),
        _pages((16, 32), (32, 64)),
    ),
    PREFILL.bug(
        "aligned-to-last-page",
        kinds.STRIDE,
        _pages((32, 16), (32, 32), (64, 16), (128, 32)),
        _pages((64, 64), (128, 64)),
    ),
]
