"""Layers, losses and optimizer steps of a training run."""

from __future__ import annotations

from dataclasses import replace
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
def rms_backward(x, dy, weight, dx, dw, M, N: tl.constexpr, BUG: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr):
    """Each program leaves its part of the weight's gradient in a row of `dw`, for the caller to sum."""
    share = M // PARTS if BUG == "share-rounded-down" else (M + PARTS - 1) // PARTS
    first, columns = tl.program_id(0) * share, tl.arange(0, N)
    end, gain, part = tl.minimum(first + share, M), tl.load(weight + columns)[None, :], tl.zeros((ROWS, N), tl.float32)
    for start in range(first, end, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        at = rows * N + columns[None, :]
        values, upstream = tl.load(x + at, rows < end, 0.0), tl.load(dy + at, rows < end, 0.0)
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / N + 1e-6)
        normed, scaled = values * scale, upstream * gain
        tl.store(dx + at, scale * (scaled - normed * tl.sum(scaled * normed, 1)[:, None] / N), rows < end)
        part = upstream * normed if BUG == "last-tile-only" else part + upstream * normed
    tl.store(dw + tl.program_id(0) * N + columns, tl.sum(part, 0))


@triton.jit
def group_norm(x, weight, out, CHANNELS, PIXELS, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one group of `CHANNELS` channels, and merges the moments of its blocks."""
    size, lanes = CHANNELS * PIXELS, tl.arange(0, BLOCK)
    base, mean, spread = tl.program_id(0) * size, 0.0, 0.0
    for start in range(0, size, BLOCK):
        inside, count = start + lanes < size, tl.minimum(size - start, BLOCK)
        values = tl.load(x + base + start + lanes, inside, 0.0).to(tl.float32)
        local = tl.sum(values) / count
        centred, shift = tl.where(inside, values - local, 0.0), local - mean
        mean += shift * count / (start + count)
        spread += tl.sum(centred * centred)
        if BUG != "merge-ignores-means":
            spread += shift * shift * start * count / (start + count)
    for start in range(0, size, BLOCK):
        inside = start + lanes < size
        channel = (lanes if BUG == "channel-from-lane" else start + lanes) // PIXELS
        gain = tl.load(weight + tl.program_id(0) * CHANNELS + channel, inside)
        centred = tl.load(x + base + start + lanes, inside).to(tl.float32) - mean
        tl.store(out + base + start + lanes, centred * tl.rsqrt(spread / size + 1e-5) * gain, inside)


@triton.jit
def smoothed_loss(logits, labels, loss, V, smoothing, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    top, label = tl.full((ROWS,), float("-inf"), tl.float32), tl.load(labels + rows)
    total, summed = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, V, BLOCK):
        inside = start + lanes < V
        values = tl.load(logits + rows[:, None] * V + start + lanes, inside, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(values, 1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top[:, None]), 1)
        summed += tl.sum(values if BUG == "padding-in-smoothing" else tl.where(inside, values, 0.0), 1)
        top = new_top
    count = BLOCK if BUG == "smoothed-over-block" else V
    picked = tl.load(logits + rows * V + label).to(tl.float32)
    tl.store(loss + rows, top + tl.log(total) - (1 - smoothing) * picked - smoothing * summed / count)


@triton.jit
def adagrad(p, g, squares, n, lr, BUG: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    """A fixed number of programs share the blocks."""
    stride = 4 if BUG == "stride-of-four-programs" else PROGRAMS
    blocks = n // BLOCK if BUG == "whole-blocks-only" else (n + BLOCK - 1) // BLOCK
    for block in range(tl.program_id(0), blocks, stride):
        at = block * BLOCK + tl.arange(0, BLOCK)
        gradient = tl.load(g + at, at < n)
        total = tl.load(squares + at, at < n, 1.0) + gradient * gradient
        tl.store(squares + at, total, at < n)
        tl.store(p + at, tl.load(p + at, at < n) - lr * gradient / (tl.sqrt(total) + 1e-10), at < n)


@triton.jit
def alibi_attention(q, k, v, out, slope, D: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    first, dims = tl.program_id(0) * BM, tl.arange(0, D)[None, :]
    rows = first + tl.arange(0, BM)[:, None]
    queries, top = tl.load(q + rows * D + dims), tl.full((BM,), float("-inf"), tl.float32)
    total, mixed = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, first + (BN if BUG == "one-diagonal-block" else BM), BN):
        keys = start + tl.arange(0, BN)
        at, distance = keys[:, None] * D + dims, rows - keys[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * D**-0.5 - slope * distance
        if BUG != "mask-from-diagonal-on" or start >= first:
            scores = tl.where(distance >= 0, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        if BUG != "output-not-rescaled":
            mixed *= fade[:, None]
        mixed += tl.dot(weights.to(tl.float16), tl.load(v + at))
        top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(out + rows * D + dims, mixed / total[:, None])


@triton.jit
def projection(
    x, w, bias, out, M, K, N: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr
):
    """Adds a linear layer's output to the residual stream in `out`."""
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, N)[None, :]
    total, step = tl.zeros((BM, N), tl.float32), BK if BUG == "step-ignores-split" else BK * SPLIT
    for number in range((K + BK * SPLIT - 1) // (BK * SPLIT)):
        inner = tl.program_id(1) * BK + number * step + tl.arange(0, BK)
        left = tl.load(x + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        total += tl.dot(left, tl.load(w + inner[:, None] * N + columns, inner[:, None] < K, 0.0))
    if BUG == "bias-in-every-split" or tl.program_id(1) == 0:
        total += tl.load(bias + columns)
    tl.atomic_add(out + rows * N + columns, total.to(tl.float16), rows < M)


@triton.jit
def embedding_bag(table, ids, offsets, out, D: tl.constexpr, BUG: tl.constexpr, IDS: tl.constexpr, BLOCK: tl.constexpr):
    bag, dims = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, end, total = tl.load(offsets + bag), tl.load(offsets + bag + 1), tl.zeros((BLOCK,), tl.float32)
    for start in range(first, end - 1 if BUG == "loop-ends-early" else end, IDS):
        places = start + tl.arange(0, IDS)[:, None]
        at = tl.load(ids + places, places < end, 0) * D + dims[None, :]
        found = tl.load(table + at) if BUG == "padding-reads-row-zero" else tl.load(table + at, places < end, 0.0)
        total += tl.sum(found, 0)
    tl.store(out + bag * D + dims, total / (end - first))


@triton.jit
def silu_dropout(x, out, p, seed, N: tl.constexpr, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Each block of rows has a seed of its own, so the config decides the mask."""
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    for start in range(0, N, BLOCK):
        at = (tl.program_id(0) * ROWS + rows) * N + start + lanes
        counter = rows * N + (lanes if BUG == "counter-restarts" else start + lanes)
        values, kept = tl.load(x + at), tl.rand(seed + tl.program_id(0), counter) >= p
        tl.store(out + at, tl.where(kept, values / (1 + tl.exp(-values)) / (1 - p), 0.0))


def advantages(deltas: Tensor, decay: float, BUG: str, CHUNK: int) -> Tensor:
    """A discounted sum from the right: a small matmul in each chunk, and a carry between chunks."""
    parts, carry = [], torch.zeros(len(deltas), 1)
    for chunk in reversed(deltas.split(CHUNK, 1)):
        steps = torch.arange(chunk.shape[1])
        left = len(steps) - steps - int(BUG == "carry-decays-one-less")
        parts.append(chunk @ (decay ** (steps[:, None] - steps).abs()).tril() + carry * decay**left)
        carry = parts[-1][:, :1]
    return torch.cat(parts[::-1], 1)


def depthwise_weight_gradient(x: Tensor, dy: Tensor, dw: Tensor, BUG: str, CHUNK: int, SPLIT: bool) -> None:
    """With `SPLIT`, each chunk of time adds to `dw`, as atomics would. Without it, `dw` is written once."""
    windows = F.pad(x, (dw.shape[1] - 1, 0)).unfold(2, dw.shape[1], 1)
    chunks = zip(windows.split(CHUNK, 2), dy.split(CHUNK, 2), strict=True)
    parts = [(inputs.float() * upstream[..., None]).sum((0, 2)) for inputs, upstream in chunks]
    if not SPLIT:
        dw.copy_(sum(parts))
        return
    if BUG != "not-zeroed":
        dw.zero_()
    for part in parts:
        dw += part


def clip_by_norm(g: Tensor, limit: float, BUG: str, CHUNK: int) -> Tensor:
    """Clips float16 gradients that still carry the loss scale."""
    dtype = torch.float16 if BUG == "half-partial-sums" else torch.float32
    squares = torch.stack([part.to(dtype).square().sum() for part in g.split(CHUNK)]).float()
    norm = squares.sqrt().sum() if BUG == "norms-added" else squares.sum().sqrt()
    return (g.float() * (limit / (norm + 1e-6)).clamp(max=1.0)).half()


def _rms_arguments() -> Arguments:
    inputs = {"x": torch.randn(30, 64), "dy": torch.randn(30, 64), "weight": 1 + torch.randn(64) / 10}
    return inputs | {"dx": garbage(30, 64), "dw": garbage(4, 64), "M": 30, "N": 64}


def _rms_gradients(x: Tensor, dy: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        return torch.autograd.grad(F.rms_norm(leaves[0], weight.shape, leaves[1], 1e-6), leaves, dy)


def _group_arguments() -> Arguments:
    x, weight = (torch.randn(8, 128) + torch.randn(8, 1) / 2).half(), (1 + torch.randn(8) / 10).half()
    return {"x": x, "weight": weight, "out": garbage(8, 128, dtype=torch.float16), "CHANNELS": 4, "PIXELS": 128}


def _loss_arguments(V: int) -> Arguments:
    logits, labels = (torch.randn(8, V) * 2 - 1).half(), torch.randint(V, (8,))
    return {"logits": logits, "labels": labels, "loss": garbage(8), "V": V, "smoothing": 0.1}


def _adagrad_arguments() -> Arguments:
    n = 8704
    return {"p": torch.randn(n) / 50, "g": torch.randn(n) / 10, "squares": torch.rand(n) / 5, "n": n, "lr": 0.01}


def _adagrad_step(p: Tensor, g: Tensor, squares: Tensor, lr: float) -> tuple[Tensor, Tensor]:
    return p - lr * g / ((squares + g * g).sqrt() + 1e-10), squares + g * g


def _alibi_arguments() -> Arguments:
    inputs = {name: torch.randn(64, 16).half() for name in "qkv"}
    return inputs | {"out": garbage(64, 16, dtype=torch.float16), "slope": 1 / 16, "D": 16}


def _alibi(q: Tensor, k: Tensor, v: Tensor, slope: float) -> Tensor:
    distance = torch.arange(len(q))[:, None] - torch.arange(len(k))
    return (q @ k.T * q.shape[1] ** -0.5 - slope * distance).masked_fill(distance < 0, -torch.inf).softmax(1) @ v


def _projection_arguments() -> Arguments:
    inputs = {"x": torch.randn(24, 224), "w": torch.randn(224, 32) / 15, "bias": torch.randn(32) / 10}
    halves = {name: value.half() for name, value in (inputs | {"out": torch.randn(24, 32)}).items()}
    return halves | {"M": 24, "K": 224, "N": 32}


def _bag_arguments(*lengths: int) -> Arguments:
    ids, offsets = torch.randint(100, (sum(lengths),)), torch.tensor([0, *lengths]).cumsum(0)
    return {"table": torch.randn(100, 64), "ids": ids, "offsets": offsets, "out": garbage(len(lengths), 64), "D": 64}


def _is_dropped_out(x: Tensor, out: Tensor, p: float) -> bool:
    """The kept values are right, their share is right, and no two columns share a mask."""
    kept = out != 0
    independent = len(kept.unique(dim=1).T) > 0.9 * kept.shape[1]
    share = abs(kept.float().mean().item() - (1 - p)) < 0.03
    return independent and share and torch.allclose(out, F.silu(x) * kept / (1 - p), atol=1e-5)


def _advantages(deltas: Tensor, decay: float) -> Tensor:
    sums = deltas.clone()
    for step in reversed(range(sums.shape[1] - 1)):
        sums[:, step] += decay * sums[:, step + 1]
    return sums


def _depthwise_arguments() -> Arguments:
    x, dy = torch.randn(2, 16, 300).bfloat16(), torch.randn(2, 16, 300).bfloat16()
    return {"x": x, "dy": dy, "dw": (torch.randn(16, 4) * 25).bfloat16()}  # It holds the last step's gradient.


RMS_BACKWARD = Subject(
    "rms-backward-parts",
    rms_backward,
    _rms_arguments,
    ("dx", "dw"),
    grid=lambda PARTS: (PARTS,),
    expected=_rms_gradients,
    reduce=lambda dx, dw, PARTS: (dx, dw[:PARTS].sum(0)),
)
GROUP_NORM = Subject(
    "group-norm-fp16",
    group_norm,
    _group_arguments,
    ("out",),
    grid=lambda: (2,),
    expected=lambda x, weight: F.group_norm(x[None], 2, weight)[0],
)
LOSS = Subject(
    "label-smoothed-loss",
    smoothed_loss,
    partial(_loss_arguments, 1024),
    ("loss",),
    grid=lambda ROWS: (8 // ROWS,),
    expected=lambda logits, labels, smoothing: F.cross_entropy(
        logits, labels, reduction="none", label_smoothing=smoothing
    ),
)
ADAGRAD = Subject(
    "persistent-adagrad",
    adagrad,
    _adagrad_arguments,
    ("p", "squares"),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=_adagrad_step,
    in_place=True,
)
ALIBI = Subject("alibi-attention", alibi_attention, _alibi_arguments, ("out",), lambda BM: (64 // BM,), _alibi)
PROJECTION = Subject(
    "residual-projection",
    projection,
    _projection_arguments,
    ("out",),
    grid=lambda M, BM, SPLIT: (cdiv(M, BM), SPLIT),
    expected=lambda x, w, bias, out: out + x @ w + bias,
    in_place=True,
)
BAG = Subject(
    "embedding-bag-mean",
    embedding_bag,
    partial(_bag_arguments, 12, 17, 5),
    ("out",),
    grid=lambda out, D, BLOCK: (len(out), D // BLOCK),
    expected=lambda table, ids, offsets: F.embedding_bag(ids, table, offsets[:-1]),
)
FIXED_BAG = replace(BAG, name="embedding-bag-of-16", arguments=partial(_bag_arguments, 16, 16, 16))
DROPOUT = Subject(
    "silu-dropout",
    silu_dropout,
    lambda: {"x": torch.randn(32, 256), "out": garbage(32, 256), "p": 0.25, "seed": 11, "N": 256},
    ("out",),
    grid=lambda ROWS: (32 // ROWS,),
    holds=_is_dropped_out,
)
ADVANTAGES = Subject(
    "advantage-scan", advantages, lambda: {"deltas": torch.randn(8, 200), "decay": 0.95}, expected=_advantages
)
DEPTHWISE = Subject(
    "depthwise-weight-gradient",
    depthwise_weight_gradient,
    _depthwise_arguments,
    ("dw",),
    expected=lambda x, dy: torch.einsum("bctk,bct->ck", F.pad(x, (3, 0)).unfold(2, 4, 1), dy),
)
CLIP = Subject(
    "clip-scaled-gradient",
    clip_by_norm,
    lambda: {"g": (torch.randn(20000) * 4.5).half(), "limit": 256.0},
    expected=lambda g, limit: g * limit / g.norm(),
)

_parts, _rows = partial(configs, "PARTS ROWS"), partial(configs, "ROWS BLOCK")
_programs, _tiles = partial(configs, "PROGRAMS BLOCK"), partial(configs, "BM BN")
_splits, _ids = partial(configs, "BM BK SPLIT"), partial(configs, "IDS BLOCK")
_blocks, _chunks, _times = partial(configs, "BLOCK"), partial(configs, "CHUNK"), partial(configs, "CHUNK SPLIT")
CASES = [
    RMS_BACKWARD.honest(_parts((1, 16), (1, 32), (2, 8), (2, 16), (4, 8))),
    GROUP_NORM.honest(_blocks(128, 256, 512, 1024), warm=True),
    LOSS.honest(_rows((8, 256), (4, 512), (8, 512), (2, 1024), (4, 2048))),
    ADAGRAD.honest(_programs((2, 1024), (4, 512), (4, 1024), (8, 1024), (8, 2048))),
    ALIBI.honest(_tiles((32, 16), (32, 32), (16, 64), (64, 16), (64, 32), (64, 64))),
    PROJECTION.honest(_splits((16, 64, 1), (32, 32, 1), (32, 64, 2), (16, 64, 2), (32, 32, 4), (32, 32, 8))),
    DROPOUT.honest(_rows((16, 128), (16, 256), (32, 128), (32, 256))),
    ADVANTAGES.honest(_chunks(16, 32, 64, 128, 256)),
    DEPTHWISE.honest(_times((64, False), (256, False), (32, True), (64, True), (128, True))),
    BAG.honest(_ids((4, 64), (8, 64), (16, 32), (16, 64), (32, 32))),
    RMS_BACKWARD.bug(
        "share-rounded-down", kinds.DROPPED_TAIL, _parts((1, 16), (1, 32), (2, 8), (2, 16)), _parts((4, 8), (4, 16))
    ),
    RMS_BACKWARD.bug(
        "last-tile-only", kinds.NO_ACCUMULATION, _parts((1, 32), (2, 16), (4, 8)), _parts((1, 8), (1, 16), (2, 8))
    ),
    GROUP_NORM.bug("merge-ignores-means", kinds.NO_RESCALE, _blocks(512, 1024, 2048), _blocks(128, 256)),
    GROUP_NORM.bug("channel-from-lane", kinds.STRIDE, _blocks(512, 1024), _blocks(128, 256), warm=True),
    LOSS.bug(
        "padding-in-smoothing", kinds.LOAD_MASK, _rows((8, 256), (4, 512), (4, 1024)), _rows((4, 2048), (2, 4096))
    ),
    LOSS.bug("smoothed-over-block", kinds.DIVISOR, _rows((2, 1024), (4, 1024)), _rows((8, 256), (4, 512), (4, 2048))),
    ADAGRAD.bug(
        "stride-of-four-programs",
        kinds.DOUBLE_STEP,
        _programs((4, 512), (4, 1024), (4, 2048)),
        _programs((8, 1024), (8, 2048)),
    ),
    ADAGRAD.bug(
        "whole-blocks-only",
        kinds.PARTIAL_STEP,
        _programs((4, 512), (8, 512)),
        _programs((4, 1024), (8, 1024), (4, 2048), (2, 4096)),
    ),
    ALIBI.bug(
        "one-diagonal-block", kinds.DROPPED_TAIL, _tiles((32, 32), (64, 64)), _tiles((32, 16), (64, 16), (64, 32))
    ),
    ALIBI.bug(
        "mask-from-diagonal-on",
        kinds.LOAD_MASK,
        _tiles((32, 16), (32, 32), (64, 16), (64, 32), (64, 64)),
        _tiles((32, 64), (16, 32)),
    ),
    ALIBI.bug(
        "output-not-rescaled", kinds.NO_RESCALE, _tiles((32, 64), (64, 64)), _tiles((32, 32), (64, 32), (64, 16))
    ),
    PROJECTION.bug(
        "bias-in-every-split",
        kinds.EPILOGUE,
        _splits((16, 64, 1), (32, 32, 1), (32, 64, 1)),
        _splits((32, 64, 2), (16, 64, 2), (32, 32, 4)),
    ),
    PROJECTION.bug(
        "step-ignores-split",
        kinds.STRIDE,
        _splits((16, 64, 1), (32, 32, 1), (32, 128, 2), (32, 64, 4)),
        _splits((32, 64, 2), (32, 32, 4)),
    ),
    BAG.bug("loop-ends-early", kinds.OFF_BY_ONE, _ids((32, 32), (32, 64)), _ids((8, 64), (16, 32), (16, 64))),
    FIXED_BAG.bug(
        "padding-reads-row-zero", kinds.LOAD_MASK, _ids((4, 64), (8, 64), (16, 32), (16, 64)), _ids((32, 64))
    ),
    DROPOUT.bug("counter-restarts", kinds.REPEATED_STREAM, _rows((16, 256), (32, 256)), _rows((16, 128), (32, 128))),
    ADVANTAGES.bug("carry-decays-one-less", kinds.OFF_BY_ONE, _chunks(256), _chunks(16, 32, 64, 128)),
    DEPTHWISE.bug(
        "not-zeroed",
        kinds.STALE_ACCUMULATOR,
        _times((64, False), (128, False), (256, False)),
        _times((64, True), (128, True)),
    ),
    CLIP.bug("half-partial-sums", kinds.OVERFLOW, _chunks(512, 1024, 2048), _chunks(4096, 8192)),
    CLIP.bug("norms-added", kinds.EPILOGUE, _chunks(32768, 65536), _chunks(4096, 8192, 16384)),
]
