"""How one config's outputs differ from the likeliest result, and what explains that."""

import contextlib
import functools
import math
from collections.abc import Mapping
from enum import Enum, auto

from profiler.agreement import is_permutation, picks_equal_values
from profiler.ballots import Answer, Context, Voter
from profiler.coverage import sends_elsewhere
from profiler.probes import ProbeFailed, Results, is_data
from profiler.ties import are_ties

_APPROXIMATION = 0.015  # A steady error below this may be a faster formula, such as GELU by tanh.
_TIES = 0.1  # The share of elements that may differ entirely, if noise in the inputs moves the differences.
_MANY = 8
_MOST_TRACED = 2  # The inputs in which to look for an element that goes elsewhere.
_SAMPLES, _MOST_JITTERS, _STEADY_SHARE = 24, 8, 0.7


class Reason(Enum):
    PADDING = auto()
    SCRATCH = auto()
    CHANCE = auto()
    ROUNDING = auto()
    LAYOUT = auto()


class Disagreement:
    """One voter's `results` for the outputs on which it is not close to the `answers`, which are `likeliest`'s.

    `responsive` are the outputs that are seen to depend on an input.
    """

    def __init__(
        self,
        context: Context,
        answers: Mapping[str, Answer],
        voters: tuple[Voter, Voter],
        results: Results,
        responsive: set[str],
        *,
        is_repeatable: bool,
    ) -> None:
        self._context, self.answers, self.results, self._responsive = context, answers, results, responsive
        self.voter, self.likeliest = voters
        self._is_repeatable = is_repeatable
        self._is_random = context.is_random and is_repeatable  # Random streams would not agree on only some runs.
        self._probes = list(filter(is_data, context.probes())) if is_repeatable else []  # Noise means nothing in ids.
        self._jitters = [probe for probe in self._probes if probe.name not in answers]
        self.doubtful: set[str] = set()  # The outputs in which rounding or a layout is possible, though not likely.

    def reason(self, name: str) -> Reason | None:
        """What explains the difference in an output, if anything does."""
        is_same_shape = self.results[name].shape == self.answers[name].value.shape
        if is_same_shape and self._is_padding(name):
            return Reason.PADDING
        if self._is_scratch(name):
            return Reason.SCRATCH
        if self._is_chance(name):
            return Reason.CHANCE
        if is_same_shape and (self._is_tied(name) or self._is_rounding(name)):
            return Reason.ROUNDING
        return Reason.LAYOUT if self._is_reordered(name) or self._goes_with_parts(name) else None

    def describe(self, name: str) -> str:
        return self._context.output(name).describe(self.results[name], self.answers[name].value)

    def has_numbers(self, name: str) -> bool:
        """Whether the answer has a finite value. NaN and infinity show nothing of a layout."""
        return bool(self._context.output(name).written_values(self.answers[name].value).isfinite().any())

    def _is_padding(self, name: str) -> bool:
        """Whether the config only writes more, or ends with its last block, and harms no data nor adds a part."""
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        if not (output.only_writes_more(result, answer.value) or self._ends_with_a_block(name)):
            return False
        is_extra = output.written(result) & ~output.written(answer.value)
        if self._context.is_reduced(name, result) and len(result.double()[is_extra].unique()) > 1:
            return False
        return not output.destroys(result, answer.value, answer.is_independent_of(self.voter) or answer.is_spared)

    def _ends_with_a_block(self, name: str) -> bool:
        """Whether the two configs agree until the values of one end, with the last block of a length."""
        output, ours, theirs = self._context.output(name), self.results[name], self.answers[name].value
        ends = (self.voter, output.early_ends(ours, theirs)), (self.likeliest, output.early_ends(theirs, ours))
        return any(self._context.signs_of_padding(end, voter) > 1 for voter, own in ends for end in own)

    def _is_scratch(self, name: str) -> bool:
        """Whether an output beside others is a counter, a flag, or a workspace whose use varies with a parameter."""
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        if self._context.no_scratch or len(self.answers) == 1:
            return False
        if not result.is_floating_point():
            if name in self._responsive:
                return False
            if output.written_values(answer.value).unique().numel() == 1:
                return True
        if len(self.results) >= len(self.answers) or answer.is_independent_of(self.voter):
            return False
        pair = result, answer.value
        is_comparable = bool(self._probes) and result.shape == answer.value.shape
        return not is_comparable or output.writes_elsewhere(*pair) or not output.has_other_values(*pair)

    def _is_chance(self, name: str) -> bool:
        output, result, agreed = self._context.output(name), self.results[name], self.answers[name].value
        if not self._is_random or not output.may_be_chance(result, agreed):
            return False
        ours, theirs = (int(output.written(each).sum()) for each in (result, agreed))
        return 2 * ours > theirs and int(output.errors(result, agreed).count_nonzero()) >= min(_SAMPLES, theirs / 4)

    def _is_tied(self, name: str) -> bool:
        """Whether an output holds indices that are as good as the answer's."""
        pair = self.results[name], self.answers[name].value
        if any(picks_equal_values(*pair, source) for source in self._context.inputs.values()):
            return True
        return bool(self._probes) and are_ties(self.likeliest.run, self._context.movable(), name, *pair)

    def _is_rounding(self, name: str) -> bool:
        """Whether the errors are those of rounding or ties, or the small and steady ones of a faster formula."""
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        is_tipped, is_near = output.is_tipped(result, answer.value), output.is_near(result, answer.value)
        if is_tipped and not (result.is_floating_point() and output.errors(result, answer.value).count_nonzero() > 1):
            return True
        if output.may_be_coarse_rounding(result, answer.value):
            self.doubtful.add(name)
        if (left := self._errors_left_by_noise(name)) is not None:
            self.doubtful.add(name)
            may_be_ties = not (result.is_floating_point() or answer.is_majority)  # Equal rows stay equal under noise.
            return is_near or may_be_ties or left <= _TIES * int(output.written(answer.value).sum())
        if not is_near or (not self._jitters and (output.is_from_floats or not answer.is_close)):
            return is_near
        is_independent = answer.is_independent_of(self.voter)
        if is_tipped or not (self._jitters and is_independent and answer.is_close):
            self.doubtful.add(name)
        # A block size chooses no formula.
        formula = {key: repr(value) for key, value in self.voter.parameters.items() if key not in self.voter.blocks}
        is_chosen = any(all(repr(v.config.get(key)) != value for v in answer.voters) for key, value in formula.items())
        return is_chosen and not is_independent and output.relative_error(result, answer.value) < _APPROXIMATION

    def _errors_left_by_noise(self, name: str) -> int | None:
        """How many errors there are with noise on the inputs, or None if they are the same ones."""
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        if not self._jitters or not (output.is_from_floats or result.is_floating_point()):  # Integers do not round.
            return None
        errors = output.errors(result, answer.value)
        left = wrong = int(errors.count_nonzero())
        rounds, kept = min(math.ceil(_SAMPLES / max(wrong, 1)), _MOST_JITTERS), 0
        try:
            for seed in range(rounds):
                inputs = {probe.name: probe.jittered(seed) for probe in self._jitters}
                ours = {other: out.clone() for other, out in self.voter.run(inputs).items() if other == name}.get(name)
                theirs = self.likeliest.run(inputs).get(name)
                if ours is not None and theirs is not None and ours.shape == theirs.shape == result.shape:
                    kept += int(((errors != 0) & (output.difference(ours, theirs) / errors > 0.25)).sum())
                    if 2 * output.errors(theirs, answer.value).count_nonzero() < theirs.numel():
                        left = min(wrong, int(output.errors(ours, theirs).count_nonzero()))
        except ProbeFailed:
            self._jitters = []
            return None
        return None if kept >= _STEADY_SHARE * wrong * rounds else left

    def _is_reordered(self, name: str) -> bool:
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        ours, theirs = output.written_values(result), output.written_values(answer.value)
        return not answer.is_independent_of(self.voter) and is_permutation(ours, theirs, result.dtype)

    def _goes_with_parts(self, name: str) -> bool:
        """Whether an output holds partial results, or varies along with one that does, as codes do with scales."""
        voters = {*self.answers[name].voters}
        is_invariant = len(voters) > 1 and any(not voters <= {*answer.voters} for answer in self.answers.values())
        return name in self._in_parts or (bool(self._in_parts) and not is_invariant)

    @functools.cached_property
    def _in_parts(self) -> set[str]:
        return set(filter(self._is_in_parts, self.results))

    def _is_in_parts(self, name: str) -> bool:
        """Whether an output holds partial results, by its values or by where the configs send an input."""
        output, result, answer = self._context.output(name), self.results[name], self.answers[name]
        if result.shape != answer.value.shape:
            return True
        is_reduced, pair = self._context.is_reduced(name, answer.value), (result, answer.value)
        if self._is_random and not is_reduced:  # Chance gives other values, so they show no layout.
            return False
        can_probe = bool(self._probes) and name in self._responsive
        is_alike = output.reduces_alike(*pair, is_split=can_probe, is_reduced=is_reduced)
        shows_parts = is_alike or output.writes_elsewhere(*pair)
        has_room = is_reduced and self._is_repeatable and not self._has_one_value_a_row(name)
        has_room &= result.is_floating_point()  # Partial counts add up alike, and partial indices need their scores.
        if answer.is_close and int(output.written(answer.value).sum()) >= _MANY:  # Fewer maxima may agree by chance.
            has_room &= not answer.varies_like(self.voter)
        if can_probe:
            is_plain = shows_parts and is_reduced and result.is_floating_point()  # Every part may use every input.
            return is_plain or ((shows_parts or has_room) and self._is_moved(name))
        if has_room and not self._probes:
            self.doubtful.add(name)
        return shows_parts

    def _has_one_value_a_row(self, name: str) -> bool:
        """Whether an output has the shape of the largest input less one axis."""
        shape = max((source.shape for source in self._context.inputs.values()), key=math.prod, default=())
        return any(self.results[name].shape == shape[:axis] + shape[axis + 1 :] for axis in range(len(shape)))

    def _is_moved(self, name: str) -> bool:
        elements = self._context.output(name).odd_elements(self.results[name], self.answers[name].value)
        voters, probes = (self.voter, self.likeliest), self._probes[:_MOST_TRACED]
        with contextlib.suppress(ProbeFailed):
            return any(sends_elsewhere(voters, probe, (name, at)) for at in elements for probe in probes)
        return True
