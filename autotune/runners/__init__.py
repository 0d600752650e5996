"""Where candidates run. Only configs go in, and only trials come out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from autotune.config import Config
from autotune.results import Trial


class Runner(Protocol):
    @property
    def width(self) -> int:
        """How many configs it can compile at once."""

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        """One trial for each config, as each ends. A config that cannot beat `cutoff` µs may be timed roughly."""

    def settle(self, trials: Sequence[Trial]) -> list[Trial]:
        """The same trials, final: time the best again, recheck and vote. This may overturn an `ok`.

        Some may have been made by another runner, in a process that is gone.
        """
