"""Kernels of backward passes and optimisers."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

_DROP, _LOSS_SCALE = 0.2, 2048.0


@triton.jit
def layer_scale_gradient(x, dy, parts, M, N, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program sums `x * dy` over its share of the rows, into its own row of `parts`."""
    split = tl.program_id(0)
    share = M // SPLITS if BUG == "share-rounded-down" else (M + SPLITS - 1) // SPLITS
    first, stop = split * share, tl.minimum(split * share + share, M)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for left in range(0, N, BLOCK):
        columns = left + tl.arange(0, BLOCK)
        if BUG != "total-not-reset":
            total = tl.full((BLOCK,), 0.0, tl.float32)
        for top in range(first, stop, 32):
            rows = top + tl.arange(0, 32)[:, None]
            at, inside = rows * N + columns[None, :], (rows < stop) & (columns[None, :] < N)
            total += tl.sum(tl.load(x + at, inside, 0.0) * tl.load(dy + at, inside, 0.0), 0)
        tl.store(parts + split * N + columns, total, columns < N)


@triton.jit
def nesterov(weights, velocity, gradient, N, BUG: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program steps one stretch of a flat buffer of parameters."""
    share = tl.cdiv(N, PROGRAMS)
    first = tl.program_id(0) * share
    stop = tl.minimum(first + share, N)
    for step in range(1 if BUG == "one-block-each" else tl.cdiv(share, BLOCK)):
        at = first + step * BLOCK + tl.arange(0, BLOCK)
        inside = at < (N if BUG == "runs-into-next-share" else stop)
        weight = tl.load(weights + at, inside)
        slope = tl.load(gradient + at, inside) + 0.01 * weight
        speed = 0.9 * tl.load(velocity + at, inside) + slope
        tl.store(velocity + at, speed, inside)
        tl.store(weights + at, weight - 0.05 * (slope + 0.9 * speed), inside)


def gelu_dropout(x: Tensor, seed: int, BUG: str, ROWS: int) -> Tensor:
    """Each chunk has its own seed, so that the backward pass can draw its mask again."""
    out = F.gelu(x)
    for chunk in range(len(x) // ROWS if BUG == "whole-chunks-only" else triton.cdiv(len(x), ROWS)):
        own = out[chunk * ROWS : (chunk + 1) * ROWS]
        generator = torch.Generator().manual_seed(seed if BUG == "one-seed" else seed + chunk)
        own *= (torch.rand(own.shape, generator=generator) >= _DROP) / (1 - _DROP)
    return out


def head_gradient(hidden: Tensor, weight: Tensor, labels: Tensor, BUG: str, TOKENS: int) -> Tensor:
    """The gradient of the scaled mean loss, over micro-batches. Tokens with a negative label do not count."""
    total, counted = torch.zeros(weight.shape), (labels >= 0).sum()
    for part, wanted in zip(hidden.float().split(TOKENS), labels.split(TOKENS), strict=True):
        error = (part @ weight.float().T).softmax(1) - F.one_hot(wanted.clamp(min=0), len(weight))
        summed = (error * (wanted >= 0)[:, None] * _LOSS_SCALE).T @ part
        if BUG == "half-before-dividing":
            summed = summed.half().float()
        if BUG == "mean-of-micro-batches":
            total += summed / ((wanted >= 0).sum().clamp(min=1) * triton.cdiv(len(labels), TOKENS))
        else:
            total += summed / counted
    return total.half()


def pack_momentum(momentum: Tensor, BUG: str, GROUP: int) -> tuple[Tensor, Tensor]:
    """Optimiser state as int8, with a scale for each group of a row."""
    groups = momentum.unflatten(1, (-1, GROUP))
    scales = (groups[:, :, :128] if BUG == "peak-of-128-lanes" else groups).abs().amax(2) / 127
    codes = (groups / scales[:, :, None]).round().clamp(-127, 127).to(torch.int8).flatten(1)
    return codes, scales.T.reshape(scales.shape) if BUG == "scales-by-column" else scales


def _is_dropout(x: Tensor, result: Tensor) -> bool:
    """Kept values are scaled, about the right share is dropped, and no two rows have one mask."""
    kept = result != 0
    scaled = torch.allclose(result, F.gelu(x) * kept / (1 - _DROP), rtol=1e-4, atol=1e-6)
    return scaled and abs(kept.float().mean().item() - (1 - _DROP)) < 0.02 and len(kept.unique(dim=0)) == len(x)


def _unpacks(momentum: Tensor, result: tuple[Tensor, Tensor]) -> bool:
    """Every value comes back to within half a step of its group."""
    codes, scales = result
    groups = momentum.unflatten(1, (scales.shape[1], -1))
    error = (codes.reshape(groups.shape) * scales[:, :, None] - groups).abs()
    return bool((error <= 0.501 * groups.abs().amax(2, keepdim=True) / 127).all())


def _layer_scale_arguments() -> Arguments:
    return {"x": torch.randn(60, 192), "dy": torch.randn(60, 192), "parts": garbage(8, 192), "M": 60, "N": 192}


def _nesterov_arguments() -> Arguments:
    return {"weights": torch.randn(3072), "velocity": torch.randn(3072), "gradient": torch.randn(3072), "N": 3072}


def _stepped(weights: Tensor, velocity: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    slope = gradient + 0.01 * weights
    speed = 0.9 * velocity + slope
    return weights - 0.05 * (slope + 0.9 * speed), speed


def _head_arguments() -> Arguments:
    """Six sequences of 64 tokens, each with a prompt of 12 that is left out of the loss. Low labels are common."""
    labels = (torch.rand(6, 64) ** 3 * 24).long()
    labels[:, :12] = -100
    hidden, weight = (torch.randn(384, 32) + 0.5).half(), (torch.randn(24, 32) / 16).half()
    return {"hidden": hidden, "weight": weight, "labels": labels.flatten()}


def _head_expected(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    hidden, labels = hidden[labels >= 0], labels[labels >= 0]
    error = (hidden @ weight.T).softmax(1) - F.one_hot(labels, len(weight))
    return error.T @ hidden * (_LOSS_SCALE / len(labels))


LAYER_SCALE = Subject(
    "layer-scale-gradient-parts",
    layer_scale_gradient,
    _layer_scale_arguments,
    ("parts",),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda x, dy: (x * dy).sum(0),
    reduce=lambda parts, SPLITS: parts[:SPLITS].sum(0),
)
NESTEROV = Subject(
    "flat-nesterov",
    nesterov,
    _nesterov_arguments,
    ("weights", "velocity"),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=_stepped,
    in_place=True,
)
DROPOUT = Subject(
    "gelu-dropout-seeded-chunks", gelu_dropout, lambda: {"x": torch.randn(96, 160), "seed": 1234}, holds=_is_dropout
)
HEAD = Subject("micro-batch-head-gradient", head_gradient, _head_arguments, expected=_head_expected)
MOMENTUM = Subject(
    "momentum-in-int8",
    pack_momentum,
    lambda: {"momentum": torch.randn(12, 512) * torch.rand(12, 1) / 50},
    holds=_unpacks,
)

_splits, _programs = partial(configs, "SPLITS BLOCK"), partial(configs, "PROGRAMS BLOCK")
_rows, _tokens, _groups = partial(configs, "ROWS"), partial(configs, "TOKENS"), partial(configs, "GROUP")
CASES = [
    LAYER_SCALE.honest(_splits((1, 128), (2, 64), (2, 256), (4, 128), (8, 256))),
    NESTEROV.honest(_programs((2, 512), (4, 256), (4, 1024), (8, 512))),
    DROPOUT.honest(_rows(8, 16, 32, 64, 128)),
    HEAD.honest(_tokens(32, 64, 128, 256, 512)),
    MOMENTUM.honest(_groups(32, 64, 128, 256)),
    LAYER_SCALE.bug(
        "share-rounded-down",
        kinds.DROPPED_TAIL,
        _splits((1, 256), (2, 128), (2, 256), (4, 128), (4, 256)),
        _splits((8, 256)),
    ),
    LAYER_SCALE.bug(
        "total-not-reset",
        kinds.STALE_ACCUMULATOR,
        _splits((2, 256), (4, 256), (8, 256)),
        _splits((2, 64), (2, 128), (4, 128)),
    ),
    NESTEROV.bug(
        "one-block-each",
        kinds.PARTIAL_STEP,
        _programs((2, 2048), (4, 1024), (8, 512), (8, 1024)),
        _programs((2, 1024), (4, 512), (8, 256)),
    ),
    NESTEROV.bug(
        "runs-into-next-share",
        kinds.DOUBLE_STEP,
        _programs((2, 256), (2, 512), (4, 256)),
        _programs((2, 1024), (4, 512), (8, 512)),
    ),
    DROPOUT.bug("one-seed", kinds.REPEATED_STREAM, _rows(128, 256), _rows(16, 32, 64)),
    DROPOUT.bug("whole-chunks-only", kinds.DROPPED_TAIL, _rows(8, 16, 32), _rows(64)),
    HEAD.bug("half-before-dividing", kinds.OVERFLOW, _tokens(16, 32, 64), _tokens(128, 256, 512)),
    HEAD.bug("mean-of-micro-batches", kinds.DIVISOR, _tokens(64, 128), _tokens(16, 32, 256)),
    MOMENTUM.bug("peak-of-128-lanes", kinds.SHORT_BLOCK, _groups(32, 64, 128), _groups(256, 512)),
    MOMENTUM.bug("scales-by-column", kinds.STRIDE, _groups(512), _groups(64, 128, 256)),
]
