"""The vote, which compares configs with each other when there is no reference. It rejects a config only on evidence."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from profiler.ballots import Answer, Context, Verdict, Voter, by_values, count, weight_of
from profiler.dependence import Results
from profiler.disagreement import Disagreement
from profiler.dispute import decide, doubt
from profiler.layouts import LayoutVote
from profiler.triggers import rank

_RERUNS = 6
_CODES = torch.int8, torch.uint8


class Vote:
    """A separate vote on each output. It keeps three copies of an output at most, however many configs there are."""

    def __init__(self, context: Context) -> None:
        self._context, self._output = context, context.output
        self._voters: Sequence[Voter] = ()
        self._losers: list[list[Voter]] = []  # The camps that have left the vote. They still show what triggers a bug.
        self.answers: dict[str, Answer] = {}

    def hold(self, voters: Sequence[Voter], *, has_bug: bool = False) -> dict[Voter, Verdict]:
        """Find the answer for each output, and return each voter's verdict. `has_bug` if an earlier vote found one."""
        verdicts = self._judge_all(voters)
        layouts = LayoutVote(self._context, self.answers, verdicts)
        objections = layouts.hold()
        verdicts |= layouts.cleared
        if has_bug or any(verdict.loses for verdict in verdicts.values()):
            verdicts |= _without_excuses(verdicts)
        return _leaving_a_winner(verdicts | objections)

    def judge(self, voter: Voter, *, has_agreed: bool = False) -> Verdict:
        """Run one config, compare its outputs with the answers, and return the verdict."""
        results = voter.run({})
        if not (dissent := self._dissent(results)):
            return self._agreement()
        written = {
            n: results[n].clone() for n in dissent if n in results and not self._output(n).is_untouched(results[n])
        }
        wrote_nothing = all(self._output(name).is_untouched(result) for name, result in results.items())
        for name in dissent:  # Not every config needs every scratch argument.
            is_needed = self.answers[name].is_majority and self._context.no_scratch
            if name not in written and (wrote_nothing or is_needed):
                return Verdict(rejected={voter: f"writes nothing to {name}, unlike most configs"})
        # A result that changes from run to run, as with atomics, proves nothing, unless some run gives the answer.
        is_steady = True
        for _ in range(_RERUNS if written and not has_agreed else 0):
            again = voter.run({})
            is_steady &= all(
                name in again and self._output(name).is_near(again[name], written[name]) for name in written
            )
            if has_agreed := written.keys().isdisjoint(self._dissent(again)):
                break
        # A data race leaves a damaged copy of the answer, and chance leaves something unrelated.
        is_damaged = (self._output(name).resembles(written[name], self.answers[name].value) for name in written)
        if not written or not (is_steady or has_agreed or any(is_damaged)):
            return Verdict(doubt=dissent[0])
        is_repeatable = is_steady and not has_agreed
        case = Disagreement(self._context, self._voters, self.answers, voter, written, is_repeatable=is_repeatable)
        verdict = decide(case) if is_steady or has_agreed else doubt(case)
        return dataclasses.replace(verdict, suspect=frozenset(filter(case.is_suspect, written)))

    def _judge_all(self, voters: Sequence[Voter]) -> dict[Voter, Verdict]:
        self._voters, self.answers = voters, {}
        self.answers = self._count()
        judged = self._prefer_likeliest()
        verdicts: dict[Voter, Verdict] = {}
        for alike in sorted(by_values(voters, self.answers.values()), key=judged.keys().isdisjoint):
            # Configs with the same values are right or wrong together, so the one with fewest excuses is judged.
            voter = max(alike, key=lambda v: (v in judged, sum(a.is_independent_of(v) for a in self.answers.values())))
            agrees = all(answer.is_close and voter in answer.voters for answer in self.answers.values())
            verdict = self._agreement() if agrees else judged.get(voter) or self.judge(voter)
            if (rejected := verdict.rejected).keys() - {*alike}:
                # The rejected configs may have made the majority, so the others vote again.
                self._losers += by_values(rejected, self.answers.values())
                rest = self._judge_all([other for other in voters if other not in rejected])
                return rest | {other: verdict.on(other) for other in rejected}
            verdicts |= {other: verdict.on(other) for other in alike}
        return verdicts

    def _count(self) -> dict[str, Answer]:
        answers = count(self._voters, self._context, closely=True)
        if len(settled := [name for name, answer in answers.items() if answer.is_majority]) < len(answers):
            rough = count(self._voters, self._context, closely=False, skip=settled)
            for name, answer in rough.items():
                if name in answers and self._counts_roughly(name, answer):
                    answers[name] = dataclasses.replace(answer, camps=answers[name].camps)
        for answer in answers.values():
            ranking = rank(answer.camps, self._context.sizes, self._losers)
            answer.likeliest = None if ranking.likeliest is None else answer.camps[ranking.likeliest]
            for place, camp in enumerate(answer.camps):
                answer.is_spared |= camp is answer.voters and place in ranking.plausible
                if camp is not answer.voters and (place in ranking.plausible or not answer.outnumbers(camp)):
                    answer.rivals += camp
        return answers

    def _prefer_likeliest(self) -> dict[Voter, Verdict]:
        """Where either the commonest values or likelier ones must lose, let the commonest. Returns the verdict."""
        commonest = self.answers
        varying = {name: answer for name, answer in commonest.items() if len(answer.camps) > 1}
        if self._context.is_random and not all(answer.is_close for answer in varying.values()):
            return {}
        camps = {name: a.likeliest for name, a in varying.items() if a.likeliest and a.likeliest is not a.voters}
        # Quantising groups vary with the blocks in just the way that a bug does.
        if not any(self._output(n).is_from_floats and a.value.dtype in _CODES for n, a in varying.items()):
            for answer in varying.values():
                answer.leads |= answer.likeliest is answer.voters
            self.answers = commonest | self._answers_of(camps)
            for name, camp in camps.items():
                rival = max((other for other in varying[name].camps if other is not camp), key=weight_of)[0]
                if (verdict := self.judge(rival)).loses or self._losers:
                    return {rival: verdict}
            self.answers = commonest
        if not camps:
            return {}
        name, (voter, *_) = next(iter(camps.items()))
        if (verdict := self.judge(voter)).disputed and verdict.doubt == name:
            why = f"{name} differs from that of configs which lack a likely trigger of bugs"
            verdict = Verdict(rejected=dict.fromkeys(commonest[name].voters, why), is_proven=False)
        return {voter: verdict}

    def _answers_of(self, camps: Mapping[str, list[Voter]]) -> dict[str, Answer]:
        return {
            name: Answer(value.clone(), camp, True, self.answers[name].camps, camp, is_spared=True, leads=True)
            for name, camp in camps.items()
            if (value := camp[0].run({}).get(name)) is not None
        }

    def _counts_roughly(self, name: str, answer: Answer) -> bool:
        runs, is_near = (answer.voters[0].run({}).get(name) for _ in range(2)), self._output(name).is_near
        return answer.is_over_half and all(result is not None and is_near(result, answer.value) for result in runs)

    def _dissent(self, results: Results) -> list[str]:
        answers = self.answers.items()
        return [
            n for n, answer in answers if n not in results or not self._output(n).is_close(results[n], answer.value)
        ]

    def _agreement(self) -> Verdict:
        unsettled = next(
            (name for name, each in self.answers.items() if not (each.is_majority and each.is_close)), None
        )
        is_shared = any(weight_of(answer.voters) > 1 for answer in self.answers.values())
        return Verdict(confirmed=unsettled is None and is_shared, doubt=unsettled)


def _without_excuses(verdicts: dict[Voter, Verdict]) -> dict[Voter, Verdict]:
    """In a kernel that has a bug, a difference is more likely that bug than rounding, chance or a layout."""
    left = {voter: verdict for voter, verdict in verdicts.items() if not verdict.loses}
    why = "{} differs from the likeliest result, in a kernel whose other configs show a bug"
    suspects = {voter: min(verdict.suspect) for voter, verdict in left.items() if verdict.suspect}
    return {v: Verdict(doubt=n, disputed=why.format(n)) for v, n in suspects.items() if len(suspects) < len(left)}


def _leaving_a_winner(verdicts: dict[Voter, Verdict]) -> dict[Voter, Verdict]:
    """Each output has its own majority, and together they may outvote every config. Then they prove nothing."""
    if not all(verdict.loses for verdict in verdicts.values()):
        return verdicts
    spared = [voter for voter, verdict in verdicts.items() if verdict.disputed] or verdicts
    return verdicts | {voter: Verdict(doubt=verdicts[voter].doubt or "its outputs") for voter in spared}
