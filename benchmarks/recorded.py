"""A recorded space, standing in for a GPU."""

from __future__ import annotations

import csv
import gzip
import itertools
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
    """A runner that looks times up in a gzipped CSV: the parameters, then `time_ms`, which is empty for a failure.

    A trial has its `compile_s`, from the column `compile_ms`, only if `reports_compile_s`.
    """

    width = 1
    reports_compile_s = False

    def __init__(self, path: Path) -> None:
        with gzip.open(path, "rt", newline="") as file:
            rows = list(csv.DictReader(file))
        configs = [
            Config({name: _value(cell) for name, cell in row.items() if name not in _NOT_PARAMETERS}) for row in rows
        ]
        self.us = {
            c.id: float(row["time_ms"]) * 1e3 if row["time_ms"] else None for c, row in zip(configs, rows, strict=True)
        }
        self.compile_s = {c.id: float(row.get("compile_ms") or 0) / 1e3 for c, row in zip(configs, rows, strict=True)}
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
            us, compile_s = self.us[config.id], self.compile_s[config.id] if self.reports_compile_s else None
            yield Trial(config=config, status="error" if us is None else "ok", us=us, compile_s=compile_s)

    def finalize(self, trials: Sequence[Trial]) -> list[Trial]:
        return list(trials)

    def run(self, search: Search, budget: int, width: int = 1, *, reports_compile_s: bool = False) -> list[Trial]:
        self.width, self.reports_compile_s = width, reports_compile_s
        return tune(Limited(search, budget, lambda: False), self, lambda trial: None)

    def within(self, trials: Sequence[Trial], seconds: float) -> list[Trial]:
        """The first trials, as many as compile in `seconds` on one core."""
        totals = itertools.accumulate(self.compile_s[trial.config.id] for trial in trials)
        return [trial for trial, total in zip(trials, totals, strict=True) if total <= seconds]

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
