"""The search that tries every config in order, and the wrapper that holds any search to a budget."""

import itertools
import math
from collections.abc import Callable, Iterable

from autotune.core.config import Config
from autotune.core.protocols import Search
from autotune.core.results import Trial

# The compile pool drains at the end of each batch, so batches are large; a bound keeps a huge space lazy.
_BATCH = 256


class Exhaustive:
    """Proposes every config in order. Unless `eager`, batches are no larger than asked, so a deadline can stop it."""

    def __init__(self, configs: Iterable[Config], allowed: Callable[[Config], bool], *, eager: bool = True) -> None:
        self._least = _BATCH if eager else 0
        self._remaining = filter(allowed, configs)

    def ask(self, count: int) -> list[Config]:
        return list(itertools.islice(self._remaining, max(count, self._least)))

    def tell(self, trial: Trial) -> None:
        pass


class Limited:
    """A search held to a budget and a deadline. The `first` configs join the first batch, and cost no budget."""

    def __init__(
        self, search: Search, budget: float, is_time_up: Callable[[], bool], first: Iterable[Config] = ()
    ) -> None:
        self._search, self._left, self._is_time_up = search, budget, is_time_up
        self._first = list(first)
        self._first_ids = {config.id for config in self._first}
        self._one_works = False
        self.is_exhausted = False  # The search ended by itself, with every allowed config tried.

    def ask(self, count: int) -> list[Config]:
        first, self._first = self._first, []
        # The deadline does not end a search that has no working config yet.
        if self._left <= 0 or (self._one_works and self._is_time_up()):
            return first
        configs: list[Config] = []
        while not configs and (proposed := self._search.ask(int(min(count, self._left)))):
            configs = [config for config in proposed if config.id not in self._first_ids]
        self.is_exhausted = not configs
        configs = configs if math.isinf(self._left) else configs[: int(self._left)]
        self._left -= len(configs)
        return first + configs

    def tell(self, trial: Trial) -> None:
        self._one_works |= trial.status == "ok"
        self._search.tell(trial)
