"""Finds what would trigger a bug in all configs but those that give one result.

A bug that depends on the config mostly needs a second block, a partly filled block, a split, an optional path,
or another size than one that was left in the code.
Configs that have such a bug agree if they divide the work alike, so their number says little.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from profiler.ballots import Context, Voter, weight_of

# Costs count coincidences, such as two unlike configs with the same wrong result. They were fitted to `trust`.
_IN_CODE = -0.5  # A number in the code fits by chance less often than any size of the call.
_WEAK = 0.5  # A trigger with no length, or with a length within one block, which is often another axis's.
_LOOSE = 1.5  # A trigger that often fits by chance, or under which configs that are exposed alike disagree.
PLAUSIBLE = _LOOSE  # A trigger that costs less may well be real.
_LEAST_CONFIGS = 3  # Some trigger sets almost any two configs apart.

Camps = Sequence[Sequence[Voter]]


class _Trigger(NamedTuple):
    exposure: Sequence[Hashable | None]  # How each config is exposed to the bug, or None where it is not.
    cost: float
    most_unlike: float = math.inf  # How many agreements between unlike exposures count as coincidences.


def trigger_costs(camps: Camps, context: Context) -> list[float]:
    """For each camp, the least cost of a trigger that spares all of it and no other config. Infinity if none does."""
    places, costs = [place for place, camp in enumerate(camps) for _ in camp], [math.inf] * len(camps)
    voters = [voter for camp in camps for voter in camp]
    can_tell = len(places) >= _LEAST_CONFIGS and len(camps) > 1
    for exposure, cost, most_unlike in _triggers(voters, context) if can_tell else ():
        pairs = set(zip(places, exposure, strict=True))
        spared = [place for place, how in pairs if how is None]
        if len(spared) == 1 and sum(place == spared[0] for place, _ in pairs) == 1:
            [camp], alike_but_differing = spared, len(pairs) > len(set(exposure))
            # A voter with a weight stands for other configs too, which agreed with it.
            weighted = sum(voter.weight > 1 for voter in voters if voter not in camps[camp])
            unlike_but_agreeing = min(len(pairs) - len(camps) + weighted, most_unlike)
            each = _LOOSE if weight_of(camps[camp]) == 1 else 1.0
            costs[camp] = min(costs[camp], cost + each * unlike_but_agreeing + _LOOSE * alike_but_differing)
    return costs


def _triggers(voters: Sequence[Voter], context: Context) -> Iterator[_Trigger]:
    blocks, sizes = [], context.sizes
    for name in voters[0].parameters:
        values = [value for voter in voters if isinstance(value := voter.config.get(name), int)]
        if len(values) < len(voters):
            continue
        if max(values) == 1 or values.count(0) > 1:  # A flag, or an amount that may be none.
            yield _Trigger([bool(value) or None for value in values], _WEAK)
        if min(values) <= 0:
            continue
        if fixed := context.fixed_sizes.get(name):
            yield _Trigger([None if value == fixed else value for value in values], _IN_CODE)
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
            most_unlike=1,  # To be off by one does not depend on how much of a block is empty.
        )
