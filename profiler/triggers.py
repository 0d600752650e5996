"""Ranks configs' results by what would trigger a bug in the others. This gives a likelihood, and no evidence.

A bug that depends on the config mostly needs a second block, a partly filled block, a split or an optional path.
Configs that have such a bug agree if they divide the work alike, so their number says little.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from profiler.ballots import Voter, weight_of

# Costs count coincidences, such as two unlike configs with the same wrong result. They were fitted to `trust`.
_WEAK = 0.5  # A trigger with no length, or with a length within one block, which is often another axis's.
_LOOSE = 1.5  # A trigger that often fits by chance, or under which configs that are exposed alike disagree.
_MINORITY = 1.0
_NO_TRIGGER = 2.5  # The commonest result is right, and nothing says why the others are wrong.
_ODDS = 3  # A trigger does not outweigh a majority that is this many times as large.
_LEAST_CONFIGS = 3  # Some trigger sets almost any two configs apart.

Camps = Sequence[Sequence[Voter]]


class _Trigger(NamedTuple):
    exposure: Sequence[Hashable | None]  # How each config is exposed to the bug, or None where it is not.
    cost: float


class Ranking(NamedTuple):
    """Indices of camps."""

    likeliest: int | None  # None if several are level.
    plausible: set[int]  # A trigger explains why each other camp agrees on a wrong result.


def rank(camps: Camps, sizes: Collection[int], losers: Camps = ()) -> Ranking:
    """Rank camps of agreeing configs by the coincidences that it takes for each to be right. No loser is."""
    weights = [weight_of(camp) for camp in camps]
    most = max(weights)
    costs = [_NO_TRIGGER if weight == most else math.inf for weight in weights]
    plausible = set()
    for camp, cost, is_complete in _explanations([*camps, *losers], sizes) if len(camps) > 1 else ():
        if camp >= len(camps):
            continue
        plausible |= {camp} if is_complete else set()
        is_outnumbered = most >= _ODDS * weights[camp] and 2 * most > sum(weights)
        costs[camp] = min(costs[camp], cost + (_NO_TRIGGER if is_outnumbered else _MINORITY * (weights[camp] < most)))
    order = [(cost, -weight) for cost, weight in zip(costs, weights, strict=True)]
    likeliest = order.index(min(order)) if order.count(min(order)) == 1 else None
    return Ranking(likeliest, plausible)


def _explanations(camps: Camps, sizes: Collection[int]) -> Iterator[tuple[int, float, bool]]:
    """For each trigger that spares one whole camp and no other config: the camp, the cost, and if it is plausible."""
    places = [place for place, camp in enumerate(camps) for _ in camp]
    if len(places) < _LEAST_CONFIGS:
        return
    for exposure, cost in _triggers([voter for camp in camps for voter in camp], sizes):
        pairs = set(zip(places, exposure, strict=True))
        spared = [place for place, how in pairs if how is None]
        if len(spared) == 1 and sum(place == spared[0] for place, _ in pairs) == 1:
            [camp], alike_but_differing = spared, len(pairs) > len(set(exposure))
            # A voter with a weight stands for other configs too, which agreed with it.
            weighted = sum(voter.weight > 1 for others in camps if others is not camps[camp] for voter in others)
            unlike_but_agreeing = len(pairs) - len(camps) + weighted
            each = _LOOSE if weight_of(camps[camp]) == 1 else 1.0
            yield camp, cost + each * unlike_but_agreeing + _LOOSE * alike_but_differing, not unlike_but_agreeing


def _triggers(voters: Sequence[Voter], sizes: Collection[int]) -> Iterator[_Trigger]:
    blocks = []
    for name in voters[0].parameters:
        values = [value for voter in voters if isinstance(value := voter.config.get(name), int)]
        if len(values) < len(voters):
            continue
        if max(values) == 1 or values.count(0) > 1:  # A flag, or an amount that may be none.
            yield _Trigger([bool(value) or None for value in values], _WEAK)
        if min(values) <= 0:
            continue
        if "split" in name.lower():
            yield _Trigger([None if value == 1 else value for value in values], _WEAK)
        else:  # A parameter that may be 1 more often counts blocks than measures one.
            cost = _LOOSE * (min(values) == 1)
            yield from (_Trigger([value if value < size else None for value in values], cost) for size in sizes)
        yield from _partly_filled(values, sizes, 0.0)
        blocks.append(values)
    for first, second in itertools.combinations(blocks, 2):
        yield from _partly_filled([a * b for a, b in zip(first, second, strict=True)], sizes, _LOOSE)


def _partly_filled(blocks: Sequence[int], sizes: Collection[int], cost: float) -> Iterator[_Trigger]:
    for size in sizes:
        yield _Trigger(
            [-size % block or None for block in blocks],
            cost + (_LOOSE if size <= min(blocks) else _WEAK * (size <= max(blocks))),
        )
