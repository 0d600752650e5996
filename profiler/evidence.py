"""Evidence that one side of a disagreement is wrong, however many configs that side has."""

from profiler.agreement import extremes_at, repeats_every
from profiler.ballots import Basis, Verdict, Voter, weight_of
from profiler.dependence import Skipped
from profiler.disagreement import Disagreement

_BLOCK_MULTIPLE = 16
_LEAST_INDICES = 4  # Fewer integers could point at extremes by chance.


def find_evidence(case: Disagreement) -> Verdict | None:
    """The verdict that probes or values prove, if any. The cheap tests come first."""
    if case.is_random and (verdict := _judge_streams(case)):
        return verdict
    if verdict := next(filter(None, (_judge_indices(case, name) for name in case.open)), None):
        return verdict
    case.investigate()
    return _judge_skip(case) if len(case.findings.skipped_by) == 1 else None


def _judge_streams(case: Disagreement) -> Verdict | None:
    """On constant inputs, only the random numbers vary. They must not be the same in each block."""
    inputs = {probe.name: probe.constant() for probe in case.probes}

    def repeats(voter: Voter, name: str, size: int) -> bool:
        return (result := voter.run(inputs).get(name)) is not None and repeats_every(size, result)

    for name in case.results if inputs else ():
        answer = case.answers[name]
        for suspect in case.voter, answer.voters[0]:
            for size in set(suspect.sizes.values()):
                others = (camp[0] for camp in [[case.voter], *answer.camps])
                if repeats(suspect, name, size) and not all(repeats(other, name, size) for other in others):
                    why = f"{name} has the same random numbers in every block of {size}, unlike in other configs"
                    return Verdict(rejected={suspect: why}, basis=Basis.EVIDENCE)
    return None


def _judge_indices(case: Disagreement, name: str) -> Verdict | None:
    """If one side's indices are those of an input's greatest or least values, the other's must be too."""
    if case.context.is_random or case.results[name].numel() < _LEAST_INDICES:
        return None
    for source, values in case.context.inputs.items():
        missing = [voters for voters, indices in case.sides(name) if extremes_at(indices, values) is None]
        if len(missing) == 1:
            why = f"{name} does not point at the extremes of {source}, unlike in other configs"
            return Verdict(rejected=dict.fromkeys(missing[0], why), basis=Basis.EVIDENCE)
    return None


def _judge_skip(case: Disagreement) -> Verdict | None:
    """The verdict on an input element that some configs use and others skip, or None if that proves nothing."""
    [skip], has_layouts = case.findings.skipped_by.values(), bool(case.findings.other_layout)
    if has_layouts and not (skip.is_certain or skip.is_long):
        return None
    skippers = [voter for voter in case.voters if not skip.probe.uses(voter.run, skip.index)]
    users = [voter for voter in case.voters if voter not in skippers]
    margin = weight_of(skippers) - weight_of(users)
    is_cut = all(_is_cut(voter, skip) for voter in skippers)
    is_short = skip.is_to_end and skip.extent in case.context.lengths() and not case.is_random
    could_end_a_block = (skip.stop or 0) % _BLOCK_MULTIPLE == 0
    if skip.is_to_end and skip.stop in case.context.lengths():  # What they skip may be padding.
        if margin < 0 and not could_end_a_block and not any(case.voter in a.flawed for a in case.answers.values()):
            return Verdict(doubt=next(iter(case.open or case.results)))
        is_block = all(skip.stop in voter.config.values() for voter in skippers)
        if margin > 0 and skip.is_long and not (is_block or is_short or case.is_random):
            why = f"reads {skip}, and most configs stop at {skip.stop}"
            return Verdict(rejected=dict.fromkeys(users, why), basis=Basis.EVIDENCE)
        is_wrong = margin < 0 and is_cut
    elif margin < 0:
        is_likeliest = any(answer.likeliest in skippers for answer in case.answers.values())
        is_wrong = is_cut or (not is_likeliest and (is_short or skip.is_long or not (has_layouts or case.is_random)))
    else:
        ignores_all = (not probe.is_used_by(voter.run) for voter in skippers for probe in case.probes)
        is_wrong = is_cut or (is_short and skip.is_long and could_end_a_block) or (not margin and all(ignores_all))
    why = f"no output depends on {skip}, which other configs use"
    verdict = Verdict(rejected=dict.fromkeys(skippers, why), basis=Basis.EVIDENCE)
    return verdict if is_wrong and skippers and users else None


def _is_cut(voter: Voter, skip: Skipped) -> bool:
    blocks = voter.blocks.values()
    return skip.is_cut_by(blocks) or skip.as_skipped_by(voter.run).is_cut_by(blocks)
