"""A search that starts with predicted configs."""

import itertools
from collections.abc import Callable, Iterable

from autotune.core.config import Config
from autotune.core.protocols import Search
from autotune.core.results import Trial

_LEAST = 3


class Opening:
    """Proposes the first few `configs` as one batch. Then `search_after`, given their trials, makes the real search."""

    def __init__(self, configs: Iterable[Config], search_after: Callable[[list[Trial]], Search]) -> None:
        self._configs, self._search_after = iter(configs), search_after
        self._trials: list[Trial] = []
        self._search: Search | None = None

    def ask(self, count: int) -> list[Config]:
        batch = {config.id: config for config in itertools.islice(self._configs, max(count, _LEAST))}
        self._configs = iter(())
        if batch:
            return list(batch.values())
        self._search = self._search or self._search_after(self._trials)
        return self._search.ask(count)

    def tell(self, trial: Trial) -> None:
        if self._search is None:
            self._trials.append(trial)
        else:
            self._search.tell(trial)
