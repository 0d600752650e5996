"""The vote, which compares configs with each other when there is no reference. It rejects a config only on evidence."""

from collections.abc import Mapping, Sequence

from profiler.ballots import Answer, Context, Verdict, Voter, count, weight_of
from profiler.dependence import Results
from profiler.dispute import Dispute
from profiler.layouts import LayoutVote
from profiler.triggers import likeliest

_RERUNS = 6


class Vote:
    """A separate vote on each output. It keeps two copies of an output at most, however many configs there are."""

    def __init__(self, context: Context) -> None:
        self._context, self._output = context, context.output
        self._voters: Sequence[Voter] = ()
        self.answers: dict[str, Answer] = {}

    def hold(self, voters: Sequence[Voter]) -> dict[Voter, Verdict]:
        """Find the majority's value of each output, and return each voter's verdict."""
        self._voters, self.answers = voters, {}
        self.answers = count(voters, self._context, closely=True)
        if len(settled := [name for name, answer in self.answers.items() if answer.is_majority]) < len(self.answers):
            rough = count(voters, self._context, closely=False, skip=settled)
            self.answers |= {name: answer for name, answer in rough.items() if self._counts_roughly(name, answer)}
            del rough
        commonest = self.answers
        for answers in filter(None, [self._likeliest_answers(), commonest]):
            self.answers, verdicts = answers, {}
            for voter in voters:
                agrees = all(answer.is_close and voter in answer.voters for answer in answers.values())
                verdicts[voter] = self._agreement() if agrees else self.judge(voter)
                if verdicts[voter].rejected.keys() - {voter}:
                    return self._hold_without(verdicts[voter].rejected)
            if answers is commonest or any(verdict.disputed for verdict in verdicts.values()):
                left = [voter for voter, verdict in verdicts.items() if not (verdict.rejected or verdict.disputed)]
                return _leaving_a_winner(verdicts | LayoutVote(self._context, answers, left).objections())
        return {voter: self._agreement() for voter in voters}

    def _hold_without(self, rejected: Mapping[Voter, str]) -> dict[Voter, Verdict]:
        """The rejected configs may have made the majority, so the others vote again."""
        rest = self.hold([voter for voter in self._voters if voter not in rejected])
        return rest | {voter: Verdict(rejected={voter: why}) for voter, why in rejected.items()}

    def _likeliest_answers(self) -> dict[str, Answer]:
        """The answers, if for some output a value other than the commonest is likelier to be right."""
        changed = {}
        if any(len(answer.camps) > 1 and not answer.value.is_floating_point() for answer in self.answers.values()):
            return {}  # Ties and quantising groups vary with the blocks in just the way that a bug does.
        for name, answer in self.answers.items():
            if len(answer.camps) < 2 or (place := likeliest(answer.camps, self._context.sizes)) is None:
                continue
            if (camp := answer.camps[place]) is answer.voters and answer.is_over_half:
                continue
            if (value := camp[0].run({}).get(name)) is not None:
                changed[name] = Answer(
                    value.clone(), camp, answer.is_close, leads=True, is_likeliest=True, camps=answer.camps
                )
        return self.answers | changed if changed else {}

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
        is_damaged = any(self._output(name).resembles(written[name], self.answers[name].value) for name in written)
        if not written or not (is_steady or has_agreed or is_damaged):
            return Verdict(doubt=dissent[0])
        may_probe = is_steady and not has_agreed
        dispute = Dispute(self._context, self._voters, self.answers, voter, written, may_probe=may_probe)
        return dispute.verdict() if is_steady or has_agreed else dispute.doubt()

    def _counts_roughly(self, name: str, answer: Answer) -> bool:
        runs, is_near = (answer.voters[0].run({}).get(name) for _ in range(2)), self._output(name).is_near
        return answer.is_over_half and all(result is not None and is_near(result, answer.value) for result in runs)

    def _dissent(self, results: Results) -> list[str]:
        answers = self.answers.items()
        return [
            n for n, answer in answers if n not in results or not self._output(n).is_close(results[n], answer.value)
        ]

    def _agreement(self) -> Verdict:
        doubt = next((name for name, each in self.answers.items() if not (each.is_majority and each.is_close)), None)
        is_shared = any(weight_of(answer.voters) > 1 for answer in self.answers.values())
        return Verdict(confirmed=doubt is None and is_shared, doubt=doubt)


def _leaving_a_winner(verdicts: dict[Voter, Verdict]) -> dict[Voter, Verdict]:
    """Each output has its own majority, and together they may outvote every config. Then they prove nothing."""
    if not all(verdict.rejected or verdict.disputed for verdict in verdicts.values()):
        return verdicts
    spared = [voter for voter, verdict in verdicts.items() if verdict.disputed] or verdicts
    return verdicts | {voter: Verdict(doubt=verdicts[voter].doubt or "its outputs") for voter in spared}
