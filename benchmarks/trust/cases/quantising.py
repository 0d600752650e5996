"""Quantising to int8, with a scale for each row or for each block."""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Subject, configs, garbage


@triton.jit
def per_row(x, q, scales, N, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    top = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, BLOCK if BUG == "scale-from-first-block" else N, BLOCK):
        top = tl.maximum(top, tl.max(tl.abs(tl.load(x + rows * N + start + lanes, start + lanes < N, 0.0)), 1)[:, None])
    tl.store(scales + rows, top / 127)
    for start in range(0, N, BLOCK):
        steps = tl.load(x + rows * N + start + lanes, start + lanes < N, 0.0) / (top / 127)
        tl.store(q + rows * N + start + lanes, tl.clamp(tl.floor(steps + 0.5), -127, 127), start + lanes < N)


def per_block(x: Tensor, q: Tensor, scales: Tensor, BUG: str, GROUP: int) -> None:
    """The config sets how many elements share a scale."""
    groups = x.float().view(-1, GROUP)
    scale = groups.abs().amax(1, keepdim=True) / 127
    q.copy_((groups / scale).round().view_as(q))
    stride = max(GROUP // 64, 1) if BUG == "scales-laid-out-for-64" else 1
    scales[: len(groups) * stride : stride] = scale[:, 0]


def by_reciprocal(x: Tensor, scale: float, CHUNK: int, RECIPROCAL: bool) -> Tensor:
    """Multiplying by the reciprocal rounds some exact halves the other way."""
    steps = [part.float() * (1 / scale) if RECIPROCAL else part.float() / scale for part in x.split(CHUNK)]
    return torch.cat(steps).round().clamp(-127, 127).to(torch.int8)


def _per_row(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1) / 127
    return (x / scales[:, None]).round().to(torch.int8), scales


def _restores(x: Tensor, q: Tensor, scales: Tensor, GROUP: int) -> bool:
    groups = x.float().view(-1, GROUP)
    error = q.view(-1, GROUP) * scales[: len(groups), None] - groups
    return bool((error.abs() <= 0.51 * groups.abs().amax(1, keepdim=True) / 127).all())


PER_ROW = Subject(
    "int8-per-row",
    per_row,
    lambda: {"x": torch.randn(8, 300), "q": garbage(8, 300, dtype=torch.int8), "scales": garbage(8), "N": 300},
    ("q", "scales"),
    grid=lambda ROWS: (8 // ROWS,),
    expected=_per_row,
)
PER_BLOCK = Subject(
    "int8-per-block",
    per_block,
    lambda: {"x": torch.randn(2048).bfloat16(), "q": torch.zeros(2048, dtype=torch.int8), "scales": torch.zeros(128)},
    ("q", "scales"),
    holds=_restores,
)
STATIC = Subject(
    "int8-static-scale",
    by_reciprocal,
    lambda: {"x": torch.randn(8192).bfloat16(), "scale": 7 / 256},
    holds=lambda x, scale, result: bool(((result - (x.float() / scale).clamp(-127, 127)).abs() <= 0.501).all()),
)

_blocks = partial(configs, "ROWS BLOCK")
CASES = [
    PER_ROW.honest(_blocks((8, 64), (4, 128), (4, 256), (2, 512))),
    PER_BLOCK.honest(configs("GROUP", 32, 64, 128, 256)),
    STATIC.honest(configs("CHUNK RECIPROCAL", (1024, False), (2048, False), (4096, False), (4096, True))),
    PER_ROW.bug("scale-from-first-block", kinds.SHORT_BLOCK, _blocks((2, 512), (4, 512), (8, 1024)), _blocks((4, 256))),
    PER_BLOCK.bug("scales-laid-out-for-64", kinds.STRIDE, configs("GROUP", 16, 32, 64), configs("GROUP", 128)),
]
