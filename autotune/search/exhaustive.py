"""Try everything, in the order given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from autotune.config import Config
from autotune.results import Trial

# The compile pool drains at the end of each batch, so batches are large; a bound keeps a huge space lazy.
_BATCH = 256


class Exhaustive:
    """Unless `eager`, it proposes no more than it is asked for, so that a deadline can end it."""

    def __init__(self, configs: Iterable[Config], allowed: Callable[[Config], bool], *, eager: bool = True) -> None:
        self._least = _BATCH if eager else 0
        self._remaining = filter(allowed, configs)

    def ask(self, count: int) -> list[Config]:
        return list(itertools.islice(self._remaining, max(count, self._least)))

    def tell(self, trial: Trial) -> None:
        pass
