"""`assert_close` and `manual_check`, which compare an output with its reference."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from profiler.mismatch import Mismatch, Summary
from profiler.tensors import as_tensor, wraps_tensor
from profiler.tolerance import Tolerance, chosen_tolerance, compare, default_tolerance, largest, norm, rms


def assert_close(
    out: Any, ref: Any, *, rtol: float | None = None, atol: float | None = None, max_mismatch: float = 0.0
) -> None:
    """Raise `Mismatch` unless `out` equals `ref` up to rounding.

    Takes tensors, arrays and numbers, and tuples, lists or dicts of them. The default tolerance follows the
    dtype and the scale of `ref`. `rtol` alone replaces its factor; with `atol` the bound is the usual
    `atol + rtol * |ref|`. `max_mismatch` is the fraction of elements that may exceed the bound.
    """
    validate_tolerance(rtol, atol, max_mismatch)
    for path, got, expected in pairs(out, ref, ""):
        if is_numeric(got) and is_numeric(expected):
            problem = difference(as_tensor(got), as_tensor(expected), rtol, atol, max_mismatch)
        else:
            same = not is_numeric(got) and not is_numeric(expected) and np.array_equal(got, expected)
            problem = None if same else f"got {_brief(got)}, expected {_brief(expected)}"
        if problem:
            raise Mismatch(f"output{path}: {problem}" if path else problem)


def manual_check(out: Any, ref: Any, check: Callable[[Any, Any], object] | None = None, *, index: Any = ...) -> None:
    """Apply `index` to both sides, then `check(out, ref)` or the default tolerance. Raises `Mismatch`.

    `check` passes by returning None or true, and rejects by returning false or raising `AssertionError`.
    """
    out, ref = _select(out, index), _select(ref, index)
    try:
        verdict = (check or assert_close)(out, ref)
    except Mismatch:
        raise
    except AssertionError as error:
        raise Mismatch(str(error) or "the check's assertion failed") from error
    if isinstance(verdict, (torch.Tensor, np.ndarray)):
        verdict = verdict.all()
    if verdict is not None and not verdict:
        raise Mismatch("the check returned false")


def deviation(out: Any, ref: Any) -> float | None:
    """The largest error divided by the reference's largest finite magnitude, for the output that is furthest off."""
    ratios = []
    for _, got, expected in pairs(out, ref, ""):
        if is_numeric(got) and is_numeric(expected) and as_tensor(got).numel():
            got, expected = as_tensor(got), as_tensor(expected)
            if got.shape != expected.shape:
                return None
            error = max(float(piece.error.max()) for piece in compare(got, expected, Tolerance()))
            ratios.append(error / (largest(expected) or 1.0))
    return worst if math.isfinite(worst := max(ratios, default=math.nan)) else None


def validate_tolerance(rtol: object, atol: object, max_mismatch: object) -> None:
    for name, value in ("rtol", rtol), ("atol", atol):
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}")
    if not (isinstance(max_mismatch, numbers.Real) and 0 <= float(max_mismatch) < 1):
        raise ValueError(f"max_mismatch is a fraction of the elements, from 0 to under 1; got {max_mismatch!r}")


def is_numeric(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, (torch.Tensor, float, complex)) or wraps_tensor(value)


def pairs(out: Any, ref: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """The corresponding parts of an output and its reference, each with its path."""
    if isinstance(out, Mapping) and isinstance(ref, Mapping):
        if out.keys() != ref.keys():
            raise Mismatch(f"output{path} has the keys {list(out)}, expected {list(ref)}")
        for key in ref:
            yield from pairs(out[key], ref[key], f"{path}[{key!r}]")
    elif isinstance(out, (tuple, list)) and isinstance(ref, (tuple, list)):
        if len(out) != len(ref):
            raise Mismatch(f"output{path} has {len(out)} items, expected {len(ref)}")
        for position, (got, expected) in enumerate(zip(out, ref, strict=True)):
            yield from pairs(got, expected, f"{path}[{position}]")
    else:
        yield path, out, ref


def _select(value: Any, index: Any) -> Any:
    if index is ... or value is None:
        return value
    if isinstance(value, Mapping):
        return {key: _select(item, index) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(_select(item, index) for item in value)
    part = value[index]
    if 0 in getattr(part, "shape", ()) and 0 not in value.shape:
        raise ValueError(f"index={index!r} selects nothing from shape {tuple(value.shape)}, so nothing could fail")
    return part


def _brief(value: object) -> str:
    return f"a tensor of shape {tuple(as_tensor(value).shape)}" if hasattr(value, "shape") else f"{value!r:.80}"


def difference(
    out: torch.Tensor, ref: torch.Tensor, rtol: float | None, atol: float | None, max_mismatch: float
) -> str | None:
    """How a tensor differs from its reference, or None if it is within the tolerance."""
    if out.shape != ref.shape:
        return f"the shape is {tuple(out.shape)}, expected {tuple(ref.shape)}"
    if not out.numel():
        return None
    on_gpu = out.is_cuda or ref.is_cuda
    tolerance = chosen_tolerance(rtol, atol) or default_tolerance(out.dtype, ref.dtype, on_gpu=on_gpu)

    size = rms(ref) if tolerance.scaled and tolerance.relative else 0.0
    summary, error = Summary(out, ref, tolerance), 0.0
    for piece in compare(out, ref, tolerance, size):
        summary.add(piece)
        if tolerance.l2:  # The elements that `max_mismatch` allows stay out of the norm too.
            error = math.hypot(error, norm(piece.error.masked_fill_(piece.bad, 0.0), over=math.sqrt(out.numel())))
    if summary.bad > max_mismatch * out.numel():
        return str(summary)
    # A norm over a few elements averages nothing out, and a single sum that cancels can dominate it.
    if tolerance.l2 and out.numel() >= 64 and error > tolerance.l2 * size + tolerance.absolute:
        return (
            f"each element is close, but the error's rms is {error:.3g} where the reference's is "
            f"{size:.3g}; allowed: {tolerance.l2:.3g} of it"
        )
    return None
