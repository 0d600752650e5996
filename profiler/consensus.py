"""The vote, which compares configs with each other when there is no reference. It rejects a config only on evidence.

1. A config that skips input which another config uses is wrong, however many configs skip it.
2. A config that disagrees with a majority is wrong, unless rounding, chance or another layout explains that.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from profiler.agreement import Output, is_permutation, picks_equal_values, reduce_alike, same_distribution
from profiler.dependence import Findings, Probe, ProbeFailed, Results, Run, Skipped

_LEAST_BLOCK = 8
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


@dataclass(frozen=True, eq=False)
class Voter:
    """A config in a vote. `run({})` launches the config from the baseline; the outputs last until the next launch."""

    run: Run
    config: Mapping[str, Any]
    weight: int = 1


@dataclass(frozen=True)
class Verdict:
    confirmed: bool = False  # The config is close to a majority on every output.
    doubt: str | None = None  # An output on which it disagrees, with no evidence that it is wrong.
    objection: str | None = None  # The evidence that it is wrong.
    refuted: Mapping[Voter, str] = field(default_factory=dict)  # Other configs that it shows to be wrong.


@dataclass
class Answer:
    """The commonest value of one output, and the configs that give it."""

    value: torch.Tensor
    voters: list[Voter]
    is_majority: bool = False
    is_close: bool = True  # False if those configs agree only roughly.


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a vote knows about the call."""

    output: Callable[[str], Output]
    inputs: Results
    probes: Callable[[], Sequence[Probe]]  # None if the kernel must not be run on altered inputs.
    lengths: Callable[[], Collection[int]]  # The call's integers. Any may be the length of a padded tensor's data.
    is_random: bool
    no_scratch: bool


class Vote:
    """A separate majority vote on each output. It keeps one copy of each output, however many configs there are."""

    def __init__(self, context: Context) -> None:
        self._context, self._output = context, context.output
        self.answers: dict[str, Answer] = {}

    def hold(self, voters: Sequence[Voter]) -> dict[Voter, Verdict]:
        """Find the majority's value of each output, and return each voter's verdict."""
        self.answers = {}
        if self._count(voters, Output.is_close):
            return dict.fromkeys(voters, Verdict(confirmed=self._is_shared))
        if not all(answer.is_majority for answer in self.answers.values()):
            self._count(voters, Output.is_near)
        verdicts = {}
        for voter in voters:
            verdicts[voter] = self.judge(voter)
            if refuted := verdicts[voter].refuted:
                rest = self.hold([other for other in voters if other not in refuted])
                return rest | {other: Verdict(objection=why) for other, why in refuted.items()}
        return verdicts

    def judge(self, voter: Voter, *, has_agreed: bool = False) -> Verdict:
        """Run one config, compare its outputs with the answers, and return the verdict."""
        results = voter.run({})
        dissent = {
            name: results[name].clone() if name in results else None
            for name, answer in self.answers.items()
            if name not in results or not self._output(name).is_close(results[name], answer.value)
        }
        if not dissent:
            doubt = next((name for name, a in self.answers.items() if not (a.is_majority and a.is_close)), None)
            return Verdict(confirmed=doubt is None and self._is_shared, doubt=doubt)
        written = {n: r for n, r in dissent.items() if r is not None and not self._output(n).is_untouched(r)}
        wrote_nothing = all(self._output(name).is_untouched(result) for name, result in results.items())
        for name in dissent:  # Not every config needs every scratch argument.
            is_needed = self._context.no_scratch or self._is_config_independent(name, voter)
            if name not in written and (wrote_nothing or (is_needed and self.answers[name].is_majority)):
                return Verdict(objection=f"writes nothing to {name}, unlike most configs")
        if not written or not (has_agreed or self._is_repeatable(voter, written)):
            return Verdict(doubt=next(iter(dissent)))
        try:
            return _Dispute(self, self._context, voter, written, may_probe=not has_agreed).verdict()
        finally:
            for probe in self._context.probes():
                probe.forget(voter.run)

    def _count(self, voters: Sequence[Voter], agree: Callable[[Output, Any, Any], bool]) -> bool:
        """Find the answers that have no majority yet. Returns whether all the voters agree on them."""
        # Boyer-Moore: one pass leaves the only value that can have a majority, and a second counts its voters.
        settled = {name for name, answer in self.answers.items() if answer.is_majority}
        answers: dict[str, Answer] = {}
        leads, votes = Counter[str](), Counter[str]()
        for voter in voters:
            for name, result in self._written_by(voter, settled).items():
                agrees = name in answers and agree(self._output(name), result, answers[name].value)
                votes[name] += voter.weight
                leads[name] += voter.weight if agrees else -voter.weight
                if leads[name] < 0:
                    answers[name], leads[name] = Answer(result.clone(), [voter]), -leads[name]
        is_unanimous = all(lead == sum(voter.weight for voter in voters) for lead in leads.values())
        for voter in voters:
            results = {} if is_unanimous else self._written_by(voter, settled)
            for name, answer in answers.items():
                agrees = is_unanimous or (name in results and agree(self._output(name), results[name], answer.value))
                answer.voters += [voter] * (agrees and voter is not answer.voters[0])
        for name, answer in answers.items():
            answer.is_majority = 2 * sum(voter.weight for voter in answer.voters) > votes[name]
            answer.is_close = agree is Output.is_close
        self.answers |= {name: answer for name, answer in answers.items() if answer.is_close or answer.is_majority}
        return is_unanimous

    def _written_by(self, voter: Voter, settled: Collection[str]) -> Results:
        """A config has no vote on an output that it leaves unchanged."""
        results = voter.run({}).items()
        return {name: out for name, out in results if name not in settled and not self._output(name).is_untouched(out)}

    @property
    def _is_shared(self) -> bool:
        return any(sum(voter.weight for voter in answer.voters) > 1 for answer in self.answers.values())

    def _is_repeatable(self, voter: Voter, results: Results) -> bool:
        """Results that differ from run to run, as from atomics, prove nothing, unless a run agrees with the answer."""
        again = voter.run({})
        pairs = {name: (result, self.answers[name].value) for name, result in results.items()}
        return all(n in again and any(self._output(n).is_near(again[n], each) for each in pairs[n]) for n in pairs)

    def _is_config_independent(self, name: str, voter: Voter) -> bool:
        """Whether the configs that agree on an output vary in each parameter in which this voter differs from them."""
        configs = [other.config for other in self.answers[name].voters]
        seen = {key: {repr(config.get(key)) for config in configs} for key in {*voter.config, *configs[0]}}
        return all(len(values) > 1 or repr(voter.config.get(key)) in values for key, values in seen.items())


