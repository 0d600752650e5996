"""A search held to a budget and a deadline."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from autotune.config import Config
from autotune.results import Trial
from autotune.search import Search


class Limited:
    """`first` are configs to try again, which come with the first batch and are not counted."""

    def __init__(
        self, search: Search, budget: float, is_time_up: Callable[[], bool], first: Iterable[Config] = ()
    ) -> None:
        self._search, self._left, self._is_time_up = search, budget, is_time_up
        self._first = list(first)
        self._one_works = False
        self.is_exhausted = False  # The search ended by itself, with every allowed config tried.

    def ask(self, count: int) -> list[Config]:
        first, self._first = self._first, []
        # Time does not end a search that has nothing to launch yet.
        if self._left <= 0 or (self._one_works and self._is_time_up()):
            return first
        configs = self._search.ask(int(min(count, self._left)))
        self.is_exhausted = not configs
        configs = configs if math.isinf(self._left) else configs[: int(self._left)]
        self._left -= len(configs)
        return first + configs

    def tell(self, trial: Trial) -> None:
        self._one_works |= trial.status == "ok"
        self._search.tell(trial)
