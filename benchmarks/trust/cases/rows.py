"""Softmax, norms and losses, where a program takes whole rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def softmax(x, out, N, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * N + columns
    values = tl.load(x + at, columns < N, 0.0 if BUG == "padded-with-zero" else float("-inf"))
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(out + at, weights / tl.sum(weights, 1)[:, None], columns < N)


@triton.jit
def layer_norm(x, weight, out, N, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, lanes = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * N, tl.arange(0, BLOCK)[None, :]
    count = tl.cdiv(N, BLOCK) * BLOCK if BUG == "padded-count" else N
    sums, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, N, BLOCK):
        sums += tl.load(x + rows + start + lanes, start + lanes < N, 0.0).to(tl.float32)
    mean = tl.sum(sums, 1)[:, None] / count
    for start in range(0, N, BLOCK):
        centred = tl.load(x + rows + start + lanes, start + lanes < N, 0.0).to(tl.float32) - mean
        if BUG != "padding-in-variance":
            centred = tl.where(start + lanes < N, centred, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / count + 1e-5)
    for start in range(0, N, BLOCK):
        inside = start + lanes < N
        centred = tl.load(x + rows + start + lanes, inside).to(tl.float32) - mean
        tl.store(out + rows + start + lanes, centred * scale * tl.load(weight + start + lanes, inside), inside)


@triton.jit
def cross_entropy(logits, labels, loss, V, ROWS: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.arange(0, ROWS)
    top, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(logits + rows[:, None] * V + columns, columns < V, float("-inf"))
        new_top = tl.maximum(top, tl.max(values, 1))
        if BUG != "no-rescale":
            total *= tl.exp(top - new_top)
        top, total = new_top, total + tl.sum(tl.exp(values - new_top[:, None]), 1)
    tl.store(loss + rows, top + tl.log(total) - tl.load(logits + rows * V + tl.load(labels + rows)))


def rms_norm_half(x: Tensor, BLOCK: int) -> Tensor:
    """Each block's squares are summed into a float16, which is too small for a large block of large activations."""
    squares = sum(block.float().square().sum(1, keepdim=True).half().float() for block in x.split(BLOCK, 1))
    return (x * (squares / x.shape[1]).rsqrt()).half()


def row_mean(x: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """The mean of the blocks' means, which is the row's mean only if the blocks are of one size."""
    return torch.stack([block.mean(1) for block in x.split(BLOCK, 1)]).mean(0)


def _softmax_arguments(N: int, zeroed: bool = False) -> Arguments:
    return {"x": torch.randn(8, N), "out": torch.zeros(8, N) if zeroed else garbage(8, N), "N": N}


def _layer_norm_arguments(dtype: torch.dtype) -> Arguments:
    x, weight = (torch.randn(8, 384) + 0.3).to(dtype), (1 + torch.randn(384) / 10).to(dtype)
    return {"x": x, "weight": weight, "out": garbage(8, 384, dtype=dtype), "N": 384}


SOFTMAX = Subject(
    "softmax", softmax, partial(_softmax_arguments, 256), ("out",), lambda ROWS: (8 // ROWS,), lambda x: x.softmax(1)
)
SOFTMAX_260 = replace(SOFTMAX, name="softmax-260", arguments=partial(_softmax_arguments, 260, zeroed=True))
LAYER_NORM = Subject(
    "layer-norm-fp16",
    layer_norm,
    partial(_layer_norm_arguments, torch.float16),
    ("out",),
    grid=lambda ROWS: (8 // ROWS,),
    expected=lambda x, weight: F.layer_norm(x, weight.shape, weight),
)
LAYER_NORM_FP32 = replace(LAYER_NORM, name="layer-norm", arguments=partial(_layer_norm_arguments, torch.float32))
CROSS_ENTROPY = Subject(
    "cross-entropy",
    cross_entropy,
    lambda: {
        "logits": torch.randn(8, 1000) * 2,
        "labels": torch.randint(1000, (8,)),
        "loss": garbage(8),
        "V": 1000,
        "ROWS": 8,
    },
    ("loss",),
    grid=lambda: (1,),
    expected=lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
)
RMS_NORM = Subject(
    "rms-norm-fp16",
    rms_norm_half,
    lambda: {"x": (torch.randn(16, 2048) * 7.6).half()},
    expected=lambda x: F.rms_norm(x, x.shape[1:], eps=0.0),
)
ROW_MEAN = Subject("row-mean", row_mean, lambda: {"x": torch.rand(32, 1200)}, expected=lambda x: x.mean(1))

_blocks = partial(configs, "ROWS BLOCK")
_WHOLE_ROW, _EVEN = _blocks((2, 256), (4, 256), (8, 256)), _blocks((4, 128), (8, 128), (8, 64))
CASES = [
    SOFTMAX.honest(_WHOLE_ROW + _blocks((2, 512), (4, 1024)), warm=True),
    LAYER_NORM.honest(_EVEN + _blocks((4, 256), (2, 512))),
    SOFTMAX.bug("short", kinds.SHORT_BLOCK, _WHOLE_ROW, _blocks((4, 128)), warm=True),
    SOFTMAX.bug("short-majority", kinds.SHORT_BLOCK, _blocks((4, 256)), _blocks((2, 128), (4, 128), (8, 128))),
    SOFTMAX_260.bug("short-by-four", kinds.SHORT_BLOCK, _blocks((2, 512), (4, 512)), _WHOLE_ROW),
    SOFTMAX.bug("padded-with-zero", kinds.LOAD_MASK, _WHOLE_ROW, _blocks((4, 512))),
    LAYER_NORM.bug("padded-count", kinds.DIVISOR, _EVEN, _blocks((4, 256), (4, 512))),
    LAYER_NORM_FP32.bug("padding-in-variance", kinds.LOAD_MASK, _EVEN, _blocks((4, 512))),
    CROSS_ENTROPY.bug("no-rescale", kinds.NO_RESCALE, configs("BLOCK", 1024, 2048, 4096), configs("BLOCK", 256, 512)),
    RMS_NORM.bug("half-sum", kinds.OVERFLOW, configs("BLOCK", 128, 256, 512), configs("BLOCK", 2048)),
    ROW_MEAN.bug("mean-of-means", kinds.DIVISOR, configs("BLOCK", 100, 200, 400, 2048), configs("BLOCK", 256)),
]