class _Dispute:
    """One config's disagreement with the answers on some outputs."""

    def __init__(self, vote: Vote, context: Context, voter: Voter, results: Results, *, may_probe: bool) -> None:
        self._vote, self._context, self._voter, self._results = vote, context, voter, results
        self._probes, self._findings = context.probes() if may_probe else (), Findings()
        self._open = [name for name in results if not self._is_explained_by_values(name)]
        self._answer = vote.answers[next(iter(self._open or results))]
        self._runs = voter.run, self._answer.voters[0].run

    def verdict(self) -> Verdict:
        try:
            self._probe()
        except ProbeFailed:
            self._probes, self._findings = (), Findings()
        doubt = Verdict(doubt=next(iter(self._open or self._results)))
        if len(self._findings.skipped_by) == 1 and (verdict := self._judge_skip(doubt)):
            return verdict
        for name in self._open:
            if self._vote.answers[name].is_majority and not self._is_other_layout(name) and self._persists(name):
                details = self._context.output(name).describe(self._results[name], self._vote.answers[name].value)
                return Verdict(objection=f"{name} disagrees with most configs: {details}")
        return doubt

    def _judge_skip(self, doubt: Verdict) -> Verdict | None:
        """The verdict on one config's skipping an input element, or None if that proves nothing."""
        [(run, skip)] = self._findings.skipped_by.items()
        message = f"no output depends on {skip.input}{list(skip.index)}, which other configs use"
        is_ours, is_length = run is self._voter.run, skip.stop in self._context.lengths()
        skippers = [self._voter] if is_ours else self._answer.voters
        if is_ours and is_length and (skip.stop or 0) % 16:  # The other configs may be reading padding.
            return doubt
        is_cut = all(_is_cut(each, skip) for each in skippers) and (skip.is_certain or not self._findings.other_layout)
        is_odd = is_ours and self._answer.is_majority
        has_excuse = self._context.is_random or bool(self._findings.other_layout)
        if (is_cut or not has_excuse) if is_odd else (is_cut and not is_length):
            return Verdict(objection=message) if is_ours else Verdict(refuted=dict.fromkeys(skippers, message))
        return None

    def _probe(self) -> None:
        findings = self._findings
        for probe in self._probes:
            probe.test_element(self._runs, probe.size - 1, findings)
        for name, result in self._results.items():
            agreed = self._vote.answers[name].value
            if (
                result.shape != agreed.shape
                or not (disputed := self._context.output(name).disputed(result, agreed)).any()
            ):
                continue
            element = int(disputed.flatten().nonzero()[-1])
            for probe in self._probes:
                steps = probe.test_edges(self._runs, name, element, findings)
                while not self._is_decided(name) and next(steps, StopIteration) is None:
                    pass

    def _is_decided(self, name: str) -> bool:
        skip = self._findings.skipped_by.get(self._voter.run)
        is_convicted = skip is not None and skip.is_certain and _is_cut(self._voter, skip)
        return is_convicted or (bool(self._findings.other_layout) and self._is_other_layout(name))

    def _is_explained_by_values(self, name: str) -> bool:
        """Whether the values alone show rounding, chance, padding or another order."""
        output, result, agreed = self._context.output(name), self._results[name], self._vote.answers[name].value
        if result.shape != agreed.shape or output.is_near(result, agreed) or output.only_writes_more(result, agreed):
            return True
        ours, theirs = output.written_values(result), output.written_values(agreed)
        if self._context.is_random and ours.numel() * 2 > theirs.numel() and same_distribution(result, agreed):
            return True
        if any(picks_equal_values(result, agreed, source) for source in self._context.inputs.values()):
            return True
        return is_permutation(ours, theirs, result.dtype) and not self._vote._is_config_independent(name, self._voter)

    def _is_other_layout(self, name: str) -> bool:
        """Whether the config may have divided the work differently, or the output is a counter or a flag."""
        output, result, answer = self._context.output(name), self._results[name], self._vote.answers[name]
        if result.shape != answer.value.shape:
            return True
        ours, theirs = output.written_values(result), output.written_values(answer.value)
        reduces = output.has_other_values(result, answer.value) and reduce_alike(ours, theirs)
        reduces = reduces and not is_permutation(ours, theirs, result.dtype)
        if layouts := self._findings.other_layout:
            if name in layouts and not self._vote._is_config_independent(name, self._voter):
                return True
            # If configs whose other outputs have several layouts agree on this output, it has only one.
            is_invariant = any(not {*answer.voters} <= {*other.voters} for other in self._vote.answers.values())
            is_moved = output.writes_elsewhere(result, answer.value)
            return reduces or is_moved or (name not in layouts and not is_invariant and self._is_any_layout(layouts))
        if name in self._findings.responsive:
            return reduces and any(name in names for names in self._findings.only_in.values())
        is_counter = not result.is_floating_point() and output.before is not None and theirs.unique().numel() == 1
        is_scratch = is_counter and len(self._vote.answers) > 1 and not self._context.no_scratch
        return is_scratch or reduces or output.writes_elsewhere(result, answer.value)

    def _is_any_layout(self, layouts: Collection[str]) -> bool:
        return any(self._is_other_layout(name) for name in layouts if name in self._results)

    def _persists(self, name: str) -> bool:
        """Whether the same elements are disputed when noise has broken the ties in the inputs."""
        output, result, agreed = self._context.output(name), self._results[name], self._vote.answers[name].value
        with contextlib.suppress(ProbeFailed):
            if inputs := {p.name: p.jittered() for p in self._probes if p.name not in self._vote.answers}:
                ours, disputed = self._runs[0](inputs)[name].clone(), output.disputed(result, agreed)
                theirs = self._vote.answers[name].voters[0].run(inputs)[name]
                if ours.shape == theirs.shape == result.shape:
                    return 4 * int((disputed & output.disputed(ours, theirs)).sum()) > int(disputed.sum())
        return True


def _is_cut(voter: Voter, skip: Skipped) -> bool:
    """Whether a config stops after one of its blocks, or after the last whole block."""
    parameters = (value for name, value in voter.config.items() if name not in _LAUNCH_OPTIONS)
    sizes = [value for value in parameters if type(value) is int and value >= _LEAST_BLOCK]
    stop = skip.stop or 0
    return stop > 0 and any(stop == size or (stop % size == 0 and skip.extent - stop < size) for size in sizes)
