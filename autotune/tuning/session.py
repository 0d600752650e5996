"""One tuning of one signature: puts a search, a runner and the journal together, and runs the loop."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.base import log
from autotune.base.progress import ProgressBar
from autotune.core.config import Config
from autotune.core.entry import Entry
from autotune.core.protocols import Observer, Runner, RunResult, Stage, progress_listeners
from autotune.core.results import Trial
from autotune.search.basic import Exhaustive, Limited
from autotune.store.journal import Journal
from autotune.tuning import recovery
from autotune.tuning.cache_policy import ResumePlan
from autotune.tuning.loop import tune
from autotune.tuning.predictions import opening
from autotune.tuning.request import Request
from autotune.tuning.search_plan import hints_for, search_for, strategy_for


@dataclass(frozen=True)
class Outcome:
    result: RunResult
    entry: Entry
    seconds: float


def measure(request: Request, plan: ResumePlan, journal: Journal) -> Outcome:
    """Run the trials that neither the entry nor the journal has."""
    spec, allowed, key, options = request.spec, request.allowed, request.key, request.spec.options
    started, strategy = time.perf_counter(), strategy_for(options, allowed, spec.settings.budget)
    part = request.slice.configs if request.slice else request.only or None
    extras = {"key_id": key.id, "vote_weights": plan.vote_weights, "screens": strategy == "model" and part is None}
    run = recovery.run_request(spec, request.call, request.policy, slice=request.slice, **extras)
    recorder = _JournalObserver(request, plan, journal, bar := ProgressBar(delay=1.0))
    with (
        bar,
        recovery.explaining_workers(spec),
        recovery.explaining_corruption(spec, journal),
        recovery.watching(request, journal, recorder, recorder.ended) as observer,
        contextlib.ExitStack() as running,
    ):
        examined, timeout = recovery.examine_suspects(request, run, plan, journal.recovered, observer)
        for trial in examined:
            recorder.ended(trial)
        earlier = plan.resume([*journal.recovered.records.values(), *map(plan.record, examined)])

        def runner_for(baseline: Config | None) -> Runner:
            running.close()
            opened = recovery.open_runner(dataclasses.replace(run, baseline=baseline), timeout, observer)
            return running.enter_context(opened)

        if spec.settings.has_baseline:
            runner = _start_with_baseline(request, plan, runner_for, recorder.ended, earlier)
        else:
            runner = runner_for(None)
        search = search_of(request, plan, strategy) if part is None else _only(part, plan, earlier)
        result = tune(search, runner, recorder.ended, earlier)
        statuses = {trial.config.id: trial.status for trial in result.trials}
        if (best := plan.cached.best) is not None and (statuses.get(best.id) != "ok" or result.no_majority):
            # The stored winner has failed or lost its majority, so the configs that it beat get another trial.
            rest = Exhaustive(plan.cached.tried(), lambda c: c.id not in statuses and plan.deserves_retrial(c))
            result = tune(rest, runner, recorder.ended, result.trials)
    seconds = time.perf_counter() - started
    result = result if part is None else _on_stored_scale(result, plan)
    entry = plan.new_entry(key, result, seconds=seconds, is_complete=search.is_exhausted and part is None)
    return Outcome(result, entry, seconds)


def search_of(request: Request, plan: ResumePlan, strategy: str) -> Limited:
    key, stored = request.key, request.store.entries_for_kernel
    hints = lambda: hints_for(key, (entry for entry in stored(key) if entry.key.id != key.id))
    return search_for(strategy, request.spec.options, request.allowed, plan, hints, opening(request))


def _only(part: Sequence[Config], plan: ResumePlan, earlier: Sequence[Trial]) -> Limited:
    configs = {config.id: config for config in [*filter(None, [plan.cached.best]), *part]}
    done = {trial.config.id for trial in earlier}
    return Limited(Exhaustive(configs.values(), lambda config: config.id not in done), math.inf, lambda: False)


def _on_stored_scale(result: RunResult, plan: ResumePlan) -> RunResult:
    """Parts of a tuning run on different calls. The best config is in each, so its stored time sets the scale."""
    best = plan.cached.best
    now = next((trial.us for trial in result.trials if best is not None and trial.config.id == best.id), None)
    if best is None or not now or not (stored := plan.cached.records[best.id].us):
        return result
    scaled = [dataclasses.replace(trial, us=trial.us and trial.us * stored / now) for trial in result.trials]
    return dataclasses.replace(result, trials=scaled)


def _start_with_baseline(
    request: Request,
    plan: ResumePlan,
    runner_for: Callable[[Config | None], Runner],
    record: Callable[[Trial], None],
    trials: list[Trial],
) -> Runner:
    """Try the default configs until one runs, and return a runner that holds others to it. Adds to `trials`."""
    for config in request.defaults:
        runner = runner_for(config)
        trial = next((trial for trial in trials if trial.config.id == config.id), None)
        if trial is None and not plan.is_known_to_crash(config):
            (trial,) = runner.evaluate([config], math.inf)
            record(trial)
            trials.append(trial)
            plan.take(trial)
        if (trial and trial.status in ("ok", "wrong")) or plan.budget_left <= 0:
            break
    return runner


class _JournalObserver(Observer):
    """Keeps the journal and the progress bar up to date."""

    def __init__(self, request: Request, plan: ResumePlan, journal: Journal, bar: ProgressBar) -> None:
        self._request, self._plan, self._journal, self._bar = request, plan, journal, bar
        self._reached: dict[Stage, set[str]] = {"loading": set(), "timing": set()}

    def started(self, config: Config, stage: Stage) -> None:
        self._journal.started(config)
        for listener in progress_listeners:
            listener()
        if (reached := self._reached.get(stage)) is not None and config.id not in reached:
            reached.add(config.id)
            text = f"tuning {self._request.spec.name}: {'compiling' if stage == 'loading' else stage}"
            self._bar.update(text, len(reached), lambda: self._total)

    def paused(self, config: Config) -> None:
        self._journal.paused(config)

    def heartbeat(self) -> None:
        self._journal.heartbeat()
        for listener in progress_listeners:
            listener()

    def ended(self, trial: Trial) -> None:
        self._journal.ended(self._plan.record(trial))
        name, config = self._request.spec.name, trial.config
        log.logger.debug("%s: %s: %s %s", name, config, trial.status, trial.us or trial.message)
        if trial.status == "timeout" and self._request.spec.settings.timeout is None:  # The user set no limit.
            log.warn(f"{name}: leaving out the config {config}: {trial.message}. A larger timeout= tries it again.")

    @functools.cached_property
    def _total(self) -> int:
        """How many configs will be tried. Counting may walk a large space, so it waits until the bar is shown."""
        plan = self._plan
        new = itertools.islice(filter(plan.is_untried, self._request.allowed), int(min(max(plan.budget_left, 0), 1e9)))
        return sum(1 for _ in new) + len(plan.to_repeat())
