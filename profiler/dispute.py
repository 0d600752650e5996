"""The verdict on a config that disagrees with the answer.

1. Evidence makes either side wrong, however many configs it has.
2. A config that differs from a majority is wrong, unless something explains the difference or suggests a shared bug.
3. To win, a config needs more than not to be wrong: its values must show why they differ from the likeliest.
"""

import math

from profiler.agreement import same_distribution
from profiler.ballots import Answer, Verdict, weight_of
from profiler.dependence import ProbeFailed
from profiler.disagreement import Disagreement
from profiler.evidence import find_evidence
from profiler.signs import find_sign

_TIES = 0.1  # The share of elements that may differ entirely, if noise in the inputs moves the differences.


def decide(case: Disagreement) -> Verdict:
    try:
        if verdict := find_evidence(case):
            return verdict
    except ProbeFailed:
        case.stop_probing()
    finally:
        for probe in case.probes:
            probe.forget_all_but(case.runs[1])
    if verdict := find_sign(case, in_answer=True):
        return verdict
    # An answer that ignores input which this config uses proves nothing, though that input may be padding.
    skip = case.findings.skipped_by.get(case.runs[1])
    # To update more of an argument in place may be an overrun, unless the update ends at a length in the call.
    skips_input = skip is not None and (skip.probe.name in case.context.inputs or skip.extent in case.context.lengths())
    for name in case.open:
        answer = case.answers[name]
        if answer.is_majority and not case.is_other_layout(name) and not case.is_approximation(name):
            why = f"{name} disagrees with most configs: {_details(case, name)}"
            is_narrow = 2 * weight_of(answer.voters) <= sum(map(weight_of, answer.camps))
            is_weak = is_narrow or (case.is_random and not answer.is_close)
            if not answer.outnumbers(answer.camp_of(case.voter)) or skips_input or is_weak:
                return Verdict(doubt=name, disputed=why)
            return Verdict(rejected={case.voter: why})
    return doubt(case)


def doubt(case: Disagreement) -> Verdict:
    """The verdict on a config that is not shown to be wrong."""
    can_win_instead = set(case.voters).intersection(*(a.voters for a in case.answers.values() if a.leads))
    steady = (name for name in case.results if name in case.open or name not in case.unexplained)
    divided = (name for name in steady if name not in case.findings.responsive or case.findings.other_layout)
    partial = list(filter(case.has_partial_results, divided))
    for name in case.unexplained if can_win_instead else ():
        is_excused = name in partial or (bool(partial) and not case.is_invariant(name))
        if not is_excused and _is_disputed(case, name):
            usual = "commonest" if case.answers[name].is_majority else "likeliest"
            return Verdict(doubt=name, disputed=f"{name} differs from the {usual} result: {_details(case, name)}")
    sign = find_sign(case, in_answer=False)
    return sign.on(case.voter) if sign else Verdict(doubt=next(iter(case.unexplained or case.results)))


def _is_disputed(case: Disagreement, name: str) -> bool:
    output, result, answer = case.context.output(name), case.results[name], case.answers[name]
    if not case.is_suspect(name):
        return False
    # A small error from integers, or one that noise does not move, is another formula's. A block chooses none.
    is_steady = name in case.open if case.probes else answer.is_close and not output.is_from_floats
    is_flawed = case.voter in answer.flawed and not case.is_approximation(name)
    is_biased = is_steady and (is_flawed or _differs_only_in_blocks(case, answer))
    if output.is_near(result, answer.value) and not is_biased:
        return False
    if case.context.is_random and same_distribution(result, answer.value):
        return False
    if name not in case.open:
        wrong = min(int(output.errors(result, answer.value).count_nonzero()), case.untied.get(name, math.inf))
        may_be_ties = not (result.is_floating_point() or answer.is_majority)  # Equal rows stay equal under noise.
        return not may_be_ties and wrong > _TIES * output.written_values(answer.value).numel()
    if not case.probes:
        return case.has_one_value_a_row(name) or not (case.is_reduced(name) and case.is_repeatable)
    skip = case.findings.skipped_by.get(case.voter.run)
    return bool(skip and skip.is_certain) or not case.may_be_split(name)


def _differs_only_in_blocks(case: Disagreement, answer: Answer) -> bool:
    others = {name: repr(value) for name, value in case.voter.parameters.items() if name not in case.voter.blocks}
    return all(any(repr(v.config.get(name)) == value for v in answer.voters) for name, value in others.items())


def _details(case: Disagreement, name: str) -> str:
    return case.context.output(name).describe(case.results[name], case.answers[name].value)
