"""How one config's outputs differ from the answers, and whether rounding, chance or a layout explains that."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from profiler.agreement import is_permutation, picks_equal_values, same_distribution
from profiler.ballots import Answer, Context, Voter
from profiler.dependence import Findings, Results

_APPROXIMATION = 0.015  # A steady error below this may be a faster formula, such as GELU by tanh.
_SAMPLES, _MOST_JITTERS, _STEADY_SHARE = 24, 8, 0.7


class Side(NamedTuple):
    voters: list[Voter]
    value: torch.Tensor


class Disagreement:
    """One voter's `results` for the outputs on which it is not close to the `answers`.

    `unexplained` are the outputs whose values show no reason to differ. `open` are those that rounding does not
    explain either.
    """

    def __init__(
        self,
        context: Context,
        voters: Sequence[Voter],
        answers: Mapping[str, Answer],
        voter: Voter,
        results: Results,
        *,
        is_repeatable: bool,
    ) -> None:
        self.context, self.answers, self.voter, self.results = context, answers, voter, results
        self.is_repeatable = is_repeatable
        self.is_random = context.is_random and is_repeatable  # Random streams would not agree on only some runs.
        self.voters = list(dict.fromkeys([*voters, voter]))
        self.probes, self.findings = context.probes() if is_repeatable else (), Findings()
        self.untied: dict[str, int] = {}  # How many elements of an output still differ with noise on the inputs.
        self.open = self.unexplained = [name for name in results if not self._is_explained_by_values(name)]
        self.runs = voter.run, answers[next(iter(self.open or results))].voters[0].run

    def investigate(self) -> None:
        """Rerun both sides on altered inputs, to learn which errors are steady and what the outputs depend on."""
        self.open = list(filter(self._is_steady, self.open))
        for probe in self.probes:
            probe.test_last_used(self.runs, self.findings)
        for name in self.open:
            for element in self.context.output(name).odd_elements(self.results[name], self.answers[name].value):
                tests = (probe.test_edges(self.runs, name, element, self.findings) for probe in self.probes)
                steps = itertools.chain.from_iterable(tests)
                while not self._is_decided(name) and next(steps, False):
                    pass
                if name in self.findings.responsive or self._is_decided(name):
                    break

    def stop_probing(self) -> None:
        """Go by the values alone, since a probe has failed."""
        self.probes, self.findings = (), Findings()
        self.investigate()

    def sides(self, name: str) -> tuple[Side, Side]:
        """The voter's result for an output, and the answer."""
        return Side([self.voter], self.results[name]), Side(self.answers[name].voters, self.answers[name].value)

    def is_approximation(self, name: str) -> bool:
        if self.voter in self.answers[name].voters:  # It is one of a majority that agrees only roughly.
            return True
        output, result, agreed = self.context.output(name), self.results[name], self.answers[name].value
        depends_otherwise = any(name in names for names in self.findings.only_in.values())
        is_small = output.is_near(result, agreed) and output.relative_error(result, agreed) < _APPROXIMATION
        return is_small and not depends_otherwise and not self.answers[name].is_independent_of(self.voter)

    def is_scratch(self, name: str) -> bool:
        """Whether an output beside others is a counter, a flag, or a workspace whose use varies with a parameter."""
        output, result, answer = self.context.output(name), self.results[name], self.answers[name]
        if self.context.no_scratch or len(self.answers) == 1:
            return False
        is_counter = not result.is_floating_point() and output.written_values(answer.value).unique().numel() == 1
        if is_counter and name not in self.findings.responsive:
            return True
        if len(self.results) >= len(self.answers) or answer.is_independent_of(self.voter):
            return False
        pair = result, answer.value
        is_comparable = bool(self.probes) and result.shape == answer.value.shape
        return not is_comparable or output.writes_elsewhere(*pair) or not output.has_other_values(*pair)

    def is_suspect(self, name: str) -> bool:
        """Whether an output that the caller may use differs from the likeliest result."""
        answer = self.answers[name]
        return answer.leads and self.voter not in answer.voters and not self.is_scratch(name)

    def is_other_layout(self, name: str) -> bool:
        """Whether the config may have divided the work differently."""
        result, answer = self.results[name], self.answers[name]
        if not (layouts := self.findings.other_layout):
            is_unresponsive = name not in self.findings.responsive
            return self.is_scratch(name) or (is_unresponsive and self.has_partial_results(name))
        has_one_layout = answer.has_one_layout(self.voter)
        if has_one_layout and name not in layouts and name in self.findings.only_in[self.runs[1]]:
            return False  # This output lacks a dependence, and has no other in its place.
        if self.has_partial_results(name):
            return True
        if self.is_random and not same_distribution(result, answer.value):  # Masks differ as layouts do.
            return False
        is_moved = bool(self.findings.firm_layout) and not has_one_layout
        may_differ = is_moved or any(map(self.has_partial_results, self.results))
        return may_differ and (name in layouts or not self.is_invariant(name))

    def may_be_split(self, name: str) -> bool:
        """Whether a reduction may be in parts that we cannot merge, such as maxima and sums side by side."""
        return bool(self.findings.firm_layout) and self.is_reduced(name)

    def is_invariant(self, name: str) -> bool:
        """Whether configs that differ on another output agree on this one, which then has only one layout."""
        answer = self.answers[name]
        return len(answer.voters) > 1 and any(not {*answer.voters} <= {*a.voters} for a in self.answers.values())

    def has_partial_results(self, name: str) -> bool:
        output, result, agreed = self.context.output(name), self.results[name], self.answers[name].value
        if result.shape != agreed.shape:
            return True
        if self.is_random and not self.is_reduced(name):  # Chance gives other values, so they show no layout.
            return False
        if output.writes_elsewhere(result, agreed):
            return True
        is_split = name in self.findings.other_layout
        return output.reduces_alike(result, agreed, is_split=is_split, is_reduced=self.is_reduced(name))

    def is_reduced(self, name: str) -> bool:
        return self.context.is_reduced(name, self.answers[name].value)

    def has_one_value_a_row(self, name: str) -> bool:
        """Whether an output has the shape of the largest input less one axis, which leaves no room for parts."""
        shape = max((source.shape for source in self.context.inputs.values()), key=math.prod, default=())
        return any(self.results[name].shape == shape[:axis] + shape[axis + 1 :] for axis in range(len(shape)))

    def _is_explained_by_values(self, name: str) -> bool:
        """Whether the values alone show another shape or order, tipped roundings, padding or chance."""
        output, result, answer = self.context.output(name), self.results[name], self.answers[name]
        if result.shape != answer.value.shape or output.is_tipped(result, answer.value):
            return True
        is_independent = answer.is_independent_of(self.voter)
        is_unusual = is_independent or answer.is_spared
        if output.only_writes_more(result, answer.value) and not output.destroys(result, answer.value, is_unusual):
            return True
        if any(picks_equal_values(result, answer.value, source) for source in self.context.inputs.values()):
            return True
        ours, theirs = output.written_values(result), output.written_values(answer.value)
        if self.is_random and 2 * ours.numel() > theirs.numel() and same_distribution(result, answer.value):
            return int(output.errors(result, answer.value).count_nonzero()) >= max(_SAMPLES, theirs.numel() / 50)
        return is_permutation(ours, theirs, result.dtype) and not is_independent

    def _is_steady(self, name: str) -> bool:
        """Whether the same errors appear after noise is added to the inputs. Rounding errors and ties would move."""
        output, result, answer = self.context.output(name), self.results[name], self.answers[name]
        probes = [probe for probe in self.probes if probe.name not in self.answers]
        if not probes or not (output.is_from_floats or result.is_floating_point()):  # Integers do not round.
            return not output.is_near(result, answer.value)
        errors = output.errors(result, answer.value)
        wrong = int(errors.count_nonzero())
        jitters, kept = min(math.ceil(_SAMPLES / max(wrong, 1)), _MOST_JITTERS), 0
        for seed in range(jitters):
            inputs = {probe.name: probe.jittered(seed) for probe in probes}
            ours = {other: out.clone() for other, out in self.voter.run(inputs).items() if other == name}.get(name)
            theirs = answer.voters[0].run(inputs).get(name)
            if ours is not None and theirs is not None and ours.shape == theirs.shape == result.shape:
                kept += int(((errors != 0) & (output.difference(ours, theirs) / errors > 0.25)).sum())
                if 2 * output.errors(theirs, answer.value).count_nonzero() < theirs.numel():
                    self.untied[name] = int(output.errors(ours, theirs).count_nonzero())
        return kept >= _STEADY_SHARE * wrong * jitters

    def _is_decided(self, name: str) -> bool:
        skip = self.findings.skipped_by.get(self.voter.run)
        is_short = skip is not None and skip.is_certain and skip.is_cut_by(self.voter.blocks.values())
        return is_short or (bool(self.findings.other_layout) and self.is_other_layout(name))
