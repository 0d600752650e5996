"""Tolerances for rounding error, and the comparison that finds the elements outside them."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from profiler.tensors import Block, bits, blocks


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """A bound on errors: an element passes if `|error| <= absolute + relative * size`.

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


_from_gpu = contextvars.ContextVar("from_gpu", default=False)
_MASK_VALUE, _NEAR_MASK = -1e4, 0.99
_CHANGE_TOLERANCE = 0.1
_LEAST_SKIPS, _STRAY = 16, 0.01  # Fewer elements, or a smaller share, may have been tipped by rounding.
_GARBAGE_FACTOR = 100.0
_SAFE_SCALE = 1e10  # Squares of values within this factor of 1 neither overflow nor vanish in float32.
# A comparison holds two widened blocks and a few masks. GPU blocks are large, since each operation is a launch.
# Host blocks are small, since the host's allocator is slow to reuse what each block has freed.
_GPU_BLOCK_BYTES, _HOST_BLOCK_ELEMENTS = 32 << 20, 1 << 18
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
    if (on_gpu or _from_gpu.get()) and epsilon == 2.0**-23:
        epsilon = 2.0**-10
    relative, l2 = _BY_EPSILON.get(epsilon, (0.0, None))
    # Near zero a format has a fixed step, and no relative accuracy.
    step = max(info.smallest_normal * info.eps for info in formats) if relative else 0.0
    return Tolerance(relative=relative, absolute=step, l2=l2)


@contextlib.contextmanager
def gpu_tolerances() -> Iterator[None]:
    """Give host tensors the default tolerances of a GPU's, for checking copies of a GPU's results."""
    token = _from_gpu.set(True)
    try:
        yield
    finally:
        _from_gpu.reset(token)


def chosen_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    return Tolerance(relative=rtol or 0.0, absolute=atol or 0.0, scaled=atol is None)


@dataclass
class BlockErrors:
    """The errors in one block of a comparison, on the output's device. Asking for the next block frees the tensors."""

    block: Block
    bad: torch.Tensor
    error: torch.Tensor  # Infinite where only one side is finite.


def compare(
    out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance, ref_rms: float | None = None
) -> Iterator[BlockErrors]:
    """Yield the errors of `out` block by block, so that the extra memory does not grow with the tensors."""
    overall = (rms(ref) if ref_rms is None else ref_rms) if tolerance.scaled and tolerance.relative else 0.0
    for block in _blocks_of(out, ref):
        piece = BlockErrors(block, *_compare_block(out[block], ref[block], tolerance, overall))
        if overall and ref.ndim > 1 and ref.shape[-1] > 1 and has_any(piece.bad):  # A row can only widen the bound.
            piece.bad &= piece.error > _bound(_row_rms(ref[block], piece.error), tolerance)
        yield piece
        del piece.bad, piece.error


