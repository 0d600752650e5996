"""Say how two tensors differ, in a way that points at the bug."""

from __future__ import annotations

import numpy as np
import torch

from profiler.tolerance import Tolerance, compare

_RUNS_SHOWN = 4
_BINS = 1 << 16  # A longer axis is reported in ranges, which bounds the memory.


class Mismatch(AssertionError):
    """An output is not what it should be."""


def describe(out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> str:
    """Counts, the worst element and where errors cluster. Only these summaries leave the device."""
    count = not_finite = 0
    worst_error, worst = -1.0, (0,) * out.ndim
    widths = [-(-size // _BINS) for size in out.shape]
    hits = [torch.zeros(min(size, _BINS), dtype=torch.bool, device=out.device) for size in out.shape]
    for piece in compare(out, ref, tolerance):
        if not (found := int(piece.bad.sum())):
            continue
        count += found
        not_finite += int(piece.error.isinf().sum())
        error, position = piece.error.masked_fill(~piece.bad, -1.0).flatten().max(0)
        if float(error) > worst_error:
            offsets = np.unravel_index(int(position), piece.bad.shape)
            worst = tuple(axis.start + int(offset) for axis, offset in zip(piece.block, offsets, strict=True))
            worst_error = float(error)
        for axis, extent in enumerate(piece.block):
            along = piece.bad.movedim(axis, 0).reshape(piece.bad.shape[axis], -1).any(1)
            hits[axis][(along.nonzero().flatten() + extent.start) // widths[axis]] = True

    lines = [
        f"{count} of {out.numel()} elements differ ({count / out.numel():.2%}); allowed: {tolerance}",
        f"worst at {list(worst)}: got {_show(out[worst])}, expected {_show(ref[worst])}",
    ]
    if not_finite:
        lines.append(f"{not_finite} of them are NaN or infinite on one side")
    if clusters := [
        f"{_axis_name(axis, out.ndim)} {where}"
        for axis, hit in enumerate(hits)
        if (where := _runs(hit, widths[axis], out.shape[axis]))
    ]:
        lines.append(f"only in {'; '.join(clusters)}")
    return "\n".join(lines)


def _show(element: torch.Tensor) -> str:
    value = element.item()
    return f"{value:.{12 if element.element_size() >= 8 else 7}g}" if isinstance(value, float) else str(value)


def _axis_name(axis: int, ndim: int) -> str:
    if ndim == 1:
        return "elements"
    return {ndim - 1: "columns", ndim - 2: "rows"}.get(axis, f"dimension {axis} at")


def _runs(hit: torch.Tensor, width: int, size: int) -> str:
    """The ranges of an axis that hold errors, or nothing if they are all along it."""
    edge = hit.new_zeros(1)
    padded = torch.cat([edge, hit, edge])
    runs = ((padded[1:] != padded[:-1]).nonzero().view(-1, 2) * width).clamp(max=size)
    shown = runs[:_RUNS_SHOWN].tolist()
    if shown == [[0, size]]:
        return ""
    text = ", ".join(f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in shown)
    return text + (f" and {len(runs) - len(shown)} more ranges" if len(runs) > len(shown) else "")
