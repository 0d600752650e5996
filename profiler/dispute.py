"""The verdict on a config that disagrees with the likeliest result."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from profiler.ballots import ANY_OUTPUT, Verdict, weight_of
from profiler.disagreement import Disagreement, Reason
from profiler.flaws import Failure, Severity
from profiler.likelihood import Ranking
from profiler.probes import ProbeFailed

_UNUSED = Reason.PADDING, Reason.SCRATCH


def decide(case: Disagreement, ranking: Ranking, *, is_certain: bool, is_level: bool) -> Verdict:
    """`is_certain` unless the config varies from run to run. `is_level` if its score is as good as the likeliest's."""
    reasons = {name: case.reason(name) for name in case.results}
    unexplained = [name for name, reason in reasons.items() if reason is None]
    failures = ranking.failures(case.voter, case.likeliest)
    defects = [each for each in failures if _is_defect(each, reasons)]
    verdict = Verdict(
        doubt=next(iter(reasons)),
        has_defect=bool(defects),
        overturns=any(each.flaw.severity for each in ranking.failures(case.likeliest, case.voter)),
        differing=frozenset(reasons),
        scratch=frozenset(name for name, reason in reasons.items() if reason in _UNUSED),
    )
    if proof := _proof(case, ranking, defects) or _outvoting(case, ranking, unexplained if is_certain else []):
        return dataclasses.replace(verdict, objection=proof, is_proven=True)
    has_majority = any(case.answers[name].is_majority or case.answers[name].is_outvoted for name in unexplained)
    if not defects and (not unexplained or (is_level and not has_majority)):
        return verdict
    if failures:
        return dataclasses.replace(verdict, objection=str(max(failures, key=lambda each: each.flaw.cost)))
    usual = "commonest" if case.answers[name := unexplained[0]].is_majority else "likeliest"
    return dataclasses.replace(verdict, objection=f"{name} differs from the {usual} result: {case.describe(name)}")


def _is_defect(failure: Failure, reasons: Mapping[str, Reason | None]) -> bool:
    """Whether a flaw rules a config out, whatever explains its values."""
    if failure.flaw.severity is not Severity.DEFECT:
        return failure.flaw.severity is Severity.PROOF and failure.output in reasons
    if failure.output == ANY_OUTPUT:
        return any(reason is not Reason.PADDING for reason in reasons.values())
    # Rounding breaks a symmetry as a bug does.
    return failure.output in reasons and reasons[failure.output] not in (*_UNUSED, Reason.ROUNDING)


def _proof(case: Disagreement, ranking: Ranking, defects: Sequence[Failure]) -> str | None:
    """A defect that makes a config wrong, however many configs share it."""
    if proof := next((each for each in defects if each.flaw.severity is Severity.PROOF), None):
        return str(proof)
    if skip := next((each for each in defects if each.flaw is ranking.flaws.skipping), None):
        users, skippers = (weight_of(ranking.with_fact(skip, holds)) for holds in (True, False))
        group = ranking.group_of(case.voter)
        with contextlib.suppress(ProbeFailed):
            if ranking.flaws.coverage.is_cut_short(group, skip.subject, is_minority=skippers < users):
                return str(skip)
    return None


def _outvoting(case: Disagreement, ranking: Ranking, unexplained: Sequence[str]) -> str | None:
    """How a config differs from a large majority, if nothing suggests that the majority has the bug."""
    if any(each.is_outvoted for each in case.answers.values()) or ranking.may_share_a_bug(case.likeliest, case.voter):
        return None
    for name in unexplained:
        if name not in case.doubtful and case.has_numbers(name) and case.answers[name].outvotes(case.voter):
            return f"{name} disagrees with most configs: {case.describe(name)}"
    return None
