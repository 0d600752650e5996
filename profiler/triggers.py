"""Chooses among configs' results by what would trigger a bug in the others. This is a likelihood, and no evidence.

A bug that depends on the config mostly needs a second block, a partly filled block, a split or an optional path.
Configs that have such a bug agree only if they divide the work alike, however many of them there are.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from profiler.ballots import Voter, weight_of

# Costs count coincidences. They were fitted to the benchmark `trust`.
_NO_TRIGGER = 2.5  # The commonest result is right, and nothing says why the others are wrong.
_SHORT_LENGTH = 0.5  # A length within one block is often that of another axis.
_PRODUCT = 2.0  # There are many pairs of parameters, so one may fit by chance.
_MINORITY = 1.0
_ODDS = 3  # No trigger overturns a majority that is this many times as large.


class Trigger(NamedTuple):
    """How each config is exposed to a possible bug, or None where it is not. Configs exposed alike err alike."""

    exposure: Sequence[Hashable | None]
    cost: float = 0.0


def likeliest(camps: Sequence[Sequence[Voter]], sizes: Collection[int]) -> int | None:
    """The index of the camp that takes the fewest coincidences to be the right one, or None if camps are level."""
    voters = [voter for camp in camps for voter in camp]
    places = [place for place, camp in enumerate(camps) for _ in camp]
    weights = [weight_of(camp) for camp in camps]
    most = max(weights)
    costs = [_NO_TRIGGER if weight == most else math.inf for weight in weights]
    for exposure, cost in _triggers(voters, sizes):
        spared = {place for place, how in zip(places, exposure, strict=True) if how is None}
        exposed = {(place, how) for place, how in zip(places, exposure, strict=True) if how is not None}
        if len(spared) != 1 or any(place in spared for place, _ in exposed):
            continue
        [place], unlike_but_agreeing = spared, len(exposed) - (len(camps) - 1)
        if most < _ODDS * weights[place] or 2 * most <= sum(weights):
            costs[place] = min(costs[place], cost + unlike_but_agreeing + _MINORITY * (weights[place] < most))
    ranks = [(cost, -weight) for cost, weight in zip(costs, weights, strict=True)]
    return ranks.index(min(ranks)) if ranks.count(min(ranks)) == 1 else None


def _triggers(voters: Sequence[Voter], sizes: Collection[int]) -> Iterator[Trigger]:
    columns = {name: [voter.config.get(name) for voter in voters] for name in voters[0].parameters}
    counts = []
    for name, values in columns.items():
        if all(type(value) is bool for value in values):
            yield Trigger([value or None for value in values], _SHORT_LENGTH)
        elif all(type(value) is int and value > 0 for value in values):
            counts.append(values)
            if "split" in name.lower():
                yield Trigger([None if value == 1 else value for value in values], _SHORT_LENGTH)
            elif min(values) > 1:
                yield from (Trigger([None if value >= size else value for value in values]) for size in sizes)
            yield from _partly_filled(values, sizes, 0.0)
    for first, second in itertools.combinations(counts, 2):
        yield from _partly_filled([a * b for a, b in zip(first, second, strict=True)], sizes, _PRODUCT)


def _partly_filled(blocks: Sequence[int], sizes: Collection[int], cost: float) -> Iterator[Trigger]:
    for size in sizes:
        yield Trigger([-size % block or None for block in blocks], cost + _SHORT_LENGTH * (size <= max(blocks)))
