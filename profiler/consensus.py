"""The vote, which compares configs with each other when there is no reference. It rejects a config only on evidence."""

import dataclasses
from collections.abc import Sequence

import torch

from profiler.ballots import Answer, Basis, Context, Verdict, Voter, by_values, count, weight_of
from profiler.dependence import Results
from profiler.disagreement import Disagreement
from profiler.dispute import decide, doubt
from profiler.last_verdicts import last_verdicts, most_trusted
from profiler.layouts import LayoutVote
from profiler.likelihood import Ranking
from profiler.triggers import PLAUSIBLE

_RERUNS = 6
_CODES = torch.int8, torch.uint8


class Vote:
    """A separate vote on each output. It keeps three copies of an output at most, however many configs there are."""

    def __init__(self, context: Context) -> None:
        self._context, self._output = context, context.output
        self._voters: Sequence[Voter] = ()
        self._ranking: Ranking | None = None
        self.answers: dict[str, Answer] = {}

    def hold(self, voters: Sequence[Voter], *, has_bug: bool = False) -> dict[Voter, Verdict]:
        """Find the answer for each output, and return each voter's verdict. `has_bug` if an earlier vote found one."""
        verdicts = self._judge_all(voters)
        layouts = LayoutVote(self._context, self.answers, verdicts)
        objections = layouts.hold()
        verdicts |= layouts.cleared | objections
        if (ranking := self._ranking) and (has_bug or any(verdict.loses for verdict in verdicts.values())):
            trusted = most_trusted({voter: verdicts[voter] for voter in voters}, ranking)
            verdicts = last_verdicts(trusted, verdicts, ranking, self.answers, layouts.merged)
            self.answers |= self._answers_of(trusted, ranking)
        return verdicts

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
                return Verdict(rejected={voter: f"writes nothing to {name}, unlike most configs"}, basis=Basis.EVIDENCE)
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
        scratch = frozenset(filter(case.is_scratch, written))
        return dataclasses.replace(verdict, differing=frozenset(written), scratch=scratch)

    def _judge_all(self, voters: Sequence[Voter]) -> dict[Voter, Verdict]:
        self._voters, self.answers = voters, {}
        self.answers = self._count()
        self._ranking = self._ranking or Ranking(voters, self.answers, self._context)
        judged = self._prefer_likeliest(self._ranking)
        verdicts: dict[Voter, Verdict] = {}
        for alike in sorted(by_values(voters, self.answers.values()), key=judged.keys().isdisjoint):
            voter = next((each for each in alike if each in judged), self._least_excused(alike))
            agrees = all(answer.is_close and voter in answer.voters for answer in self.answers.values())
            verdict = self._agreement() if agrees else judged.get(voter) or self.judge(voter)
            if (rejected := verdict.rejected).keys() - {*alike}:
                # The rejected configs may have made the majority, so the others vote again.
                rest = self._judge_all([other for other in voters if other not in rejected])
                return rest | {other: verdict.on(other) for other in rejected}
            verdicts |= {other: verdict.on(other) for other in alike}
        return verdicts

    def _least_excused(self, alike: Sequence[Voter]) -> Voter:
        """Configs with the same values are right or wrong together, so only this one is judged."""
        return max(alike, key=lambda voter: sum(answer.is_independent_of(voter) for answer in self.answers.values()))

    def _count(self) -> dict[str, Answer]:
        answers = count(self._voters, self._context, closely=True)
        if len(settled := [name for name, answer in answers.items() if answer.is_majority]) < len(answers):
            rough = count(self._voters, self._context, closely=False, skip=settled)
            for name, answer in rough.items():
                if name in answers and self._counts_roughly(name, answer):
                    answers[name] = dataclasses.replace(answer, camps=answers[name].camps)
        return answers

    def _prefer_likeliest(self, ranking: Ranking) -> dict[Voter, Verdict]:
        """Make the likeliest values the answers, if some config would lose to them. Returns the verdict on it."""
        commonest, likeliest = self.answers, ranking.likeliest(self._voters)
        for answer in commonest.values():
            answer.likeliest, answer.is_spared = likeliest, ranking.trigger_cost(answer.voters[0]) < PLAUSIBLE
            answer.flawed = ranking.more_flawed_than(answer.voters[0])
        varying = {name: answer for name, answer in commonest.items() if len(answer.camps) > 1}
        is_chance = self._context.is_random and not all(answer.is_close for answer in varying.values())
        # Quantising groups vary with the blocks in just the way that a bug does.
        is_quantised = any(self._output(n).is_from_floats and a.value.dtype in _CODES for n, a in varying.items())
        if likeliest is None or not varying or is_chance or is_quantised:
            return {}
        for answer in commonest.values():
            answer.leads |= likeliest in answer.voters
        others = self._answers_of(likeliest, ranking)
        self.answers = commonest | others
        for group in by_values(self._voters, commonest.values()) if others else ():
            if likeliest not in group and (verdict := self.judge(rival := self._least_excused(group))).loses:
                return {rival: verdict}
        self.answers = commonest
        return {}

    def _answers_of(self, chosen: Voter, ranking: Ranking) -> dict[str, Answer]:
        """A config's values, for the outputs on which they are not the answers."""
        flawed = ranking.more_flawed_than(chosen)
        usual = {name: answer for name, answer in self.answers.items() if answer.camp_of(chosen) is not answer.voters}
        return {
            name: Answer(value.clone(), camp, True, usual[name].camps, chosen, flawed, is_spared=True, leads=True)
            for name, value in (chosen.run({}) if usual else {}).items()
            if name in usual and (camp := usual[name].camp_of(chosen) or [chosen])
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
