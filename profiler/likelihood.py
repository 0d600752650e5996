"""Scores groups of agreeing configs by how likely each is to be right. A score is a guess, and no evidence.

The weights were fitted to the seen cases of the benchmark `trust`.
"""

import contextlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from profiler.ballots import Answer, Context, Voter, grouped, weight_of
from profiler.dependence import ProbeFailed, Run
from profiler.symmetry import Order, orders_for, symmetries
from profiler.triggers import Camps, trigger_costs

_ALL_VOTES = 4.6
_BEST_TRIGGER = 3.0  # Less its cost.
_FLAW = 2.2
_ODDS = 3  # A trigger counts for nothing against a majority that is this many times as large.
_MOST_PROBED = 8


class Ranking:
    """The scores of the groups of configs that agree on every output. `answers` are from a count of all configs."""

    def __init__(self, voters: Sequence[Voter], answers: Mapping[str, Answer], context: Context) -> None:
        self._camps: dict[str, dict[Voter, int]] = {}
        for name, answer in answers.items():  # Random values agree if they have the same distribution.
            camps = [*answer.camps, *([answer.voters] if context.is_random else ())]
            self._camps[name] = {voter: place for place, camp in enumerate(camps) for voter in camp}
        groups = grouped(voters, self._camps.values())
        self._groups = {voter: place for place, group in enumerate(groups) for voter in group}
        self._flaws = _flaws(groups, context) if len(groups) > 1 else [0]
        self._costs = trigger_costs(groups, context.sizes)
        self._scores = [score - _FLAW * self._flaws[place] for place, score in enumerate(scores(groups, context))]

    def likeliest(self, voters: Iterable[Voter]) -> Voter | None:
        """A config of the best group among these, or None if several are level."""
        members = list({self._groups[voter]: voter for voter in voters}.values())
        return None if (place := best(list(map(self.score, members)))) is None else members[place]

    def score(self, voter: Voter) -> float:
        return self._scores[self._groups[voter]]

    def flaws(self, voter: Voter) -> int:
        return self._flaws[self._groups[voter]]

    def more_flawed_than(self, voter: Voter) -> list[Voter]:
        return [other for other in self._groups if self.flaws(other) > self.flaws(voter)]

    def trigger_cost(self, voter: Voter) -> float:
        return self._costs[self._groups[voter]]

    def differences(self, voter: Voter, other: Voter) -> set[str]:
        """The outputs on which two configs disagree."""
        return {name for name, places in self._camps.items() if places.get(voter) != places.get(other)}


def scores(groups: Camps, context: Context) -> list[float]:
    """What each group gets for its share of the votes, and for a trigger that would explain a bug in the others."""
    weights = list(map(weight_of, groups))
    majority = max(weights) if 2 * max(weights) > sum(weights) else 0
    return [
        _ALL_VOTES * weight / sum(weights) + max(0.0, _BEST_TRIGGER - cost) * (majority < _ODDS * weight)
        for weight, cost in zip(weights, trigger_costs(groups, context.sizes), strict=True)
    ]


def best(scored: Sequence[float]) -> int | None:
    """The place of the highest score, or None if several are level."""
    top = [place for place, score in enumerate(scored) if math.isclose(score, max(scored))]
    return top[0] if len(top) == 1 else None


def _flaws(groups: Camps, context: Context) -> list[int]:
    """For each group, the kinds of property of which another group has all of its own, and more."""
    found: dict[Voter, Sequence[set[Hashable]]] = {}
    orders = list(orders_for(context))
    with contextlib.suppress(ProbeFailed):
        for first, *_ in sorted(groups, key=weight_of, reverse=True)[:_MOST_PROBED] if context.movable() else ():
            found[first] = _properties(first.run, orders, context)
    flaws = {
        voter: sum(any(each < theirs[kind] for theirs in found.values()) for kind, each in enumerate(ours))
        for voter, ours in found.items()
    }
    return [flaws.get(first, max(flaws.values(), default=0)) for first, *_ in groups]  # Not to be probed is no gain.


def _properties(run: Run, orders: Sequence[Order], context: Context) -> Sequence[set[Hashable]]:
    of_values, of_totals = symmetries(run, orders, context)
    return of_values, {*of_values, *(("total", each) for each in of_totals)}, _within_bounds(run, context)


def _within_bounds(run: Run, context: Context) -> set[Hashable]:
    """The outputs that do not depend on the memory after an input."""
    plain = {name: result.clone() for name, result in run(context.movable()).items()}
    with context.filling_margins():
        results = run(context.movable())
    return {name for name, value in results.items() if context.output(name).is_close(value, plain.get(name, value))}
