"""Try everything, in the order given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from autotune.config import Config
from autotune.results import Trial

# The compile pool drains at the end of each batch, so batches are large; a bound keeps a huge space lazy.
_BATCH = 256


class Exhaustive:
    def __init__(self, configs: Iterable[Config], allowed: Callable[[Config], bool]) -> None:
        self._remaining = filter(allowed, configs)

    def ask(self, count: int) -> list[Config]:
        return list(itertools.islice(self._remaining, max(count, _BATCH)))

    def tell(self, trial: Trial) -> None:
        pass
