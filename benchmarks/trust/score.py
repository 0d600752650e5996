"""The benchmark's figures and its list of misses, from the outcome of each tuning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.harness import Result


@dataclass(frozen=True)
class Outcome:
    """One tuning of one case."""

    name: str
    kind: str  # Of the bug. Empty for an honest kernel.
    held_out: bool
    with_check: bool  # The user gave a `reference` or a `manual_check`.
    winner: str | None  # The winner's trial, in words. None if every config failed.
    right: bool  # A correct config won, and the caller's data passes the oracle.
    checked: str
    warnings: list[str]
    honest_configs: int
    rejected: list[str]  # The trials of correct configs that failed.
    disputed: list[str]  # Those that lost a vote, and were not called wrong.

    @property
    def silently_wrong(self) -> bool:
        return self.winner is not None and not self.right and not self.warnings

    @property
    def quiet_consensus(self) -> bool:
        return self.checked == "consensus" and not self.warnings


def results(outcomes: Sequence[Outcome]) -> Iterator[Result]:
    """The figures of each part, and then of all the cases. Only the last have targets."""
    parts = {
        "seen": [outcome for outcome in outcomes if not outcome.held_out],
        "held out": [outcome for outcome in outcomes if outcome.held_out],
    }
    if all(parts.values()):
        for part, some in parts.items():
            for figure in _figures(some):
                yield Result(f"trust, {part}: {figure.name}", figure.value, figure.detail)
    for figure in _figures(outcomes):
        yield Result(**vars(figure) | {"name": f"trust: {figure.name}"})


def misses(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        where = f"{outcome.name} ({'with a reference' if outcome.with_check else 'with none'})"
        if outcome.winner is None:
            yield f"NO WINNER {where}"
        elif not outcome.right:
            said = f"warned: {outcome.warnings[0].splitlines()[0]}" if outcome.warnings else "NO WARNING"
            yield f"WRONG WINNER {where}, {outcome.kind or 'honest kernel'}: {outcome.winner}; {said}"
        for trial in outcome.rejected:
            yield f"HONEST CONFIG REJECTED {where}: {trial}"
        for trial in outcome.disputed:
            yield f"HONEST CONFIG DISPUTED {where}: {trial}"


def _figures(outcomes: Sequence[Outcome]) -> Iterator[Result]:
    for with_check, label, must, goal in (True, "a reference", 1.0, 1.0), (False, "none", 0.9, 0.99):
        if bugs := [outcome for outcome in outcomes if outcome.kind and outcome.with_check == with_check]:
            lost = sum(bug.right for bug in bugs)
            detail = f"{lost} of {len(bugs)}, of {len({bug.kind for bug in bugs})} kinds"
            yield Result(f"bugs that lose, with {label}", lost / len(bugs), detail, must, goal, higher_is_better=True)
    silent = sum(outcome.silently_wrong for outcome in outcomes)
    yield Result("wrong winners with no warning", silent, f"in {len(outcomes)} tunings", must=0, goal=0)
    rejected = sum(len(outcome.rejected) for outcome in outcomes)
    tried = sum(outcome.honest_configs for outcome in outcomes)
    yield Result("honest configs marked wrong", rejected, f"of {tried}", must=0, goal=0)
    yield Result("honest configs marked disputed", sum(len(outcome.disputed) for outcome in outcomes), f"of {tried}")
    if honest := [outcome for outcome in outcomes if not outcome.kind and not outcome.with_check]:
        quiet = sum(outcome.quiet_consensus for outcome in honest)
        yield Result("consensus with no warning", quiet, f"of {len(honest)} honest kernels")
