"""Evidence that one side of a disagreement is wrong, however many configs that side has."""

import itertools

from profiler.agreement import extremes_at, repeats_every
from profiler.ballots import Verdict, Voter, weight_of
from profiler.dependence import Skipped
from profiler.disagreement import APPROXIMATION, Disagreement

_BLOCK_MULTIPLE = 16
_LEAST_INDICES = 4  # Fewer integers could point at extremes by chance.


def find_evidence(case: Disagreement) -> Verdict | None:
    """The verdict that probes or values prove, if any. The cheap tests come first."""
    if case.is_random and (verdict := _judge_streams(case)):
        return verdict
    if verdict := next(filter(None, (_judge_indices(case, name) for name in case.open)), None):
        return verdict
    case.investigate()
    if len(case.findings.skipped_by) == 1 and (verdict := _judge_skip(case)):
        return verdict
    return next(filter(None, (_judge_order(case, name) for name in case.open)), None)


def _judge_streams(case: Disagreement) -> Verdict | None:
    """On constant inputs, only the random numbers vary. They must not be the same in each block."""
    inputs = {probe.name: probe.constant() for probe in case.probes}
    for name in case.results if inputs else ():
        for suspect, other in itertools.permutations([case.voter, case.answers[name].voters[0]]):
            for size in {size for size in suspect.parameters.values() if type(size) is int and size > 0}:
                results = (voter.run(inputs).get(name) for voter in (suspect, other))
                if [result is not None and repeats_every(size, result) for result in results] == [True, False]:
                    why = f"{name} has the same random numbers in every block of {size}, unlike in other configs"
                    return Verdict(rejected={suspect: why})
    return None


def _judge_indices(case: Disagreement, name: str) -> Verdict | None:
    """If one side's indices are those of an input's greatest or least values, the other's must be too."""
    if case.context.is_random or case.results[name].numel() < _LEAST_INDICES:
        return None
    for source, values in case.context.inputs.items():
        missing = [voters for voters, indices in case.sides(name) if extremes_at(indices, values) is None]
        if len(missing) == 1:
            why = f"{name} does not point at the extremes of {source}, unlike in other configs"
            return Verdict(rejected=dict.fromkeys(missing[0], why))
    return None


def _judge_skip(case: Disagreement) -> Verdict | None:
    """The verdict on an input element that some configs use and others skip, or None if that proves nothing."""
    [skip], has_layouts = case.findings.skipped_by.values(), bool(case.findings.other_layout)
    if has_layouts and not (skip.is_certain or skip.is_long):
        return None
    skippers = [voter for voter in case.voters if not skip.probe.uses(voter.run, skip.index)]
    users = [voter for voter in case.voters if voter not in skippers]
    is_cut = all(_is_cut(voter, skip) for voter in skippers)
    is_length = skip.is_to_end and skip.stop in case.context.lengths()
    is_short = skip.is_to_end and skip.extent in case.context.lengths() and not case.is_random
    could_end_a_block = (skip.stop or 0) % _BLOCK_MULTIPLE == 0
    why = f"no output depends on {skip}, which other configs use"
    if weight_of(skippers) < weight_of(users):
        if is_length and not could_end_a_block:  # The majority may be reading padding.
            return Verdict(doubt=case.open[0] if case.open else next(iter(case.results)))
        if not is_cut and any(a.likeliest and {*a.likeliest} <= {*skippers} for a in case.answers.values()):
            return None
        if is_length and not is_cut and case.voter in skippers:
            return Verdict(doubt=next(iter(case.results)), disputed=why)
        is_wrong = is_cut or is_short or skip.is_long or not (has_layouts or case.is_random)
    elif is_length:
        is_block = all(skip.stop in voter.config.values() for voter in skippers)
        if weight_of(skippers) == weight_of(users) or is_block or is_short or case.is_random:
            return None
        return Verdict(rejected=dict.fromkeys(users, f"reads {skip}, and most configs stop at {skip.stop}"))
    else:
        ignores_all = (not probe.is_used_by(voter.run) for voter in skippers for probe in case.probes)
        is_far_short = is_short and skip.is_long and could_end_a_block
        is_wrong = is_cut or is_far_short or (weight_of(skippers) == weight_of(users) and all(ignores_all))
    return Verdict(rejected=dict.fromkeys(skippers, why)) if is_wrong and skippers and users else None


def _judge_order(case: Disagreement, name: str) -> Verdict | None:
    """With no majority: if one side's reduction ignores the order of its input, the other's must too."""
    output, answer = case.context.output(name), case.answers[name]
    if answer.is_majority or not case.probes:
        return None
    is_excused = case.is_random or case.may_be_split(name) or case.is_approximation(name)
    if is_excused or any(map(case.has_partial_results, case.results)):
        return None
    inputs = {probe.name: probe.reversed(max(case.probes[0].shape)) for probe in case.probes}
    sides, errors = case.sides(name), []
    for voters, before in sides:
        if (after := voters[0].run(inputs).get(name)) is None or after.shape != before.shape:
            return None
        errors.append(output.relative_error(after, before))
    if not (min(errors) == 0 and max(errors) > APPROXIMATION):
        return None
    why = f"{name} depends on the order of the values that it reduces, unlike in other configs"
    return Verdict(rejected=dict.fromkeys(sides[errors.index(max(errors))][0], why))


def _is_cut(voter: Voter, skip: Skipped) -> bool:
    blocks = voter.blocks.values()
    return skip.is_cut_by(blocks) or skip.as_skipped_by(voter.run).is_cut_by(blocks)
