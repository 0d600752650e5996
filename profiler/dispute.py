"""Decides whether a config's disagreement with the others shows that either side is wrong.

1. Configs that stop short of input which others use are wrong, however many they are.
2. Configs whose blocks show in a result are wrong: a random stream repeats, a reduction depends on the order, or
   indices miss the extremes that other configs' point at.
3. A config that differs from a majority is wrong, unless rounding, chance or another layout explains the difference.

To win, a config needs more than the lack of such evidence: its values must show why they differ from the commonest.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch

from profiler.agreement import extremes_at, is_permutation, picks_equal_values, repeats_every, same_distribution
from profiler.ballots import Answer, Context, Verdict, Voter, weight_of
from profiler.dependence import Findings, ProbeFailed, Results, Skipped

_APPROXIMATION = 0.015  # A steady error below this may be a faster formula, such as GELU by tanh.
_TIES = 0.1  # The share of elements that may differ entirely, if noise in the inputs moves the differences.
_BLOCK_MULTIPLE = 16
_LEAST_INDICES = 4  # Fewer integers could point at extremes by chance.
_SAMPLES, _MOST_JITTERS, _STEADY_SHARE = 24, 8, 0.7


class Dispute:
    """One voter's `results` for the outputs on which it is not close to the `answers`."""

    def __init__(
        self,
        context: Context,
        voters: Sequence[Voter],
        answers: Mapping[str, Answer],
        voter: Voter,
        results: Results,
        *,
        may_probe: bool,
    ) -> None:
        self._context, self._answers, self._voter, self._results = context, answers, voter, results
        self._is_random = context.is_random and may_probe  # Random streams would not agree on only some runs.
        self._voters = list(dict.fromkeys([*voters, voter]))
        self._probes, self._findings = context.probes() if may_probe else (), Findings()
        self._open = self._unexplained = [name for name in results if not self._is_explained_by_values(name)]
        self._runs = voter.run, answers[next(iter(self._open or results))].voters[0].run

    def verdict(self) -> Verdict:
        try:
            if self._is_random and (verdict := self._judge_streams()):
                return verdict
            if verdict := next(filter(None, map(self._judge_indices, self._open)), None):
                return verdict
            self._open = list(filter(self._is_steady, self._open))
            self._probe()
            if len(self._findings.skipped_by) == 1 and (verdict := self._judge_skip()):
                return verdict
            if verdict := next(filter(None, map(self._judge_order, self._open)), None):
                return verdict
        except ProbeFailed:
            self._probes, self._findings = (), Findings()
            self._open = list(filter(self._is_steady, self._open))
        finally:
            for probe in self._probes:
                probe.forget_all_but(self._runs[1])
        for name in self._open:
            if self._answers[name].is_majority and not self._is_other_layout(name) and not self._is_approximation(name):
                details = self._context.output(name).describe(self._results[name], self._answers[name].value)
                why = f"{name} disagrees with most configs: {details}"
                if self._is_narrow(name):
                    return Verdict(doubt=name, disputed=why)
                return Verdict(rejected={self._voter: why})
        return self.doubt()

    def doubt(self) -> Verdict:
        """The verdict on a config that is not shown to be wrong."""
        can_win_instead = set(self._voters).intersection(*(a.voters for a in self._answers.values() if a.leads))
        steady = (name for name in self._results if name in self._open or name not in self._unexplained)
        findings = self._findings
        divided = (name for name in steady if name not in findings.responsive or findings.other_layout)
        names = self._unexplained if can_win_instead and not any(map(self._has_partial_results, divided)) else ()
        for name in filter(self._is_disputed, names):
            details = self._context.output(name).describe(self._results[name], self._answers[name].value)
            return Verdict(doubt=name, disputed=f"{name} differs from the commonest result: {details}")
        return Verdict(doubt=next(iter(self._unexplained or self._results)))

    def _is_disputed(self, name: str) -> bool:
        output, result, answer = self._context.output(name), self._results[name], self._answers[name]
        if not answer.leads or self._is_scratch(name):
            return False
        # A small error from integers, or one that noise does not move, is another formula's. A block chooses none.
        is_steady = name in self._open if self._probes else answer.is_close and not output.is_from_floats
        is_biased = is_steady and self._differs_only_in_blocks(answer)
        if output.is_near(result, answer.value) and not is_biased:
            return False
        if self._context.is_random and same_distribution(result, answer.value):
            return False
        size = output.written_values(answer.value).numel()
        if name not in self._open:
            return int(output.errors(result, answer.value).count_nonzero()) > _TIES * size
        # A reduction may be in parts that we cannot combine, such as maxima and sums side by side.
        is_reduced = any(2 * size <= source.numel() for source in self._context.inputs.values())
        return not (is_reduced and (bool(self._findings.other_layout) or not self._probes))

    def _is_narrow(self, name: str) -> bool:
        """Whether over half as many configs give this voter's result as give the answer, so either may be a bug."""
        answer = self._answers[name]
        camps = (camp for camp in answer.camps if self._voter in camp and camp is not answer.voters)
        return any(2 * weight_of(camp) > weight_of(answer.voters) for camp in camps)

    def _differs_only_in_blocks(self, answer: Answer) -> bool:
        others = {name: repr(value) for name, value in self._voter.config.items() if name not in self._voter.blocks}
        return all(any(repr(v.config.get(name)) == value for v in answer.voters) for name, value in others.items())

    def _probe(self) -> None:
        for probe in self._probes:
            probe.test_last_used(self._runs, self._findings)
        for name in self._open:
            for element in self._context.output(name).odd_elements(self._results[name], self._answers[name].value):
                tests = (probe.test_edges(self._runs, name, element, self._findings) for probe in self._probes)
                steps = itertools.chain.from_iterable(tests)
                while not self._is_decided(name) and next(steps, False):
                    pass
                if name in self._findings.responsive or self._is_decided(name):
                    break

    def _is_decided(self, name: str) -> bool:
        skip = self._findings.skipped_by.get(self._voter.run)
        is_short = skip is not None and skip.is_certain and _is_cut(self._voter, skip)
        return is_short or (bool(self._findings.other_layout) and self._is_other_layout(name))

    def _judge_skip(self) -> Verdict | None:
        """The verdict on an input element that some configs use and others skip, or None if that proves nothing."""
        [skip], has_layouts = self._findings.skipped_by.values(), bool(self._findings.other_layout)
        if has_layouts and not (skip.is_certain or skip.is_long):
            return None
        skippers = [voter for voter in self._voters if not skip.probe.uses(voter.run, skip.index)]
        users = [voter for voter in self._voters if voter not in skippers]
        is_cut = all(_is_cut(voter, skip) or _is_cut(voter, skip.as_skipped_by(voter.run)) for voter in skippers)
        is_length = skip.is_to_end and skip.stop in self._context.lengths()
        is_short = skip.is_to_end and skip.extent in self._context.lengths() and not self._is_random
        could_end_a_block = (skip.stop or 0) % _BLOCK_MULTIPLE == 0
        why = f"no output depends on {skip}, which other configs use"
        if weight_of(skippers) < weight_of(users):
            if is_length and not could_end_a_block:  # The majority may be reading padding.
                return Verdict(doubt=self._open[0] if self._open else next(iter(self._results)))
            if is_length and any(a.is_likeliest and {*a.voters} <= {*skippers} for a in self._answers.values()):
                return None
            if is_length and not is_cut and self._voter in skippers:
                return Verdict(doubt=next(iter(self._results)), disputed=why)
            is_wrong = is_cut or is_short or skip.is_long or not (has_layouts or self._is_random)
        elif is_length:
            is_block = all(skip.stop in voter.config.values() for voter in skippers)
            if weight_of(skippers) == weight_of(users) or is_block or self._is_random:
                return None
            return Verdict(rejected=dict.fromkeys(users, f"reads {skip}, and most configs stop at {skip.stop}"))
        else:
            ignores_all = (not probe.is_used_by(voter.run) for voter in skippers for probe in self._probes)
            is_far_short = is_short and skip.is_long and could_end_a_block
            is_wrong = is_cut or is_far_short or (weight_of(skippers) == weight_of(users) and all(ignores_all))
        return Verdict(rejected=dict.fromkeys(skippers, why)) if is_wrong and skippers and users else None

    def _judge_order(self, name: str) -> Verdict | None:
        """With no majority: if one side's reduction ignores the order of its input, the other's must too."""
        output, answer = self._context.output(name), self._answers[name]
        if answer.is_majority or not self._probes:
            return None
        is_excused = self._is_random or self._findings.other_layout or self._is_approximation(name)
        if is_excused or any(map(self._has_partial_results, self._results)):
            return None
        inputs = {probe.name: probe.reversed(max(self._probes[0].shape)) for probe in self._probes}
        sides, errors = self._sides(name), []
        for voters, before in sides:
            if (after := voters[0].run(inputs).get(name)) is None or after.shape != before.shape:
                return None
            errors.append(output.relative_error(after, before))
        if not (min(errors) == 0 and max(errors) > _APPROXIMATION):
            return None
        why = f"{name} depends on the order of the values that it reduces, unlike in other configs"
        return Verdict(rejected=dict.fromkeys(sides[errors.index(max(errors))][0], why))

    def _sides(self, name: str) -> list[tuple[list[Voter], torch.Tensor]]:
        answer = self._answers[name]
        return [([self._voter], self._results[name]), (answer.voters, answer.value)]

    def _judge_indices(self, name: str) -> Verdict | None:
        """If one side's indices are those of an input's greatest or least values, the other's must be too."""
        if self._context.is_random or self._results[name].numel() < _LEAST_INDICES:
            return None
        for source, values in self._context.inputs.items():
            missing = [voters for voters, indices in self._sides(name) if extremes_at(indices, values) is None]
            if len(missing) == 1:
                why = f"{name} does not point at the extremes of {source}, unlike in other configs"
                return Verdict(rejected=dict.fromkeys(missing[0], why))
        return None

    def _judge_streams(self) -> Verdict | None:
        """On constant inputs, only the random numbers vary. They must not be the same in each block."""
        inputs = {probe.name: probe.constant() for probe in self._probes}
        for name in self._results if inputs else ():
            for suspect, other in itertools.permutations([self._voter, self._answers[name].voters[0]]):
                for size in suspect.blocks.values():
                    results = (voter.run(inputs).get(name) for voter in (suspect, other))
                    if [result is not None and repeats_every(size, result) for result in results] == [True, False]:
                        why = f"{name} has the same random numbers in every block of {size}, unlike in other configs"
                        return Verdict(rejected={suspect: why})
        return None

    def _is_explained_by_values(self, name: str) -> bool:
        """Whether the values alone show another shape or order, tipped roundings, padding or chance."""
        output, result, answer = self._context.output(name), self._results[name], self._answers[name]
        if result.shape != answer.value.shape or output.is_tipped(result, answer.value):
            return True
        is_independent = answer.is_independent_of(self._voter)
        if output.only_writes_more(result, answer.value) and not output.destroys(result, answer.value, is_independent):
            return True
        if any(picks_equal_values(result, answer.value, source) for source in self._context.inputs.values()):
            return True
        ours, theirs = output.written_values(result), output.written_values(answer.value)
        if self._is_random and 2 * ours.numel() > theirs.numel() and same_distribution(result, answer.value):
            return int(output.errors(result, answer.value).count_nonzero()) >= max(_SAMPLES, theirs.numel() / 50)
        return is_permutation(ours, theirs, result.dtype) and not is_independent

    def _is_steady(self, name: str) -> bool:
        """Whether the same errors appear after noise is added to the inputs. Rounding errors and ties would move."""
        output, result, answer = self._context.output(name), self._results[name], self._answers[name]
        probes = [probe for probe in self._probes if probe.name not in self._answers]
        if not probes or not (output.is_from_floats or result.is_floating_point()):  # Integers do not round.
            return not output.is_near(result, answer.value)
        errors = output.errors(result, answer.value)
        wrong = int(errors.count_nonzero())
        jitters, kept = min(math.ceil(_SAMPLES / max(wrong, 1)), _MOST_JITTERS), 0
        for seed in range(jitters):
            inputs = {probe.name: probe.jittered(seed) for probe in probes}
            ours = {other: out.clone() for other, out in self._voter.run(inputs).items() if other == name}.get(name)
            theirs = answer.voters[0].run(inputs).get(name)
            if ours is not None and theirs is not None and ours.shape == theirs.shape == result.shape:
                kept += int(((errors != 0) & (output.difference(ours, theirs) / errors > 0.25)).sum())
        return kept >= _STEADY_SHARE * wrong * jitters

    def _is_approximation(self, name: str) -> bool:
        if self._voter in self._answers[name].voters:  # It is one of a majority that agrees only roughly.
            return True
        output, result, agreed = self._context.output(name), self._results[name], self._answers[name].value
        depends_otherwise = any(name in names for names in self._findings.only_in.values())
        is_small = output.is_near(result, agreed) and output.relative_error(result, agreed) < _APPROXIMATION
        return is_small and not depends_otherwise and not self._answers[name].is_independent_of(self._voter)

    def _is_scratch(self, name: str) -> bool:
        """Whether an output beside others is a counter, a flag, or a workspace whose use varies with a parameter."""
        output, result, answer = self._context.output(name), self._results[name], self._answers[name]
        if self._context.no_scratch or len(self._answers) == 1:
            return False
        is_counter = not result.is_floating_point() and output.written_values(answer.value).unique().numel() == 1
        if is_counter and name not in self._findings.responsive:
            return True
        if len(self._results) >= len(self._answers) or answer.is_independent_of(self._voter):
            return False
        pair = result, answer.value
        return not self._probes or output.writes_elsewhere(*pair) or not output.has_other_values(*pair)

    def _is_other_layout(self, name: str) -> bool:
        """Whether the config may have divided the work differently."""
        result, answer = self._results[name], self._answers[name]
        if not (layouts := self._findings.other_layout):
            is_unresponsive = name not in self._findings.responsive
            return self._is_scratch(name) or (is_unresponsive and self._has_partial_results(name))
        has_one_layout = answer.is_close and answer.is_independent_of(self._voter)  # Layouts may agree roughly.
        if has_one_layout and name not in layouts and name in self._findings.only_in[self._runs[1]]:
            return False  # This output lacks a dependence, and has no other in its place.
        if self._has_partial_results(name):
            return True
        if self._is_random and not same_distribution(result, answer.value):  # Masks differ as layouts do.
            return False
        # If configs that differ on another output agree on this one, it has only one layout.
        is_invariant = any(not {*answer.voters} <= {*other.voters} for other in self._answers.values())
        is_moved = bool(self._findings.firm_layout) and not has_one_layout
        may_differ = is_moved or any(map(self._has_partial_results, self._results))
        return may_differ and (name in layouts or not is_invariant)

    def _has_partial_results(self, name: str) -> bool:
        output, result, agreed = self._context.output(name), self._results[name], self._answers[name].value
        if result.shape != agreed.shape or output.writes_elsewhere(result, agreed):
            return True
        return output.reduces_alike(result, agreed, is_split=name in self._findings.other_layout)


def _is_cut(voter: Voter, skip: Skipped) -> bool:
    """Whether a config uses only its first block, only its last, or only whole blocks."""
    sizes, stop = voter.blocks.values(), skip.stop or 0
    if skip.start:
        return any(skip.start % size == 0 and skip.extent - skip.start <= size for size in sizes)
    return stop > 0 and any(stop == size or (stop % size == 0 and skip.extent - stop < size) for size in sizes)
