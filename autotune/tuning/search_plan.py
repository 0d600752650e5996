"""Chooses the search for a tuning, and gives it the earlier trials to start from."""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterable

from autotune.core.config import Config
from autotune.core.config_set import ConfigView
from autotune.core.entry import Entry, Key, Record, distance
from autotune.core.options import Options
from autotune.core.protocols import Search
from autotune.core.results import Trial
from autotune.search.basic import Exhaustive, Limited
from autotune.search.bayesian import BayesianSearch, History
from autotune.search.domain import domain_of, in_random_order
from autotune.search.opening import Opening
from autotune.tuning.cache_policy import ResumePlan

_NEIGHBOURS = 12


def strategy_for(options: Options, allowed: ConfigView, budget: float) -> str:
    if options.strategy != "auto":
        return options.strategy
    fits = math.isinf(budget) or sum(1 for _ in itertools.islice(allowed, int(budget) + 1)) <= budget
    return "exhaustive" if fits else "model"


def search_for(
    strategy: str,
    options: Options,
    allowed: ConfigView,
    resume: ResumePlan,
    hints: Callable[[], list[History]],
    predicted: Iterable[Config] = (),
) -> Limited:
    deadline = time.perf_counter() + resume.seconds_left
    search: Search
    if strategy == "model":

        def after(opened: list[Trial]) -> Search:
            known = history([*resume.records, *map(resume.record, opened)])
            return BayesianSearch(domain_of(allowed), options.seed, known, hints())

        search = Opening(filter(resume.is_untried, () if resume.cached.records else predicted), after)
    else:
        configs = allowed if strategy == "exhaustive" else in_random_order(domain_of(allowed), options.seed)
        search = Exhaustive(configs, resume.is_untried, eager=options.max_seconds is None)
    # Reports measure the gain by the baseline, which a search may pass over. A budget of the user's is not spent on it.
    wants_baseline = strategy != "exhaustive" and options.budget is None and resume.budget_left > 0
    baseline = list(filter(resume.is_untried, itertools.islice(allowed, int(wants_baseline))))
    is_time_up = lambda: time.perf_counter() >= deadline
    return Limited(search, resume.budget_left - len(baseline), is_time_up, first=baseline + resume.to_repeat())


def hints_for(key: Key, neighbours: Iterable[Entry]) -> list[History]:
    """The trials of the nearest entries, nearest first."""
    nearest = heapq.nsmallest(_NEIGHBOURS, neighbours, key=lambda entry: (distance(key, entry.key), entry.key.id))
    return [history(entry.records) for entry in nearest]


def history(records: Iterable[Record]) -> History:
    return [(record.config, record.us if record.status == "ok" else None) for record in records]
