"""A recorded space, standing in for a GPU."""

from __future__ import annotations

import csv
import gzip
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.protocols import Search
from autotune.core.results import Trial, fastest
from autotune.search.basic import Limited
from autotune.search.domain import Domain
from autotune.tuning.loop import tune
from autotune.tuning.search_plan import domain_of

_NOT_PARAMETERS = ("time_ms", "status", "compile_ms", "samples_ms")


class Recorded:
    """A runner that looks times up in a gzipped CSV: the parameters, then `time_ms`, which is empty for a failure."""

    width = 1

    def __init__(self, path: Path) -> None:
        with gzip.open(path, "rt", newline="") as file:
            rows = list(csv.DictReader(file))
        configs = [
            Config({name: _value(cell) for name, cell in row.items() if name not in _NOT_PARAMETERS}) for row in rows
        ]
        self.us = {
            c.id: float(row["time_ms"]) * 1e3 if row["time_ms"] else None for c, row in zip(configs, rows, strict=True)
        }
        self.best_us = min(us for us in self.us.values() if us is not None)
        self.configs = configs
        self._domain = domain_of(ConfigSet(configs, {}).allowed(Call((), {}, {})))

    @property
    def domain(self) -> Domain:
        """It holds no time, so searches can share it. Each gets to ask for itself what is allowed."""
        self._domain._found.clear()
        return self._domain

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        for config in configs:
            yield Trial(config=config, status="error" if self.us[config.id] is None else "ok", us=self.us[config.id])

    def finalize(self, trials: Sequence[Trial]) -> list[Trial]:
        return list(trials)

    def run(self, search: Search, budget: int, width: int = 1) -> list[Trial]:
        self.width = width
        return tune(Limited(search, budget, lambda: False), self, lambda trial: None)

    def score(self, trials: Sequence[Trial]) -> float:
        """The best possible time over the best time found."""
        return self.best_us / ((best.us if (best := fastest(trials)) else None) or math.inf)


def _value(cell: str) -> object:
    for kind in int, float:
        try:
            return kind(cell)
        except ValueError:
            continue
    return cell
