"""Functions that compute in NumPy."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs


def forward_substitution(lower: Tensor, b: Tensor, BUG: str, BLOCK: int) -> Tensor:
    matrix, x = lower.numpy(), b.numpy().copy()
    for start in range(0, len(x) - BLOCK + 1 if BUG == "whole-blocks-only" else len(x), BLOCK):
        own = slice(start, start + BLOCK)
        x[own] = np.linalg.solve(matrix[own, own], x[own] - matrix[own, :start] @ x[:start])
    return torch.from_numpy(x)


def brightness(frames: Tensor, BUG: str, ROWS: int) -> Tensor:
    """The sum of each column of bytes."""
    pixels, narrow = frames.numpy(), np.uint16 if BUG == "sums-in-uint16" else np.uint32
    parts = [pixels[start : start + ROWS].sum(0, dtype=narrow) for start in range(0, len(pixels), ROWS)]
    return torch.from_numpy(np.sum(parts, 0, dtype=np.int64))


def _solve_arguments() -> Arguments:
    lower = torch.eye(80, dtype=torch.float64) + torch.randn(80, 80, dtype=torch.float64).tril(-1) * 0.05
    return {"lower": lower, "b": torch.randn(80, 6, dtype=torch.float64)}


SOLVE = Subject(
    "forward-substitution",
    forward_substitution,
    _solve_arguments,
    expected=lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False),
)
BRIGHTNESS = Subject(
    "column-brightness",
    brightness,
    lambda: {"frames": torch.randint(256, (1080, 48), dtype=torch.uint8)},
    expected=lambda frames: frames.sum(0),
)

_blocks, _rows = partial(configs, "BLOCK"), partial(configs, "ROWS")
CASES = [
    SOLVE.honest(_blocks(8, 16, 32, 64, 128)),
    SOLVE.bug("whole-blocks-only", kinds.DROPPED_TAIL, _blocks(4, 8, 16), _blocks(32, 64)),
    BRIGHTNESS.bug("sums-in-uint16", kinds.OVERFLOW, _rows(32, 64, 128, 256), _rows(512)),
]
