"""Signs that one side of a disagreement has a bug. They prove nothing, so that side is only disputed."""

import math

import torch

from profiler.ballots import Basis, Verdict
from profiler.disagreement import Disagreement, Side

_LEAST_STRIDES = 3


def find_sign(case: Disagreement, *, in_answer: bool) -> Verdict | None:
    """The verdict against the answer's configs, or else against the one that disagrees, if they show a sign."""
    for name in case.results:
        suspect, other = case.sides(name)[:: -1 if in_answer else 1]
        if suspect.value.shape == other.value.shape and not (case.is_scratch(name) or case.may_be_split(name)):
            # Unlike blocks seldom go wrong alike, other than by overflowing. The side with fewer flaws is seldom wrong.
            answer = case.answers[name]
            is_trusted = in_answer and (answer.is_independent_of(case.voter) or case.voter in answer.flawed)
            signs = [_has_no_numbers] if is_trusted else _SIGNS
            if why := next(filter(None, (sign(case, name, suspect, other) for sign in signs)), None):
                return Verdict(rejected=dict.fromkeys(suspect.voters, f"{name} {why}"), basis=Basis.SIGN)
    return None


def _has_no_numbers(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    """Whether a side has NaN or infinity where the other has numbers. Minus infinity is a usual value for a mask."""
    output, ours = case.context.output(name), suspect.value.double()
    gaps = output.written(suspect.value) & (ours.isnan() | ours.isposinf())
    gaps &= output.written(other.value) & other.value.double().isfinite()
    if not _differ_only_in(gaps, case, name, suspect, other):
        return None
    may_be_poison = output.before is None and bool(ours[gaps].isnan().all())
    if may_be_poison and _may_be_padding(gaps, case, suspect, other):
        return None
    return f"has NaN or infinity in {int(gaps.sum())} elements where other configs have numbers"


def _leaves_gaps(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    """Whether a side's values are a stride apart or end with a block, where the other side's go on."""
    output, blocks = case.context.output(name), suspect.voters[0].blocks.values()
    ours, theirs = output.has_values(suspect.value), output.has_values(other.value)
    if not _differ_only_in(gaps := theirs & ~ours, case, name, suspect, other):
        return None
    for stride, usual in zip(_strides(ours), _strides(theirs), strict=True):
        if stride > usual == 1:
            return f"has values only at a stride of {stride}, unlike in other configs"
    if _may_be_padding(gaps, case, suspect, other):
        return None
    ends = (start for start in _starts(gaps) if any(start % size == 0 for size in blocks))
    return next((f"has no values from {end}, where a block ends, unlike in other configs" for end in ends), None)


def _differs_after_first_block(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    """Whether the sides agree on just the suspect's first block, and the other side's blocks are larger."""
    output = case.context.output(name)
    if name not in case.open or case.is_random or any(map(case.has_partial_results, case.results)):
        return None
    wrong = (output.errors(suspect.value, other.value) != 0) & output.has_values(other.value)
    for key, size in suspect.voters[0].sizes.items():
        ours, theirs = ({voter.sizes.get(key, 0) for voter in side.voters} for side in (suspect, other))
        is_smaller = ours == {size} and 1 < size < min(theirs)
        for line in _lines(wrong) if is_smaller and size not in _lengths(case) else ():
            first, *later = line.split(size)
            if later and not first.any() and all(block.any() for block in later):
                return f"differs from that of larger blocks wherever it is past its first block of {size}"
    return None


_SIGNS = _has_no_numbers, _leaves_gaps, _differs_after_first_block


def _differ_only_in(gaps: torch.Tensor, case: Disagreement, name: str, suspect: Side, other: Side) -> bool:
    if not gaps.any():
        return False
    filled = torch.where(gaps, other.value.double(), suspect.value.double()).to(other.value.dtype)
    return case.context.output(name).is_near(filled, other.value)


def _may_be_padding(gaps: torch.Tensor, case: Disagreement, suspect: Side, other: Side) -> bool:
    """Whether the other side has one value in all the gaps, or they begin within a block of a length in the call."""
    values, block = other.value.double()[gaps], max(suspect.voters[0].blocks.values(), default=1)
    lengths = _lengths(case).difference(gaps.shape)
    is_past_end = any(0 <= start - length < block for start in _starts(gaps) for length in lengths)
    return is_past_end or (len(values) > 1 and bool((values == values[0]).all()))


def _starts(gaps: torch.Tensor) -> list[int]:
    """Where the gaps begin, along each axis whose start is free of them."""
    return [int(line.nonzero()[0]) for line in _lines(gaps) if line.any() and not line[0]]


def _strides(mask: torch.Tensor) -> list[int]:
    """Along each axis, the step of which every distance in the mask is a multiple, or 0 if there are too few."""
    distances = (line.nonzero().flatten().diff() for line in _lines(mask))
    return [math.gcd(*each.unique().tolist()) if len(each) >= _LEAST_STRIDES else 0 for each in distances]


def _lines(mask: torch.Tensor) -> list[torch.Tensor]:
    """For each axis, the places along it that have an element of the mask."""
    return [mask.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(mask.shape)]


def _lengths(case: Disagreement) -> set[int]:
    return {length for length in (*case.context.lengths(), *case.context.sizes) if length > 1}
