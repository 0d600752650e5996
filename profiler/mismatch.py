"""The message that says how and where two tensors differ."""

import math
from typing import Any

import numpy as np
import torch

from profiler.tolerance import BlockErrors, Tolerance, compare, count, has_any

_RUNS_SHOWN = 4
_BINS = 1 << 16  # A longer axis is reported in ranges, which bounds the memory.


class Mismatch(AssertionError):
    """The error for an output that differs from its reference."""


def describe(out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> str:
    """The message for two tensors that differ."""
    summary = Summary(out, ref, tolerance)
    for piece in compare(out, ref, tolerance):
        summary.add(piece)
    return str(summary)


class Summary:
    """The counts, the worst element and the clusters of a comparison's errors. The tensors stay on the device."""

    def __init__(self, out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> None:
        self._out, self._ref, self._tolerance = out, ref, tolerance
        self.bad = self._not_finite = 0
        self._worst_error, self._worst = -1.0, (0,) * out.ndim
        self._widths = [-(-size // _BINS) for size in out.shape]
        self._hits = [np.zeros(min(size, _BINS), dtype=bool) for size in out.shape]

    def add(self, piece: BlockErrors) -> None:
        if not has_any(piece.bad):
            return
        self.bad += count(piece.bad)
        error, position = piece.error.where(piece.bad, -1.0).flatten().max(0)
        if (worst_error := float(error)) > self._worst_error:
            offsets = np.unravel_index(int(position), piece.bad.shape)
            self._worst = tuple(axis.start + int(offset) for axis, offset in zip(piece.block, offsets, strict=True))
            self._worst_error = worst_error
        if worst_error == math.inf:
            self._not_finite += count(piece.error == math.inf)
        for axis, (extent, width) in enumerate(zip(piece.block, self._widths, strict=True)):
            along = piece.bad.movedim(axis, 0).reshape(piece.bad.shape[axis], -1).any(1)
            first, offset = divmod(extent.start, width)
            if width > 1:
                along = torch.constant_pad_nd(along, (offset, -(offset + len(along)) % width)).view(-1, width).any(1)
            self._hits[axis][first : first + len(along)] |= along.cpu().numpy()

    def __str__(self) -> str:
        out, worst = self._out, self._worst
        lines = [
            f"{self.bad} of {out.numel()} elements differ ({self.bad / out.numel():.2%}); allowed: {self._tolerance}",
            f"worst at {list(worst)}: got {_show(out[worst])}, expected {_show(self._ref[worst])}",
        ]
        if self._not_finite:
            lines.append(f"{self._not_finite} of them are NaN or infinite on one side")
        runs = enumerate(map(_runs, self._hits, self._widths, out.shape))
        if clusters := [f"{_axis_name(axis, out.ndim)} {where}" for axis, where in runs if where]:
            lines.append(f"only in {'; '.join(clusters)}")
        return "\n".join(lines)


def _show(element: torch.Tensor) -> str:
    value = element.item()
    return f"{value:.{12 if element.element_size() >= 8 else 7}g}" if isinstance(value, float) else str(value)


def _axis_name(axis: int, ndim: int) -> str:
    if ndim == 1:
        return "elements"
    return {ndim - 1: "columns", ndim - 2: "rows"}.get(axis, f"dimension {axis} at")


def _runs(hit: np.ndarray[Any, Any], width: int, size: int) -> str:
    """The ranges of an axis that hold errors, or "" if errors cover the whole axis."""
    runs = (np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2) * width).clip(max=size)
    shown = runs[:_RUNS_SHOWN].tolist()
    if shown == [[0, size]]:
        return ""
    text = ", ".join(f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in shown)
    return text + (f" and {len(runs) - len(shown)} more ranges" if len(runs) > len(shown) else "")
