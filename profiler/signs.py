"""Signs that one side of a disagreement has a bug. They prove nothing, so that side is only disputed."""

from collections.abc import Iterator

import torch

from profiler.ballots import Verdict
from profiler.disagreement import Disagreement, Side


def find_sign(case: Disagreement, *, in_answer: bool) -> Verdict | None:
    """The verdict against the answer's configs, or else against the one that disagrees, if they show a sign."""
    for name in case.results:
        suspect, other = case.sides(name)[:: -1 if in_answer else 1]
        if suspect.value.shape == other.value.shape and not (case.is_scratch(name) or case.may_be_split(name)):
            # Configs with unlike blocks seldom go wrong alike, other than by overflowing.
            is_trusted = in_answer and case.answers[name].is_independent_of(case.voter)
            signs = [_has_no_numbers] if is_trusted else [_has_no_numbers, _writes_whole_blocks, _reads_within_blocks]
            if why := next(filter(None, (sign(case, name, suspect, other) for sign in signs)), None):
                return Verdict(rejected=dict.fromkeys(suspect.voters, f"{name} {why}"), is_proven=False)
    return None


def _has_no_numbers(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    output = case.context.output(name)
    ours, theirs = suspect.value.double(), other.value.double()
    is_failed = ours.isnan() | ours.isposinf()  # Minus infinity is the usual value of a masked score.
    gaps = output.written(suspect.value) & is_failed & output.written(other.value) & theirs.isfinite()
    # In a new tensor, NaN may be the poison in padding that only the other side writes.
    may_be_padding = (
        output.before is None and bool(ours[gaps].isnan().all()) and _may_be_padding(case, gaps, suspect, other)
    )
    if not gaps.any() or may_be_padding or not _agree_elsewhere(case, name, gaps, suspect, other):
        return None
    return f"has NaN or infinity in {int(gaps.sum())} elements where other configs have numbers"


def _writes_whole_blocks(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    """Whether a side's values end with a block, where the other side's go on."""
    output, blocks = case.context.output(name), suspect.voters[0].blocks.values()
    gaps = output.has_values(other.value) & ~output.has_values(suspect.value)
    if (
        gaps.any()
        and _agree_elsewhere(case, name, gaps, suspect, other)
        and not _may_be_padding(case, gaps, suspect, other)
    ):
        for start in _starts(gaps):
            if any(start % size == 0 for size in blocks):
                return f"has no values from {start}, where a block ends, unlike in other configs"
    return None


def _reads_within_blocks(case: Disagreement, name: str, suspect: Side, other: Side) -> str | None:
    """Whether the input that an element depends on ends with a block, where the other side's goes on."""
    ours, theirs = (case.findings.cuts.get((side.voters[0].run, name), ()) for side in (suspect, other))
    if not ours or theirs or case.is_random or any(map(case.has_partial_results, case.results)):
        return None
    # Partial results and quantising groups rightly depend on their own blocks.
    is_quantised = not other.value.is_floating_point() or case.context.output(name).is_near(suspect.value, other.value)
    if is_quantised or case.is_reduced(name):
        return None
    for size in suspect.voters[0].blocks.values():
        # A row, a group or a sequence may rightly end at a multiple of a length in the call.
        if all(cut % size == 0 and all(cut % length for length in _lengths(case) if length >= size) for cut in ours):
            return f"depends only on input within blocks of {size}, unlike in other configs"
    return None


def _agree_elsewhere(case: Disagreement, name: str, gaps: torch.Tensor, suspect: Side, other: Side) -> bool:
    filled = torch.where(gaps, other.value.double(), suspect.value.double()).to(other.value.dtype)
    return case.context.output(name).is_near(filled, other.value)


def _may_be_padding(case: Disagreement, gaps: torch.Tensor, suspect: Side, other: Side) -> bool:
    """Whether the other side has one value in all the gaps, or they begin within a block of a length in the call."""
    values, block = other.value.double()[gaps], max(suspect.voters[0].blocks.values(), default=1)
    lengths = _lengths(case).difference(gaps.shape)
    is_past_end = any(0 <= start - length < block for start in _starts(gaps) for length in lengths)
    return is_past_end or (len(values) > 1 and bool((values == values[0]).all()))


def _starts(gaps: torch.Tensor) -> Iterator[int]:
    """Where the gaps begin, along each axis whose start is free of them."""
    for axis, size in enumerate(gaps.shape if gaps.any() else ()):
        if start := int(gaps.movedim(axis, 0).reshape(size, -1).any(1).nonzero()[0]):
            yield start


def _lengths(case: Disagreement) -> set[int]:
    return {length for length in (*case.context.lengths(), *case.context.sizes) if length > 1}
