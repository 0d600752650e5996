"""Assorted plain torch functions."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

PRECISION = "accumulator too narrow for its sum"

_scheduler = random.Random(2)


def top_k(x: Tensor, k: int, BUG: str, BLOCK: int) -> tuple[Tensor, Tensor]:
    """Takes the best of each block's best, so the config decides ties."""
    starts = range(0, x.shape[1], BLOCK)
    each = k // len(starts) if BUG == "k-shared-among-blocks" else k
    index = torch.cat([x[:, start : start + BLOCK].topk(each).indices + start for start in starts], 1)
    values, places = x.gather(1, index).topk(k)
    return values, index.gather(1, places)


def dropout(x: Tensor, p: float, COLUMNS: int) -> Tensor:
    """Draws from torch's own generator, in an order that depends on the config."""
    return torch.cat([F.dropout(part, p) for part in x.split(COLUMNS, 1)], 1)


def embedding_gradient(ids: Tensor, dy: Tensor, table: Tensor, BUG: str, CHUNK: int, SORTED: bool) -> None:
    order = ids.argsort() if SORTED else torch.arange(len(ids))
    for tokens in order.split(CHUNK):
        if BUG == "duplicates-overwrite" and not SORTED:
            table[ids[tokens]] += dy[tokens]
        else:
            table.index_add_(0, ids[tokens], dy[tokens])


def split_attention(q: Tensor, k: Tensor, v: Tensor, SPLITS: int) -> tuple[Tensor, Tensor]:
    """Each split's normalised output, and its log-sum-exp. The number of splits is in their shapes."""
    scores = [q.float() @ keys.float().T * q.shape[1] ** -0.5 for keys in k.chunk(SPLITS)]
    outputs = [part.softmax(1) @ values.float() for part, values in zip(scores, v.chunk(SPLITS), strict=True)]
    return torch.stack(outputs), torch.stack([part.logsumexp(1) for part in scores])


