"""The runner for a source file. There is only one file, so it tries one config at a time."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from autotune.base import log
from autotune.core.config import Config
from autotune.core.faults import CRASH_LIMIT
from autotune.core.protocols import RunResult
from autotune.core.results import Checked, Trial, fastest
from autotune.source.backup import FileGuard
from autotune.source.recipe import Recipe, StepFailed
from autotune.source.rewrite import Header
from autotune.store.journal import Journal

_FINALISTS, _RUNS_PER_ROUND = 3, 2


class SourceRunner:
    width = 1

    def __init__(self, header: Header, guard: FileGuard, recipe: Recipe, journal: Journal) -> None:
        self._header, self._guard, self._recipe, self._journal = header, guard, recipe, journal
        self._built: Config | None = None

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        for config in configs:
            if self._journal.recovered.crashes[config.id] >= CRASH_LIMIT:
                yield Trial(config=config, status="fault", message="earlier runs died while they were trying this")
            else:
                yield self._try(config, [], runs=1)

    def finalize(self, trials: Sequence[Trial]) -> RunResult:
        """Measure the best configs again until the leader has been remeasured, so that a lucky first run cannot win."""
        standing = {trial.config.id: trial for trial in trials}
        confirmed: set[str] = set()
        while (leader := fastest(standing.values())) and leader.config.id not in confirmed:
            passed = sorted((each for each in standing.values() if each.status == "ok"), key=_cost)
            finalists = [each for each in passed[:_FINALISTS] if each.config.id not in confirmed]
            log.info(f"running again: {'; '.join(str(each.config) for each in finalists)}")
            figures = {each.config.id: [_figure(each)] for each in finalists}
            # Forwards and then backwards, so that a drift in the machine's speed affects all configs alike.
            for config in (each.config for each in [*finalists, *reversed(finalists)]):
                if standing[config.id].status == "ok":
                    standing[config.id] = trial = self._try(config, figures[config.id], _RUNS_PER_ROUND)
                    self._journal.paused(config)
                    if trial.status != "ok":
                        log.info(describe(trial))
            confirmed |= figures.keys()
        return RunResult(list(standing.values()), leader.config.id if leader else None)

    def _try(self, config: Config, figures: list[float], runs: int) -> Trial:
        """Build, check and run a config. Adds the results to `figures`, and returns the trial for all of `figures`."""
        self._journal.started(config)
        try:
            if config is not self._built:
                self._built = None
                self._guard.write(self._header.content(config))
                self._unless_edited(self._recipe.build)
                self._built = config
            self._unless_edited(self._recipe.check)
            for _ in range(runs):
                self._unless_edited(lambda: figures.append(self._recipe.run()))
        except StepFailed as failure:
            return Trial(config=config, status=failure.status, message=str(failure))
        checked: Checked = "none" if self._recipe.check_command is None else "manual"
        median = statistics.median(figures)
        if self._recipe.metric is not None:
            return Trial(config=config, status="ok", metric=median, maximize=self._recipe.maximize, checked=checked)
        spread = sorted(figures)[-2] - sorted(figures)[1] if len(figures) >= 5 else None
        return Trial(config=config, status="ok", us=median, spread_us=spread, checked=checked)

    def _unless_edited(self, step: Callable[[], None]) -> None:
        """Run a step, and raise if the file was edited meanwhile, since the result would not be the config's."""
        try:
            step()
        finally:
            self._guard.require_unedited()


def describe(trial: Trial) -> str:
    if trial.status != "ok":
        return f"{trial.config}: {trial.status}: " + trial.message.replace("\n", "\n    ")
    return f"{trial.config}: " + (f"{_figure(trial) / 1e3:.1f} ms" if trial.metric is None else f"{trial.metric:.10g}")


def _cost(trial: Trial) -> float:
    return trial.cost or 0.0


def _figure(trial: Trial) -> float:
    return _cost(trial) if trial.metric is None else trial.metric