def mismatches(out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """A mask of the elements outside the tolerance."""
    mask = torch.empty(out.shape, dtype=torch.bool, device=out.device)
    for piece in compare(out, ref, tolerance):
        mask[piece.block] = piece.bad
    return mask


def wrong_changes(out: torch.Tensor, ref: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """A mask of the elements of an in-place update that moved otherwise than the reference's did.

    An optimizer's step may be far smaller than the tolerance of the values. Elements that are not finite pass.
    """
    dtype, mask = _wide_dtype(out, ref), torch.empty(out.shape, dtype=torch.bool, device=out.device)
    limits = torch.finfo(out.dtype)
    is_partial = limits.bits == 16 and _differs_only_in_skips(out, ref, before)
    for block in _blocks_of(out, ref):
        got, expected, start = (_copy(tensor[block], dtype, out.device) for tensor in (out, ref, before))
        if is_partial:
            mask[block] = got.sub_(expected.to(out.dtype)).abs_() > 0
            continue
        error, change = got.sub_(expected).abs_(), expected.sub_(start).abs_()
        bound = change.clamp_(min=rms(change)).mul_(_CHANGE_TOLERANCE)
        mask[block] = error > bound.add_(start.abs_().mul_(2 * limits.eps).add_(limits.smallest_normal))
    return mask


def _differs_only_in_skips(out: torch.Tensor, ref: torch.Tensor, before: torch.Tensor) -> bool:
    """Whether two updates are the same, but for elements that one of them leaves as they were.

    In 16 bits a whole step may be no larger than a rounding error. Rounding would not take only one side.
    """
    differing, skipped, moved = 0, [0, 0], 0
    for block in _blocks_of(out, ref):
        *sides, start = (_copy(tensor[block], out.dtype, out.device) for tensor in (out, ref, before))
        differs = (sides[0] - sides[1]).abs_() > 0
        differing += int(differs.sum())
        skipped = [count + int((differs & (side == start)).sum()) for count, side in zip(skipped, sides, strict=True)]
        moved += int(((sides[1] - start).abs_() > 0).sum())
    return max(skipped) >= max(_LEAST_SKIPS, _STRAY * moved, (1 - _STRAY) * differing)


def without_garbage(out: torch.Tensor, ref: torch.Tensor, before: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An output and its reference, with ordinary values in place of huge ones that neither of them wrote.

    The tolerance follows the scale of the reference, so leftovers from `torch.empty` would let anything pass.
    """
    if not out.is_floating_point() or not out.shape == ref.shape == before.shape or out.dtype != ref.dtype:
        return out, ref
    if (scale := rms(ref)) < _GARBAGE_FACTOR:
        return out, ref
    ref, before = ref.to(out.device), before.to(out.device)
    if not (written := bits(ref) != bits(before)).any():
        return out, ref
    if _GARBAGE_FACTOR * (usual := rms(bits(ref)[written].view(ref.dtype))) > scale:
        return out, ref
    written |= bits(out) != bits(before)
    return out.where(written, usual), ref.where(written, usual)


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds only zeros, NaN, infinities and mask values. Real data shows in the first elements."""
    parts = itertools.chain([next(blocks(tensor.shape, 4096))], _blocks_of(tensor))
    return not any(_ordinary(tensor[block]).any() for block in parts)


def has_any(mask: torch.Tensor) -> bool:
    """`mask.any()`, which is several times slower on the host."""
    return mask.numel() > 0 and bool(mask.view(torch.uint8).max() if mask.is_cpu else mask.any())


def count(mask: torch.Tensor) -> int:
    """The number of true elements in one block's mask. A plain `sum` would first copy the mask to int64."""
    return int(mask.sum(dtype=torch.float32))


def rms(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements that are not mask values, without overflow at any scale."""
    return math.hypot(*(_ordinary_norm(tensor[block], over=math.sqrt(tensor.numel())) for block in _blocks_of(tensor)))


def _ordinary_norm(values: torch.Tensor, over: float) -> float:
    if values.is_cpu and values.dtype == torch.float32:  # The host pays for each pass, and most data needs only two.
        low, high = map(float, torch.aminmax(values))
        if low > _NEAR_MASK * _MASK_VALUE and 1 / _SAFE_SCALE < max(-low, high) < _SAFE_SCALE:
            return float(torch.linalg.vector_norm(values)) / over
    return norm(_ordinary(values), over)


def norm(values: torch.Tensor, over: float) -> float:
    """The Euclidean norm of `values`, divided by `over`, without overflow. `values` is overwritten."""
    scale = _normalise(values)
    return float(torch.linalg.vector_norm(values)) / over * scale


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude among the finite elements that are not mask values."""
    return max(float(_ordinary(tensor[block]).abs_().max()) for block in _blocks_of(tensor))


def _compare_block(
    out: torch.Tensor, ref: torch.Tensor, tolerance: Tolerance, overall: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask of bad elements, and the errors. Both are computed in place, on one copy of each side."""
    exact_integers = tolerance.exact and not is_inexact(out.dtype) and not is_inexact(ref.dtype)
    dtype = torch.int64 if exact_integers else _wide_dtype(out, ref)  # float64 cannot tell large integers apart.
    got, expected = _copy(out, dtype, out.device), _copy(ref, dtype, out.device)
    if exact_integers:
        got -= expected
        del expected
        return got != 0, got.double().abs_()
    if out.is_cpu and out.numel():  # The host pays for each pass over a block, and a GPU for each launch.
        least_bound = tolerance.absolute + tolerance.relative * min(overall, torch.finfo(dtype).max)
        if float((error := _abs(got.sub_(expected))).max()) <= min(0.99 * least_bound, torch.finfo(dtype).max):
            return torch.zeros_like(error, dtype=torch.bool), error
        del error
        got.copy_(out)
    same = got.isnan().logical_and_(expected.isnan()).logical_or_(got == expected)
    error = _abs(got.sub_(expected)).nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same, 0.0)
    size = _abs(expected).nan_to_num_(nan=0.0, posinf=0.0).clamp_(min=min(overall, torch.finfo(dtype).max))
    return error > _bound(size, tolerance), error


def _bound(size: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """The allowed error, written over `size`. The bound stays finite, so that an infinite error exceeds it."""
    return size.mul_(tolerance.relative).add_(tolerance.absolute).clamp_(max=torch.finfo(size.dtype).max)


def _row_rms(ref: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    values = _ordinary(ref, like.device)
    scale = _normalise(values) / math.sqrt(values.shape[-1])
    rows: torch.Tensor = torch.linalg.vector_norm(values, dim=-1, keepdim=True).mul_(scale)
    return rows.to(like.dtype)


def _normalise(values: torch.Tensor) -> float:
    """Divide `values` by their largest magnitude, so that their squares stay in range, and return that divisor."""
    ends = torch.stack(torch.aminmax(values)) if values.is_cpu else values  # The host's infinity norm is slow.
    scale = max(float(torch.linalg.vector_norm(ends, math.inf)), torch.finfo(values.dtype).tiny)
    values.div_(scale)
    return scale


def _ordinary(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A real, widened copy, with NaN, infinities and mask values set to zero.

    A mask value is a large negative number that fills several places, as -1e9 does in attention scores.
    """
    values = _copy(tensor, _wide_dtype(tensor), device or tensor.device).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
    if tensor.is_floating_point():
        limit = _NEAR_MASK * min(lowest := float(values.min()), _MASK_VALUE)
        if lowest <= limit and float((values <= limit).sum(dtype=torch.bfloat16)) > 1:  # The smallest copy.
            torch.threshold_(values, limit, 0.0)
    return values.abs() if values.is_complex() else values


def _blocks_of(*tensors: torch.Tensor) -> Iterator[Block]:
    dtype = _wide_dtype(*tensors)
    on_gpu = _GPU_BLOCK_BYTES // dtype.itemsize // (2 if dtype.is_complex else 1)  # Complex `abs` is not in place.
    return blocks(tensors[0].shape, _HOST_BLOCK_ELEMENTS if tensors[0].is_cpu else on_gpu)


def _wide_dtype(*tensors: torch.Tensor) -> torch.dtype:
    """The dtype to compute in: single precision if that holds every value of these tensors, else double."""
    single = all(is_inexact(tensor.dtype) and torch.finfo(tensor.dtype).bits <= 32 for tensor in tensors)
    if any(tensor.is_complex() for tensor in tensors):
        return torch.complex64 if single else torch.complex128
    return torch.float32 if single else torch.float64


def _copy(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def _abs(values: torch.Tensor) -> torch.Tensor:
    return values.abs() if values.is_complex() else values.abs_()
