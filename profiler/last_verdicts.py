"""The end of a vote that has found a bug. Any difference is then more likely that bug than rounding or a layout."""

from collections.abc import Mapping

from profiler.ballots import Answer, Basis, Verdict, Voter, weight_of
from profiler.likelihood import Ranking
from profiler.triggers import PLAUSIBLE

_OBJECTIONS = {Basis.EVIDENCE: 12.0, Basis.SIGN: 6.0, Basis.VOTES: 0.01}  # The score has counted the votes already.
_CONCEIVABLE = 2.5  # The cost of a trigger that casts doubt on a small majority.


def most_trusted(verdicts: Mapping[Voter, Verdict], ranking: Ranking) -> Voter:
    """The config with the best score, less the objection to it. Speed breaks no tie, since bugs are often fast."""
    return max(verdicts, key=lambda v: ranking.score(v) - _OBJECTIONS[verdicts[v].basis] * verdicts[v].loses)


def last_verdicts(
    trusted: Voter,
    verdicts: Mapping[Voter, Verdict],
    ranking: Ranking,
    answers: Mapping[str, Answer],
    merged: Mapping[Voter, set[str]],
) -> dict[Voter, Verdict]:
    """Let only configs with the trusted config's results win, apart from scratch and from what agrees once `merged`."""
    majorities = [answer.voters for answer in answers.values() if answer.is_majority]
    votes = weight_of({voter for answer in answers.values() for camp in answer.camps for voter in camp})
    doubtful = PLAUSIBLE if all(3 * weight_of(each) >= 2 * votes for each in majorities) else _CONCEIVABLE

    def is_outvoted(voter: Voter) -> bool:
        may_share_a_bug = ranking.flaws(trusted) > ranking.flaws(voter) or ranking.trigger_cost(voter) < doubtful
        return all(trusted in each for each in majorities) and not may_share_a_bug

    def last(voter: Voter, verdict: Verdict) -> Verdict:
        if not (differing := ranking.differences(voter, trusted)):
            is_overturned = verdict.loses and verdicts[trusted].loses
            return Verdict(doubt=verdict.doubt or "its outputs") if is_overturned else verdict
        if verdict.rejected and verdict.basis is Basis.VOTES and not is_outvoted(voter):
            return Verdict(doubt=min(differing), disputed=verdict.rejected[voter])
        differing -= verdict.scratch | verdicts[trusted].scratch | (merged[voter] & merged[trusted])
        if verdict.loses or not differing:
            return verdict
        name = min(differing)
        return Verdict(doubt=name, disputed=f"{name} differs from the likeliest result, that of {trusted.config}")

    return {voter: last(voter, verdict) for voter, verdict in verdicts.items()}