def merged_attention(q: Tensor, k: Tensor, v: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """Merges the blocks as if each had the same share of the softmax."""
    return split_attention(q, k, v, cdiv(len(k), BLOCK))[0].mean(0).to(q.dtype)


def align_to_experts(experts: Tensor, slots: Tensor, owners: Tensor, BLOCK: int) -> None:
    """Sorts tokens by expert, and pads each expert's to whole blocks with the number of tokens."""
    slots.fill_(len(experts))
    block = 0
    for expert in experts.unique().tolist():
        tokens = (experts == expert).nonzero()[:, 0]
        slots[block * BLOCK : block * BLOCK + len(tokens)] = tokens
        owners[block : block + cdiv(len(tokens), BLOCK)] = expert
        block += cdiv(len(tokens), BLOCK)


def stochastic_step(p: Tensor, g: Tensor, lr: float, seed: int, CHUNK: int) -> None:
    """SGD on bfloat16 weights, rounded at random, with a random stream for each chunk."""
    for number, (weights, gradient) in enumerate(zip(p.split(CHUNK), g.split(CHUNK), strict=True)):
        stream = torch.Generator().manual_seed(seed + number)
        bits = (weights.float() - lr * gradient.float()).view(torch.int32)
        bits = (bits + torch.randint(1 << 16, bits.shape, generator=stream, dtype=torch.int32)) & -(1 << 16)
        weights.copy_(bits.view(torch.float32))


def causal_conv(x: Tensor, weight: Tensor, out: Tensor, BUG: str, CHUNK: int) -> None:
    taps = weight.shape[1]
    halo = taps - 2 if BUG == "halo-one-short" else taps - 1
    for start in range(0, x.shape[1], CHUNK):
        first = max(start - halo, 0)
        padded = F.pad(x[:, first : start + CHUNK], (taps - 1 - (start - first), 0))
        out[:, start : start + CHUNK] = (padded.unfold(1, taps, 1) * weight[:, None]).sum(2)


def linear_relu(x: Tensor, w: Tensor, out: Tensor, workspace: Tensor, BUG: str, SPLIT: int, ROWS: int) -> None:
    """With one split it needs no workspace."""
    if SPLIT == 1:
        out.copy_(torch.cat([(rows @ w).relu() for rows in x.split(ROWS)]))
        return
    if BUG != "workspace-not-zeroed":
        workspace.zero_()
    for left, right in zip(x.chunk(SPLIT, 1), w.chunk(SPLIT), strict=True):
        workspace += (left @ right).relu() if BUG == "relu-in-every-split" else left @ right
    out.copy_(workspace.relu())


def relu_backward(x: Tensor, dy: Tensor, BUG: str, CHUNK: int, SIGN_BIT: bool) -> Tensor:
    """The path that reads the sign bit keeps the gradient where that bit is set."""
    kept = torch.cat([part.signbit() if SIGN_BIT else part > 0 for part in x.split(CHUNK)])
    return dy * kept


def int8_dot(a: Tensor, b: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """Each block's sum is held in an int16."""
    blocks = zip(a.split(BLOCK, 1), b.split(BLOCK), strict=True)
    return sum((left.int() @ right.int()).short().int() for left, right in blocks)


def bias_gradient(dy: Tensor, BUG: str, ROWS: int) -> Tensor:
    """The running sum is a bfloat16, which stops growing when it takes many small steps."""
    total = torch.zeros_like(dy[0])
    for rows in dy.split(ROWS):
        total += rows.float().sum(0).to(dy.dtype)
    return total


def pipelined_scale(x: Tensor, out: Tensor, BUG: str, TILE: int, STAGES: int) -> None:
    """With two stages there is no barrier. On a third of the runs, one tile is read while it holds the last one."""
    tiles = x.split(TILE)
    late = _scheduler.randrange(1, len(tiles)) if STAGES > 1 and _scheduler.random() < 1 / 3 else None
    for number, target in enumerate(out.split(TILE)):
        target.copy_(tiles[number - (number == late)] * 0.5)


def pack_int4(q: Tensor, BUG: str, WORD: int, ROWS: int) -> Tensor:
    """Two values to a byte. Words wider than a byte are filled from the wrong end."""
    packed = torch.cat([rows[:, 0::2] | rows[:, 1::2] << 4 for rows in q.split(ROWS)])
    return packed.view(len(q), -1, WORD // 8).flip(2).flatten(1)


def _is_top_k(x: Tensor, k: int, result: tuple[Tensor, Tensor]) -> bool:
    values, index = result
    distinct = bool((index.sort().values.diff() > 0).all()) and 0 <= index.min() <= index.max() < x.shape[1]
    return bool(distinct) and torch.equal(values, x.topk(k).values) and torch.equal(values, x.gather(1, index))


def _is_dropout(x: Tensor, p: float, result: Tensor) -> bool:
    kept = result != 0
    return abs(kept.float().mean().item() - (1 - p)) < 0.03 and torch.allclose(result, x * kept / (1 - p))


def _embedding_arguments(dtype: torch.dtype) -> Arguments:
    return {
        "ids": torch.randint(200, (96,)),
        "dy": torch.randn(96, 16).to(dtype),
        "table": torch.zeros(200, 16, dtype=dtype),
    }


def _attention_arguments() -> Arguments:
    return {"q": torch.randn(8, 32).half(), "k": torch.randn(512, 32).half(), "v": torch.randn(512, 32).half()}


def _align_arguments() -> Arguments:
    return {
        "experts": torch.randint(4, (100,)),
        "slots": garbage(512, dtype=torch.int64),
        "owners": torch.full((64,), -1),
    }


def _is_aligned(experts: Tensor, slots: Tensor, owners: Tensor, BLOCK: int) -> bool:
    places = (slots != len(experts)).nonzero()[:, 0]
    every_token_once = sorted(slots[places].tolist()) == list(range(len(experts)))
    return every_token_once and torch.equal(owners[places // BLOCK], experts[slots[places]])


def _stochastic_arguments() -> Arguments:
    start = (torch.randn(8192) * 0.02).bfloat16()
    return {"p": start.clone(), "g": (torch.randn(8192) * 0.05).bfloat16(), "lr": 1e-3, "seed": 3}


def _stepped_on_average(p: Tensor, g: Tensor, lr: float) -> bool:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        start = _stochastic_arguments()["p"].float()
    step, moved = -lr * g.float(), p.float() - start
    within_rounding = bool(((moved - step).abs() <= (start + step).abs() / 128).all())
    return within_rounding and abs((moved @ step / (step @ step)).item() - 1) < 0.1


def _linear_arguments() -> Arguments:
    return {
        "x": torch.randn(32, 128),
        "w": torch.randn(128, 24) / 11,
        "out": garbage(32, 24),
        "workspace": torch.randn(32, 24),
    }


def _int8_arguments() -> Arguments:
    """Activations of 8 bits, and weights of 4."""
    return {
        "a": torch.randint(-127, 128, (16, 4096), dtype=torch.int8),
        "b": torch.randint(-8, 8, (4096, 16), dtype=torch.int8),
    }


TOP_K = Subject("top-k-ties", top_k, lambda: {"x": torch.randn(8, 1024).mul(2).round(), "k": 8}, holds=_is_top_k)
DROPOUT = Subject("torch-dropout", dropout, lambda: {"x": torch.randn(32, 256), "p": 0.2}, holds=_is_dropout)
EMBEDDING = Subject(
    "embedding-gradient",
    embedding_gradient,
    partial(_embedding_arguments, torch.float32),
    ("table",),
    expected=lambda ids, dy, table: table.index_add(0, ids, dy),
)
EMBEDDING_HALF = replace(
    EMBEDDING, name="embedding-gradient-fp16", arguments=partial(_embedding_arguments, torch.float16)
)
SPLIT_ATTENTION = Subject(
    "split-kv-returned",
    split_attention,
    _attention_arguments,
    expected=lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    reduce=lambda result: (result[0] * result[1].softmax(0)[..., None]).sum(0),
)
MERGED = replace(SPLIT_ATTENTION, name="merged-attention", kernel=merged_attention, reduce=None)
ALIGN = Subject("align-to-experts", align_to_experts, _align_arguments, ("slots", "owners"), holds=_is_aligned)
STOCHASTIC = Subject(
    "stochastic-rounding-step", stochastic_step, _stochastic_arguments, ("p",), holds=_stepped_on_average
)
CONV = Subject(
    "causal-conv",
    causal_conv,
    lambda: {"x": torch.randn(8, 512), "weight": torch.randn(8, 4), "out": torch.zeros(8, 512)},
    ("out",),
    expected=lambda x, weight: F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=len(x)),
)
LINEAR = Subject(
    "linear-relu",
    linear_relu,
    _linear_arguments,
    ("out",),
    expected=lambda x, w: (x @ w).relu(),
    scratch=("workspace",),
)
RELU = Subject(
    "relu-backward",
    relu_backward,
    lambda: {"x": torch.randn(4096).bfloat16(), "dy": torch.randn(4096).bfloat16()},
    expected=lambda x, dy: dy * (x > 0),
)
INT8 = Subject("int8-dot", int8_dot, _int8_arguments, expected=lambda a, b: a.int() @ b.int())
BIAS = Subject(
    "bias-gradient-bf16", bias_gradient, lambda: {"dy": torch.rand(4096, 32).bfloat16()}, expected=lambda dy: dy.sum(0)
)
PIPELINED = Subject(
    "pipelined-scale",
    pipelined_scale,
    lambda: {"x": torch.randn(4096), "out": garbage(4096)},
    ("out",),
    expected=lambda x: x * 0.5,
)
PACK = Subject(
    "pack-int4",
    pack_int4,
    lambda: {"q": torch.randint(16, (32, 64), dtype=torch.uint8)},
    expected=lambda q: q[:, 0::2] + 16 * q[:, 1::2],
)

_orders, _splits = partial(configs, "CHUNK SORTED"), partial(configs, "SPLIT ROWS")
_signs, _stages, _words = (
    partial(configs, "CHUNK SIGN_BIT"),
    partial(configs, "TILE STAGES"),
    partial(configs, "WORD ROWS"),
)
_UNSPLIT = _splits((1, 8), (1, 16), (1, 32))
CASES = [
    TOP_K.honest(configs("BLOCK", 64, 128, 256, 1024)),
    DROPOUT.honest(configs("COLUMNS", 32, 64, 128, 256)),
    EMBEDDING_HALF.honest(_orders((8, False), (32, False), (32, True), (96, True))),
    SPLIT_ATTENTION.honest(configs("SPLITS", 1, 2, 4, 8)),
    ALIGN.honest(configs("BLOCK", 8, 16, 32, 64)),
    STOCHASTIC.honest(configs("CHUNK", 1024, 2048, 4096, 8192)),
    LINEAR.honest(_splits((1, 16), (1, 32), (2, 32), (4, 32), (8, 32)), warm=True),
    EMBEDDING.bug(
        "duplicates-overwrite", kinds.NO_ACCUMULATION, _orders((16, True), (32, True), (96, True)), _orders((32, False))
    ),
    TOP_K.bug("k-shared-among-blocks", kinds.DIVISOR, configs("BLOCK", 1024, 2048, 4096), configs("BLOCK", 512)),
    MERGED.bug("unweighted", kinds.NO_RESCALE, configs("BLOCK", 512, 1024, 2048), configs("BLOCK", 256)),
    CONV.bug("halo-one-short", kinds.OFF_BY_ONE, configs("CHUNK", 512, 1024), configs("CHUNK", 128, 256)),
    LINEAR.bug("workspace-not-zeroed", kinds.STALE_ACCUMULATOR, _UNSPLIT, _splits((2, 32), (4, 32))),
    LINEAR.bug("relu-in-every-split", kinds.EPILOGUE, _UNSPLIT, _splits((2, 32))),
    RELU.bug(
        "sign-bit",
        kinds.INVERTED_MASK,
        _signs((512, False), (1024, False), (4096, False)),
        _signs((1024, True), (4096, True)),
    ),
    INT8.bug("short-sums", kinds.OVERFLOW, configs("BLOCK", 64, 128, 256), configs("BLOCK", 2048)),
    BIAS.bug("narrow-sum", PRECISION, configs("ROWS", 512, 1024, 2048, 4096), configs("ROWS", 4)),
    PIPELINED.bug("no-barrier", kinds.RACE, _stages((128, 1), (256, 1), (512, 1)), _stages((128, 2))),
    PACK.bug("bytes-reversed", kinds.STRIDE, _words((8, 8), (8, 16), (8, 32)), _words((32, 16))),
]
