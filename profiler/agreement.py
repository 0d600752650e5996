"""How two configs' values for one output compare: close, apart by rounding, or apart in a way that chance explains."""

import math
from dataclasses import dataclass

import torch

from profiler.closeness import difference
from profiler.mismatch import describe
from profiler.tensors import bits, same_bits
from profiler.tolerance import Tolerance, chosen_tolerance, default_tolerance, mismatches, wrong_changes

_ROUGH = 0.1
_TIPPED = 0.001  # The share of elements that rounding may tip over a threshold, and so change entirely.
_WIDE_RANGE = 16  # Integers that span this many values may be rounded reals.
_OTHER_PLACES = 0.05


@dataclass(frozen=True, kw_only=True)
class Output:
    """The rules for comparing values of one output. In each method, `agreed` is the value that most configs give."""

    before: torch.Tensor | None  # An argument's values before a launch.
    is_updated: bool  # The kernel is known to read those values.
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
        if difference(result, agreed, self.rtol, self.atol, self.max_mismatch):
            return self._is_rounded_integer(result, agreed, share=10 * _TIPPED)
        return int(self._wrong_changes(result, agreed).sum()) <= self.max_mismatch * result.numel()

    def is_near(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether rounding could explain the difference, in a kernel that computes in low precision."""
        if result.shape != agreed.shape:
            return False
        disputed = self.disputed(result, agreed)
        is_few = int(disputed.sum()) <= max(self.max_mismatch, _TIPPED) * int(self._written(agreed).sum())
        return is_few and not (disputed & (~self._written(result) | (result != result))).any()

    def disputed(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        """A mask of the elements that differ by more than rounding."""
        if self._is_rounded_integer(result, agreed, share=0.75):
            return torch.zeros_like(result, dtype=torch.bool)
        usual = default_tolerance(result.dtype, on_gpu=result.is_cuda)
        left_out = mismatches(result, agreed, usual) & ~self._written(result)
        return mismatches(result, agreed, self._rough(result)) | left_out | self._wrong_changes(result, agreed)

    def describe(self, result: torch.Tensor, agreed: torch.Tensor) -> str:
        if mismatches(result, agreed, self._rough(result)).any():
            return describe(result, agreed, self._rough(result))
        return f"{int(self.disputed(result, agreed).sum())} of {result.numel()} elements get another update, or none"

    def only_writes_more(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result differs only where `agreed` has no answer: in padding, or where `agreed` overflowed."""
        has_answer = self._written(agreed) & (agreed == agreed)
        return not (self.disputed(result, agreed) & has_answer).any()

    def has_other_values(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result differs in what it writes, and not just in what it leaves out."""
        return bool((self.disputed(result, agreed) & self._written(result) & (result != 0)).any())

    def writes_elsewhere(self, result: torch.Tensor, agreed: torch.Tensor) -> bool:
        """Whether a result has other values in another set of places."""
        ours, theirs = self._written(result), self._written(agreed)
        return self.has_other_values(result, agreed) and int((ours != theirs).sum()) > _OTHER_PLACES * int(theirs.sum())

    def written_values(self, result: torch.Tensor) -> torch.Tensor:
        # As bits, since CUDA cannot index uint16, uint32 or uint64.
        return bits(result)[self._written(result)].view(result.dtype).double()

    def _written(self, result: torch.Tensor) -> torch.Tensor:
        if self.before is None or self.before.shape != result.shape:
            return torch.ones_like(result, dtype=torch.bool)
        return (bits(result) != bits(self.before)) & (result != self.before)  # Each misjudges one of NaN and -0.0.

    def _rough(self, result: torch.Tensor) -> Tolerance:
        usual = default_tolerance(result.dtype, on_gpu=result.is_cuda)
        rough = Tolerance(relative=max(_ROUGH, usual.relative), absolute=usual.absolute)
        return chosen_tolerance(self.rtol, self.atol) or (rough if result.is_floating_point() else usual)

    def _wrong_changes(self, result: torch.Tensor, agreed: torch.Tensor) -> torch.Tensor:
        before, has_tolerance = self.before, chosen_tolerance(self.rtol, self.atol) is not None
        # If the argument already held the answer, the change is only rounding error.
        if before is None or has_tolerance or not result.is_floating_point() or before.shape != result.shape:
            return result.new_zeros((), dtype=torch.bool)
        if not self.is_updated and not difference(agreed, before, None, None, 0.0):
            return result.new_zeros((), dtype=torch.bool)
        return wrong_changes(result, agreed, before)

    def _is_rounded_integer(self, result: torch.Tensor, agreed: torch.Tensor, share: float) -> bool:
        """Whether integers of a wide range are off by one, in at most this share of their elements."""
        if result.is_floating_point() or chosen_tolerance(self.rtol, self.atol):
            return False
        values = self.written_values(agreed)
        if not values.numel() or values.max() - values.min() < _WIDE_RANGE:
            return False
        differing = int(mismatches(result, agreed, Tolerance()).sum())
        return differing <= share * values.numel() and not mismatches(result, agreed, Tolerance(absolute=1.0)).any()


def is_permutation(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether two lists hold the same values in another order, as when an atomic counter hands out slots."""
    tolerance = default_tolerance(dtype, on_gpu=first.is_cuda)
    return first.shape == second.shape and not mismatches(first.sort().values, second.sort().values, tolerance).any()


def reduce_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two lists could be partial results of one sum, maximum, minimum or log-sum-exp."""
    first, second = first[first.isfinite()], second[second.isfinite()]
    if not first.numel() or not second.numel():
        return False
    is_same_size = first.shape == second.shape
    spread = float(torch.linalg.vector_norm(first - second if is_same_size else second)) / math.sqrt(second.numel())
    are_probabilities = bool(((second >= 0) & (second <= 1)).all())  # Their total is the same whatever is wrong.
    if abs(first.sum() - second.sum()) < 1e-3 * spread + 1e-6 * second.abs().sum() and not are_probabilities:
        return True
    if is_same_size and 2 * int((first != second).sum()) <= first.numel():  # A local error leaves the extremes alone.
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


def picks_equal_values(result: torch.Tensor, agreed: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether two results are indices along an axis of `source` that pick equal values, and so break ties otherwise."""
    if result.dtype not in (torch.int32, torch.int64) or not source.numel():
        return False
    first, second = (indices.long().to(source.device) for indices in (result, agreed))
    for axis, size in enumerate(source.shape):
        rows = source.movedim(axis, -1).reshape(-1, size)
        is_in_range = all(indices.min() >= 0 and indices.max() < size for indices in (first, second))
        if is_in_range and first.numel() % len(rows) == 0 and size > 2:
            ours, theirs = (bits(rows).gather(1, indices.reshape(len(rows), -1)) for indices in (first, second))
            is_distinct = bool(first.reshape(len(rows), -1).sort().values.diff().all())
            if torch.equal(ours, theirs) and is_distinct:
                return True
    return False
