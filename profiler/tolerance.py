"""What counts as rounding, and which elements are further off than that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from profiler.tensors import BLOCK_ELEMENTS, Block, blocks


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An element passes if `|error| <= absolute + relative * size`.

    If `scaled`, size is `max(|ref|, rms(ref), rms(its row))`: a sum that cancels to nearly zero still
    carries the rounding error of its terms. Otherwise it is `|ref|`. `l2` also bounds `|error| / |ref|` over
    the whole tensor, for formats so coarse that a real bug could hide inside the bound on each element.
    """

    relative: float = 0.0
    absolute: float = 0.0
    scaled: bool = True
    l2: float | None = None

    @property
    def exact(self) -> bool:
        return not self.relative and not self.absolute

    def __str__(self) -> str:
        size = "max(|ref|, rms(ref), rms(row))" if self.scaled else "|ref|"
        if self.exact:
            return "no difference"
        return f"|error| <= {self.absolute:.3g} + {self.relative:.3g} * {size}"


_MASK_VALUE = -1e4
# By the distance from 1.0 to the next number: (relative, l2).
_BY_EPSILON: dict[float, tuple[float, float | None]] = {
    2.0**-52: (1e-10, None),  # float64
    2.0**-23: (1e-4, None),  # float32
    2.0**-10: (1e-2, None),  # float16 and tf32
    2.0**-7: (5e-2, 1.2e-2),  # bfloat16
    2.0**-3: (0.13, 5e-2),  # float8 e4m3
    2.0**-2: (0.26, 0.1),  # float8 e5m2
}


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def default_tolerance(*dtypes: torch.dtype, on_gpu: bool) -> Tolerance:
    """The tolerance of the coarsest of these dtypes. On a GPU float32 gets tf32's, which `tl.dot` computes."""
    formats = [torch.finfo(dtype) for dtype in dtypes if is_inexact(dtype)]
    if not formats:
        return Tolerance()
    # torch reports half the true epsilon for e5m2fnuz.
    epsilon = max(2.0**-2 if "e5m2" in info.dtype else info.eps for info in formats)
    if on_gpu and epsilon == 2.0**-23:
        epsilon = 2.0**-10
    relative, l2 = _BY_EPSILON.get(epsilon, (0.0, None))
    # Near zero a format has a fixed step, and no relative accuracy.
    step = max(info.smallest_normal * info.eps for info in formats) if relative else 0.0
    return Tolerance(relative=relative, absolute=step, l2=l2)


def chosen_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    return Tolerance(relative=rtol or 0.0, absolute=atol or 0.0, scaled=atol is None)


@dataclass(frozen=True)
class Piece:
    """One block of a comparison, on the output's device."""

    block: Block
    bad: torch.Tensor
    error: torch.Tensor  # Infinite where only one side is finite.


def compare(out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> Iterator[Piece]:
    """Compare block by block, so that the extra memory does not grow with the tensors."""
    overall = rms(ref) if tolerance.scaled and tolerance.relative else 0.0
    exact_integers = tolerance.exact and not is_inexact(out.dtype) and not is_inexact(ref.dtype)
    for block in _blocks_of(out):
        got, expected = out[block], ref[block].to(out.device)
        if exact_integers:  # float64 cannot tell large integers apart.
            got, expected = got.to(torch.int64), expected.to(torch.int64)
            yield Piece(block, got != expected, (got - expected).double().abs())
            continue
        got, expected = _widen(got), _widen(expected)
        error = (got - expected).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
        error.masked_fill_((got == expected) | (got.isnan() & expected.isnan()), 0.0)
        size = expected.abs().nan_to_num_(nan=0.0, posinf=0.0)
        if overall:
            size = size.clamp_(min=overall)
            if ref.ndim > 1:
                rows = (_magnitudes(ref[block]).to(out.device) / overall).square_().mean(-1, keepdim=True)
                size = torch.maximum(size, rows.sqrt_() * overall)
        yield Piece(block, error > size.mul_(tolerance.relative).add_(tolerance.absolute), error)


def mismatches(out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """A mask of the elements outside the tolerance."""
    mask = torch.empty(out.shape, dtype=torch.bool, device=out.device)
    for piece in compare(out, ref, tolerance):
        mask[piece.block] = piece.bad
    return mask


def rms(tensor: torch.Tensor) -> float:
    """The root mean square of the ordinary elements, without overflow at any scale."""
    total = torch.zeros((), dtype=torch.float64, device=tensor.device)
    for block in _blocks_of(tensor):
        magnitudes = _magnitudes(tensor[block])
        largest = magnitudes.max().clamp(min=1e-300)
        total.hypot_(torch.linalg.vector_norm(magnitudes / largest) / math.sqrt(tensor.numel()) * largest)
    return float(total)


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude among the ordinary elements."""
    return max(float(_magnitudes(tensor[block]).max()) for block in _blocks_of(tensor))


def _blocks_of(tensor: torch.Tensor) -> Iterator[Block]:
    """Smaller on the host, whose allocator is slow to reuse what each block has freed."""
    return blocks(tensor.shape, BLOCK_ELEMENTS // 2 if tensor.is_cpu else BLOCK_ELEMENTS)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """Absolute values, with NaN, infinities and mask values counted as zero.

    A mask value is a large negative one that fills several places, as -1e9 does in attention scores.
    """
    values = _widen(tensor).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    if tensor.is_floating_point():
        masked = values <= 0.99 * values.min().clamp(max=_MASK_VALUE)
        values.masked_fill_(masked & (masked.sum() > 1), 0.0)
    return values.abs()
