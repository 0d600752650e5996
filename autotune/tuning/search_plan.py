"""Which search a tuning gets, and what that starts from."""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterable

from autotune.core.config import config_id
from autotune.core.config_set import ConfigView
from autotune.core.entry import Entry, Key, Record
from autotune.core.fingerprint import Json
from autotune.core.options import Options
from autotune.core.protocols import Search
from autotune.search.basic import Exhaustive, Limited
from autotune.search.bayesian import BayesianSearch, History
from autotune.search.domain import Domain, in_random_order
from autotune.tuning.cache_policy import Prior

_NEIGHBOURS = 12
_UNLIKE = 2.0  # The distance for another device, dtype or flag: as much as a size four times as large.


def strategy_for(options: Options, allowed: ConfigView, budget: float) -> str:
    if options.strategy != "auto":
        return options.strategy
    fits = math.isinf(budget) or sum(1 for _ in itertools.islice(allowed, int(budget) + 1)) <= budget
    return "exhaustive" if fits else "model"


def plan(
    strategy: str, options: Options, allowed: ConfigView, prior: Prior, hints: Callable[[], list[History]]
) -> Limited:
    deadline = time.perf_counter() + prior.seconds_left
    search: Search
    if strategy == "model":
        search = BayesianSearch(domain_of(allowed), options.seed, history(prior.records), hints())
    else:
        configs = allowed if strategy == "exhaustive" else in_random_order(domain_of(allowed), options.seed)
        search = Exhaustive(configs, prior.is_untried, eager=options.max_seconds is None)
    again = filter(prior.needs_trial, prior.tried())
    return Limited(search, prior.budget_left, lambda: time.perf_counter() >= deadline, first=again)


def domain_of(allowed: ConfigView) -> Domain:
    return Domain(allowed.parts(), lambda encoded: allowed.find(encoded, config_id(encoded)))


def hints_for(key: Key, neighbours: Iterable[Entry]) -> list[History]:
    """The trials of the nearest entries, nearest first."""
    nearest = heapq.nsmallest(_NEIGHBOURS, neighbours, key=lambda entry: (distance(key, entry.key), entry.key.id))
    return [history(entry.records) for entry in nearest]


def history(records: Iterable[Record]) -> History:
    return [(record.config, record.us if record.status == "ok" else None) for record in records]


def distance(ours: Key, theirs: Key) -> float:
    paths = sorted({*ours.signature, *theirs.signature})
    apart = sum(_apart(ours.signature.get(path), theirs.signature.get(path)) for path in paths)
    return apart + _UNLIKE * (ours.device != theirs.device) + 0.1 * (ours.compiler != theirs.compiler)


def _apart(first: Json, second: Json) -> float:
    if (one := _size(first)) and (other := _size(second)):
        return abs(math.log2(one) - math.log2(other))
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return sum(map(_apart, first, second))
    return 0.0 if first == second else _UNLIKE


def _size(value: Json) -> float | None:
    if isinstance(value, str) and value[:1] == ">" and value[1:].isdecimal():  # The bucket beyond the last edge.
        return 2 * int(value[1:]) + 1
    return max(value, 0.5) if type(value) is int and value >= 0 else None
