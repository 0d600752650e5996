"""The vote, which compares configs with each other when there is no reference. It rejects a config only on evidence."""

from collections.abc import Sequence

import torch

from profiler.ballots import Answer, Context, Verdict, Voter, count, weight_of
from profiler.dependence import Results
from profiler.dispute import Dispute
from profiler.tolerance import default_tolerance

_RERUNS = 6
_OTHER_TOTAL = 0.03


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
        verdicts, rejected = {}, self._with_other_totals()
        for voter in voters if not rejected else ():
            agrees = all(answer.is_close and voter in answer.voters for answer in self.answers.values())
            verdicts[voter] = self._agreement() if agrees else self.judge(voter)
            if (rejected := dict(verdicts[voter].rejected)).keys() - {voter}:
                break
        else:
            if verdicts:
                return _leaving_a_winner(verdicts)
        # The rejected configs may have made the majority, so the others vote again.
        rest = self.hold([voter for voter in voters if voter not in rejected])
        return rest | {voter: Verdict(rejected={voter: why}) for voter, why in rejected.items()}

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
        if not written or not (is_steady or has_agreed):
            return Verdict(doubt=dissent[0])
        return Dispute(self._context, self._voters, self.answers, voter, written, may_probe=not has_agreed).verdict()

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

    def _with_other_totals(self) -> dict[Voter, str]:
        """Where configs give different values with one total, as partial sums do: those with a rarer total."""
        for name, answer in self.answers.items():
            if answer.is_majority or len(self._voters) < 3:
                continue
            totals, norms, counts = {}, {}, {}
            for voter in self._voters:
                if (result := voter.run({}).get(name)) is not None and not self._output(name).is_untouched(result):
                    values = self._output(name).written_values(result)
                    totals[voter], norms[voter] = float(values.sum()), float(torch.linalg.vector_norm(values))
                    counts[voter] = values.numel()
            rounding = default_tolerance(answer.value.dtype, on_gpu=answer.value.is_cuda).relative
            sizes = {voter: max(abs(totals[voter]), norms[voter]) for voter in totals}
            camps = {v: [w for w in totals if abs(totals[w] - totals[v]) <= rounding * sizes[v] / 10] for v in totals}
            middle = max(camps, key=lambda voter: weight_of(camps[voter]))
            size, agreeing = sizes[middle], camps[middle]
            rival = max((weight_of(camps[voter]) for voter in totals if voter not in agreeing), default=0)
            gaps = (
                abs(each[v] - each[middle]) - _OTHER_TOTAL * each[middle] for each in (norms, counts) for v in agreeing
            )
            has_layouts = max(gaps, default=0) > 0
            odd = [
                voter for voter in totals if abs(totals[voter] - totals[middle]) > max(_OTHER_TOTAL, rounding) * size
            ]
            if odd and has_layouts and len(agreeing) > 2 and weight_of(agreeing) > rival:
                return {
                    v: f"{name} adds up to {totals[v]:.6g}, and to {totals[middle]:.6g} in more configs" for v in odd
                }
        return {}


def _leaving_a_winner(verdicts: dict[Voter, Verdict]) -> dict[Voter, Verdict]:
    """Each output has its own majority, and together they may outvote every config. Then they prove nothing."""
    if not all(verdict.rejected or verdict.disputed for verdict in verdicts.values()):
        return verdicts
    spared = [voter for voter, verdict in verdicts.items() if verdict.disputed] or verdicts
    return verdicts | {voter: Verdict(doubt=verdicts[voter].doubt or "its outputs") for voter in spared}
