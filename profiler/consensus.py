"""The vote, which compares configs with each other when there is no reference.

1. The configs that agree form groups, and a score picks the likeliest result.
2. A config that differs from it loses, unless something explains the difference and it has no defect of its own.
3. A loser is wrong only on proof, or against a large majority that has no sign of sharing a bug.
4. Once any config loses, only scratch, chance and a merge explain a difference.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from profiler.ballots import Answer, Context, Verdict, Voter, by_values, count, weight_of
from profiler.disagreement import Disagreement
from profiler.dispute import decide
from profiler.layouts import LayoutVote
from profiler.likelihood import Ranking
from profiler.probes import Results
from profiler.triggers import Camps

_RERUNS = 6


class Vote:
    """A vote among these configs. It keeps a few copies of the outputs, however many configs there are."""

    def __init__(self, voters: Sequence[Voter], context: Context) -> None:
        self._voters, self._context, self._output = voters, context, context.output
        self._commonest = self.answers = self._count()
        self._groups = by_values(voters, self.answers.values())
        writers = [group for group in self._groups if any(a.camp_of(group[0]) for a in self.answers.values())]
        self._ranking = Ranking(writers or self._groups, context)
        self._level = self._best(writers or self._groups)
        self._likeliest = self._level[0][0]

    def hold(self, *, has_bug: bool = False) -> dict[Voter, Verdict]:
        """Each config's verdict. `has_bug` if an earlier vote found one."""
        self._prefer(self._likeliest)
        verdicts: dict[Voter, Verdict] = {}
        for group in self._groups:
            verdict = Verdict() if self._likeliest in group else self.judge(self._least_excused(group))
            verdicts |= dict.fromkeys(group, verdict)
        layouts = LayoutVote(self._context, self._commonest, verdicts, self._ranking)
        objections = layouts.hold()
        revised = verdicts | layouts.cleared | objections
        if not all(verdict.objection for verdict in revised.values()):
            verdicts = revised
        if has_bug or self._fixed_size() or any(verdict.objection for verdict in verdicts.values()):
            verdicts |= self._without_excuses(verdicts, layouts.merged)
            self._commonest = self.answers  # Frees the values that lost.
        else:  # All may be right, and only the commonest values can confirm a winner.
            self.answers = self._commonest
            self._likeliest = next(filter(self._gives_commonest, self._voters), self._likeliest)
        for group in self._groups:
            if not ((verdict := verdicts[group[0]]).objection or verdict.confirmed):
                verdicts |= dict.fromkeys(group, self._agreement(group[0], verdict))
        return verdicts

    def judge(self, voter: Voter, *, has_agreed: bool = False) -> Verdict:
        """Run one config, compare its outputs with the answers, and return the verdict."""
        results = voter.run({})
        if not (dissent := self._dissent(results)):
            return self._agreement(self._likeliest, Verdict())
        written = {
            n: results[n].clone() for n in dissent if n in results and not self._output(n).is_untouched(results[n])
        }
        wrote_nothing = all(self._output(name).is_untouched(result) for name, result in results.items())
        for name in dissent:  # Not every config needs every scratch argument.
            is_needed = self.answers[name].is_majority and self._context.no_scratch
            if name not in written and (wrote_nothing or is_needed):
                return Verdict(objection=f"writes nothing to {name}, unlike most configs", is_proven=True)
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
        responsive, is_repeatable = self._ranking.responsive(self._likeliest), is_steady and not has_agreed
        voters = voter, self._likeliest
        case = Disagreement(self._context, self.answers, voters, written, responsive, is_repeatable=is_repeatable)
        is_level = any(voter in group for group in self._level)
        return decide(case, self._ranking, is_certain=is_steady or has_agreed, is_level=is_level)

    def _without_excuses(
        self, verdicts: Mapping[Voter, Verdict], merged: Mapping[Voter, set[str]]
    ) -> dict[Voter, Verdict]:
        """Object to all that differs from the likeliest result left, but for scratch and what agrees once `merged`."""
        left = [group for group in self._groups if not verdicts[group[0]].objection]
        if verdicts[self._likeliest].objection:
            self._prefer(self._best(left)[0][0])
        trusted, answers, is_random = self._likeliest, self._commonest.items(), self._context.is_random
        objections: dict[Voter, Verdict] = {}
        for group in left:
            excused = verdicts[group[0]].scratch | verdicts[trusted].scratch | (merged[group[0]] & merged[trusted])
            differing = {name for name, each in answers if not each.are_alike(group[0], trusted, is_random)} - excused
            if differing:
                why = f"{min(differing)} differs from the likeliest result, that of {trusted.config}"
                if fixed := self._fixed_size():
                    why += f", and the code may have {trusted.config[fixed]} in place of {fixed}"
                objections |= dict.fromkeys(group, Verdict(objection=why))
        return objections

    def _fixed_size(self) -> str | None:
        """A parameter whose value is written in the code, if just the configs with that value give the likeliest."""
        group = {*self._ranking.group_of(self._likeliest)}
        fixed = self._context.fixed_sizes.items()
        return next(
            (name for name, size in fixed if group == {v for v in self._voters if v.config.get(name) == size}), None
        )

    def _best(self, groups: Camps) -> Camps:
        """The groups with the best score. Those that agree but for rounding or chance first stand together."""
        alike = [group for group in groups if self._gives_commonest(group[0])]
        if 1 < len(alike) < len(groups):
            others = [group for group in groups if group not in alike]
            groups = alike if 0 in self._ranking.best([list(itertools.chain(*alike)), *others]) else others
        return [groups[place] for place in self._ranking.best(groups)]

    def _prefer(self, chosen: Voter) -> None:
        """Make a config's values the answers."""
        self._likeliest, self.answers = chosen, {}
        has_them = all(each.camp_of(chosen) is each.voters for each in self._commonest.values())
        results = {} if has_them else chosen.run({})
        for name, usual in self._commonest.items():
            answer = dataclasses.replace(usual)
            if name in results and (camp := usual.camp_of(chosen)) and camp is not usual.voters:
                answer = answer if chosen in usual.voters else Answer(usual.value, camp, True, usual.camps)
                answer.value = results[name].clone()
            answer.is_outvoted = usual.is_majority and chosen not in usual.voters
            answer.is_spared = self._ranking.is_spared(chosen)
            self.answers[name] = answer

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

    def _counts_roughly(self, name: str, answer: Answer) -> bool:
        runs, is_near = (answer.voters[0].run({}).get(name) for _ in range(2)), self._output(name).is_near
        return answer.is_over_half and all(result is not None and is_near(result, answer.value) for result in runs)

    def _dissent(self, results: Results) -> list[str]:
        answers = self.answers.items()
        return [
            n for n, answer in answers if n not in results or not self._output(n).is_close(results[n], answer.value)
        ]

    def _gives_commonest(self, voter: Voter) -> bool:
        return all(voter in answer.voters for answer in self._commonest.values())

    def _agreement(self, voter: Voter, verdict: Verdict) -> Verdict:
        """The verdict on a config that may win. It is confirmed if it is close to a majority on every output."""
        settled = {name for name, each in self.answers.items() if each.is_majority and each.is_close}
        doubt = next((n for n, each in self.answers.items() if n not in settled or voter not in each.voters), None)
        is_shared = any(weight_of(answer.voters) > 1 for answer in self.answers.values())
        return dataclasses.replace(verdict, confirmed=doubt is None and is_shared, doubt=doubt)
