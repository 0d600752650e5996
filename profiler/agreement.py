"""How two configs' values for one output compare: close, apart by rounding, or apart in a way that chance explains."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from profiler.closeness import difference
from profiler.mismatch import describe
from profiler.tensors import bits, same_bits
from profiler.tolerance import (
    Tolerance,
    chosen_tolerance,
    default_tolerance,
    mismatches,
    without_garbage,
    wrong_changes,
)

_ROUGH = 0.1
_TIPPED = 0.001  # The share of elements that rounding may tip over a threshold, and so change entirely.
_WIDE_RANGE = 16  # Integers that span this many values may be rounded reals.
_OTHER_PLACES = 0.05
_SAME_SUM = 0.03  # As a share of the norm: four rounding steps of bfloat16.
_REPEATED, _LEAST_REPEAT = 256, 64  # Fewer values could be equal by chance.
_TIE = 2.0**-7  # Values this close are equal in bfloat16.
_MOST_PARTS = 16  # Along a longer axis, a local error would leave the maximum as it is.


@dataclass(frozen=True, kw_only=True)
class Output:
    """The rules for comparing values of one output. In each method, `agreed` is the value that most configs give."""

    before: torch.Tensor | None  # An argument's values before a launch.
    is_updated: bool  # The kernel is known to read those values.
    is_from_floats: bool  # Some input is of floats, so rounding may change an integer.
    rtol: float | None
    atol: float | None
    max_mismatch: float

    def is_untouched(self, result: torch.Tensor) -> bool:
        return self.before is not None and same_bits(result, self.before)

    def is_close(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result would pass with `agreed` as its reference."""
        if result.shape != agreed.shape:
            return False
        if result.dtype == agreed.dtype and same_bits(result, agreed):
            return True
        if difference(*self._compared(result, agreed), self.rtol, self.atol, self.max_mismatch):
            return self._is_rounded_integer(result, agreed, share=10 * _TIPPED)
        return int(self._wrong_changes(result, agreed).sum()) <= self.max_mismatch * result.numel()

    def is_near(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether rounding could explain the difference, in a kernel that computes in low precision."""
        return result.shape == agreed.shape and self._is_few(self._disputed(result, agreed), result, agreed)

    def may_be_coarse_rounding(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether sums in a format such as bfloat16, which round with a steady bias, could differ in this way."""
        if (tolerance := self._tolerance(result)).l2 is None:
            return False
        rough = dataclasses.replace(tolerance, relative=max(_ROUGH, tolerance.relative))
        is_far = mismatches(*self._compared(result, agreed), rough).any()
        return not is_far and int(self._wrong_changes(result, agreed).sum()) <= _ROUGH * result.numel()

    def resembles(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether most elements are close, or the errors are smaller than the values."""
        if result.shape != agreed.shape:
            return False
        is_local = 2 * int(self.errors(result, agreed).count_nonzero()) < result.numel()
        return is_local or self.relative_error(result, agreed) < 1

    def is_tipped(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether the only differences are those of a value that rounding tipped over a threshold."""
        if self._is_rounded_integer(result, agreed, share=0.75):
            return True
        return self._is_few(self.errors(result, agreed) != 0, result, agreed)

    def errors(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        """The `difference` where an element is not close, and elsewhere zero."""
        pair, tolerance = self._compared(result, agreed), self._tolerance(result)
        if tolerance.l2 and difference(*pair, None, None, max_mismatch=1.0):  # Small errors exceed the bound together.
            tolerance = dataclasses.replace(tolerance, relative=tolerance.l2)
        wrong = mismatches(*pair, tolerance) | self._wrong_changes(result, agreed)
        return self.difference(result, agreed).where(wrong, 0.0)

    def difference(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        """The result less the answer, or 1 where they differ and that says nothing."""
        gap = (result.double() - agreed.double()).nan_to_num(0.0, 0.0, 0.0)
        return gap.where(gap != 0, (bits(result) != bits(agreed.to(result.dtype))).double())

    def odd_elements(self, result: torch.Tensor, agreed: torch.Tensor) -> list[int]:
        """The flat indices of the last and the first element whose errors are among the larger ones."""
        errors = self.errors(result, agreed).abs().flatten()
        larger = (errors >= errors[errors > 0].median().nan_to_num(0.0)).nonzero()
        return list(dict.fromkeys([int(larger[-1]), int(larger[0])]))

    def relative_error(self, result: torch.Tensor, agreed: torch.Tensor) -> float:
        size = torch.linalg.vector_norm(self.written_values(agreed).nan_to_num(0.0, 0.0, 0.0))
        return float(torch.linalg.vector_norm(self.errors(result, agreed)) / size)

    def describe(self, result: torch.Tensor, agreed: torch.Tensor) -> str:
        if mismatches(*(pair := self._compared(result, agreed)), self._tolerance(result)).any():
            return describe(*pair, self._tolerance(result))
        wrong = int(self.errors(result, agreed).count_nonzero())
        return (
            difference(*pair, self.rtol, self.atol, 0.0) or f"{wrong} of {result.numel()} elements get another update"
        )

    def may_be_chance(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether two results have one distribution, and replace the same poison."""
        is_comparable = result.shape == agreed.shape and same_distribution(result, agreed)
        return is_comparable and torch.equal(result != result, agreed != agreed)

    def only_writes_more(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result differs only where `agreed` has no answer: in padding, or where `agreed` overflowed."""
        return not self.errors(result, agreed).where(self.written(agreed) & (agreed == agreed), 0.0).any()

    def early_ends(self, result: torch.Tensor, other: torch.Tensor) -> list[int]:
        """Where a result's values end, along each axis on which it is close to another until then."""
        lines = zip(lines_of(self.has_values(result)), lines_of(self.errors(result, other) != 0), strict=True)
        ends = ((int(values.nonzero()[-1]) + 1, errors) for values, errors in lines if values.any())
        return [end for end, errors in ends if not errors[:end].any()]

    def destroys(self, result: torch.Tensor, agreed: torch.Tensor, is_unusual: bool) -> bool:
        """Whether the extra writes change data: by updating it, or, if that `is_unusual`, by replacing it."""
        extra = (self.errors(result, agreed) != 0) & ~self.written(agreed)
        return (self.is_updated or is_unusual) and bool(extra.any() and (extra & (self.before != 0)).any())

    def has_other_values(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result differs in what it writes, and not just in what it leaves out."""
        both = self.written(result) & self.written(agreed) & (result != 0)
        left_out = self.written(agreed) & ~both & (result != agreed)
        is_elsewhere = (self.written(result) & ~self.written(agreed)).any() and left_out.any()
        return bool(is_elsewhere or self.errors(result, agreed).where(both, 0.0).any())

    def writes_elsewhere(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result has other values in another set of places."""
        ours, theirs = self.written(result), self.written(agreed)
        if not (ours & theirs).any():
            return False  # So does an inverted mask, since zeros that replace zeros do not show.
        is_moved = ours != theirs
        if self.is_updated and is_moved.any() and (is_moved & (self.before != 0)).any():
            return False  # One of the two has left data without its update.
        return int(is_moved.sum()) > _OTHER_PLACES * int(theirs.sum()) and self.has_other_values(result, agreed)

    def reduces_alike(self, result: torch.Tensor, agreed: torch.Tensor, *, is_split: bool, is_reduced: bool) -> bool:
        """Whether two different results could be partial results of one sum, maximum, minimum or log-sum-exp."""
        ours, theirs = self.written_values(result), self.written_values(agreed)
        if not self.has_other_values(result, agreed) or is_permutation(ours, theirs, result.dtype):
            return False
        differing = mismatches(*self._compared(result, agreed), self._tolerance(result))
        is_local = 2 * int(differing.sum()) <= max(ours.numel(), theirs.numel())
        if _reduce_alike(ours, theirs, is_local=is_local or not is_reduced):
            return True
        if not is_reduced:
            return False
        parts = [each.double().where(self.written(each) & (each == each), -math.inf) for each in (result, agreed)]
        # One equal maximum says little, unless probes have shown that the input `is_split` otherwise.
        most = min(_MOST_PARTS, result.numel() // (1 if is_split else 4))
        axes = [axis for axis, size in enumerate(result.shape) if 1 < size <= most]
        return result.is_floating_point() and any(torch.equal(*(each.amax(axis) for each in parts)) for axis in axes)

    def written_values(self, result: torch.Tensor) -> torch.Tensor:
        # As bits, since CUDA cannot index uint16, uint32 or uint64.
        return bits(result)[self.written(result)].view(result.dtype).double()

    def written(self, result: torch.Tensor) -> torch.Tensor:
        if self.before is None or self.before.shape != result.shape:
            return torch.ones_like(result, dtype=torch.bool)
        return (bits(result) != bits(self.before)) & (result != self.before)  # Each misjudges one of NaN and -0.0.

    def has_values(self, result: torch.Tensor) -> torch.Tensor:
        """The elements that were written. In a new tensor, zeros and NaN may be what it began with."""
        return self.written(result) if self.before is not None else result.double().nan_to_num(0.0) != 0

    def _compared(self, result: torch.Tensor, agreed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (result, agreed) if self.before is None else without_garbage(result, agreed, self.before)

    def _is_few(self, wrong: torch.Tensor, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        share = max(self.max_mismatch, _TIPPED * self.is_from_floats)
        is_few = int(wrong.sum()) <= share * int(self.written(agreed).sum())
        return is_few and not (wrong & (~self.written(result) | (result != result))).any()

    def _disputed(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        if self._is_rounded_integer(result, agreed, share=0.75):
            return torch.zeros_like(result, dtype=torch.bool)
        pair, close = self._compared(result, agreed), self._tolerance(result)
        is_rough = result.is_floating_point() and self.rtol is None and self.atol is None
        rough = dataclasses.replace(close, relative=max(_ROUGH, close.relative)) if is_rough else close
        one_sided = mismatches(*pair, close) & (self.written(result) != self.written(agreed))
        return mismatches(*pair, rough) | one_sided | self._wrong_changes(result, agreed)

    def _tolerance(self, result: torch.Tensor) -> Tolerance:
        return chosen_tolerance(self.rtol, self.atol) or default_tolerance(result.dtype, on_gpu=result.is_cuda)

    def _wrong_changes(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        before, is_default = self.before, self.rtol is None and self.atol is None
        is_comparable = is_default and result.is_floating_point() and getattr(before, "shape", None) == result.shape
        # If the argument already held the answer, the change is only rounding error.
        if before is not None and is_comparable and (self.is_updated or difference(agreed, before, None, None, 0.0)):
            return wrong_changes(result, agreed, before)
        return result.new_zeros((), dtype=torch.bool)

    def _is_rounded_integer(self, result: torch.Tensor, agreed: torch.Tensor, share: float) -> bool:
        """Whether integers of a wide range are off by one, in at most this share of their elements."""
        if result.is_floating_point() or not self.is_from_floats or chosen_tolerance(self.rtol, self.atol):
            return False
        values = self.written_values(agreed)
        if not values.numel() or values.max() - values.min() < _WIDE_RANGE:
            return False
        differing = int(mismatches(result, agreed, Tolerance()).sum())
        return differing <= share * values.numel() and not mismatches(result, agreed, Tolerance(absolute=1.0)).any()


def lines_of(mask: torch.Tensor) -> list[torch.Tensor]:
    """For each axis, the places along it that have an element of the mask."""
    return [mask.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(mask.shape)]


def is_permutation(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether two lists hold the same values in another order, as when an atomic counter hands out slots."""
    tolerance = default_tolerance(dtype, on_gpu=first.is_cuda)
    if first.shape != second.shape or mismatches(first.sort().values, second.sort().values, tolerance).any():
        return False
    # Once sorted, any two long samples of one distribution are that close. Their sums are not.
    powers = ([each.nan_to_num(0.0, 0.0, 0.0) ** power for each in (first, second)] for power in (1, 2))
    return all(abs((ours - theirs).sum()) <= _SAME_SUM * torch.linalg.vector_norm(theirs) for ours, theirs in powers)


def _reduce_alike(first: torch.Tensor, second: torch.Tensor, *, is_local: bool) -> bool:
    first, second = first[first.isfinite()], second[second.isfinite()]
    if not first.numel() or not second.numel():
        return False
    is_same_size = first.shape == second.shape
    spread = float(torch.linalg.vector_norm(first - second if is_same_size else second)) / math.sqrt(second.numel())
    # Probabilities and their gradients have the same total whatever is wrong.
    is_fixed = bool(((second >= 0) & (second <= 1)).all()) or abs(second.sum()) < 1e-2 * torch.linalg.vector_norm(
        second
    )
    if abs(first.sum() - second.sum()) < 1e-3 * spread + 1e-6 * second.abs().sum() and not is_fixed:
        return True
    if is_local:  # Such an error leaves the extremes alone.
        return False
    extremes = ((reduce(first), reduce(second)) for reduce in (torch.max, torch.min))
    is_same_extreme = any(ours == theirs != 0 and (second == theirs).sum() == 1 for ours, theirs in extremes)
    return is_same_extreme or bool(abs(first.logsumexp(0) - second.logsumexp(0)) < 1e-4 * min(spread, 1.0))


def same_distribution(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same mean and deviation, as random streams that depend on the block size do."""
    first, second = first.double().nan_to_num(0.0), second.double().nan_to_num(0.0)
    margin = max(6 / math.sqrt(first.numel()), 0.02) * second.std(correction=0)
    moments = (first.mean() - second.mean(), first.std(correction=0) - second.std(correction=0))
    return all(bool(moment.abs() <= margin) for moment in moments)


def repeats_every(size: int, result: torch.Tensor) -> bool:
    """Whether the values vary, and repeat after a block of this size: in all, or along some axis."""
    for lines in result.flatten(), *(result.movedim(axis, 0) for axis in range(result.ndim)):
        later = lines[size : size + max(size, _REPEATED)]
        is_repeated = later.numel() >= _LEAST_REPEAT and same_bits(lines[: len(later)], later)
        if is_repeated and not same_bits(later[1:], later[:-1]):
            return True
    return False


def extremes_at(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor | None:
    """The values that a result indexes, if those are the least or the greatest of each line along some axis."""
    if result.dtype not in (torch.int32, torch.int64) or not source.numel():
        return None
    indices = result.long().to(source.device)
    for axis, size in enumerate(source.shape):
        rows = source.movedim(axis, -1).reshape(-1, size)
        if size <= 2 or indices.numel() % len(rows) or indices.min() < 0 or indices.max() >= size:
            continue
        places = indices.reshape(len(rows), -1)
        picked, ordered = rows.double().gather(1, places), rows.double().sort().values
        ends = ordered[:, : places.shape[1]], ordered[:, -places.shape[1] :]
        are_distinct = bool(places.sort().values.diff().all())
        if are_distinct and any(torch.allclose(picked.sort().values, end, rtol=_TIE, atol=0.0) for end in ends):
            return picked
    return None


def picks_equal_values(result: torch.Tensor, agreed: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether two results are indices of the least or greatest values, and differ only in ties."""
    ours, theirs = extremes_at(result, source), extremes_at(agreed, source)
    return ours is not None and theirs is not None and torch.equal(ours.sort().values, theirs.sort().values)
