"""One tuning of one signature: puts a search, a runner and the journal together, and runs the loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.base import log
from autotune.base.progress import ProgressBar
from autotune.core.config import Config
from autotune.core.entry import Entry
from autotune.core.faults import ContextCorrupted, UnexplainedCrashes, WorkerError
from autotune.core.options import DEFAULT_TIMEOUT
from autotune.core.protocols import Compiled, Observer, Stage, progress_listeners
from autotune.core.results import Trial, fastest
from autotune.runners.in_process import InProcessRunner
from autotune.runners.request import RunRequest
from autotune.search.basic import Exhaustive
from autotune.store.journal import CRASH_LIMIT, Journal, Recovered
from autotune.tuning.cache_policy import Prior
from autotune.tuning.loop import tune
from autotune.tuning.request import KernelSpec, Request
from autotune.tuning.search_plan import hints_for, plan, strategy_for

if TYPE_CHECKING:
    from autotune.runners.isolated.runner import IsolatedRunner


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    entry: Entry
    built: Compiled | None  # The winner, unless a worker built it.
    seconds: float


class _JournalObserver:
    """Keeps the journal and the progress bar up to date."""

    def __init__(self, spec: KernelSpec, prior: Prior, journal: Journal, bar: ProgressBar) -> None:
        self._spec, self._prior, self._journal, self._bar = spec, prior, journal, bar
        self._counted: set[tuple[str, Stage]] = set()

    def started(self, config: Config, stage: Stage) -> None:
        self._journal.started(config)
        _announce_progress()
        if stage in ("loading", "timing") and (config.id, stage) not in self._counted:
            self._counted.add((config.id, stage))
            self._bar.step("compiling" if stage == "loading" else stage)

    def paused(self, config: Config) -> None:
        self._journal.paused(config)

    def heartbeat(self) -> None:
        self._journal.heartbeat()
        _announce_progress()

    def ended(self, trial: Trial) -> None:
        self._journal.ended(self._prior.record(trial))
        name = self._spec.name
        log.logger.debug("%s: %s: %s %s", name, trial.config, trial.status, trial.us or trial.message)
        if trial.status == "timeout" and self._spec.terms.timeout is None:  # A limit that the user never set.
            log.warn(
                f"{name}: leaving out the config {trial.config}: {trial.message}. A larger timeout= tries it again."
            )


def _announce_progress() -> None:
    for listener in progress_listeners:
        listener()


def measure(request: Request, prior: Prior, journal: Journal) -> Outcome:
    """Make the trials that `prior` and the journal lack."""

    def count_configs() -> int:
        new = itertools.islice(filter(prior.is_untried, allowed), int(min(max(prior.budget_left, 0), 1e9)))
        return sum(1 for _ in new) + sum(map(prior.needs_trial, prior.tried()))

    spec, allowed, key = request.spec, request.allowed, request.key
    started, options = time.perf_counter(), spec.options
    strategy = strategy_for(options, allowed, spec.terms.budget)
    run = RunRequest(
        spec.name, spec.backend, request.call, options, spec.code.names, prior.vote_weights, strategy == "model"
    )
    with (
        ProgressBar(spec.name, count_configs) as bar,
        explaining_workers(spec),
        explaining_corruption(spec, journal),
    ):
        observer = _JournalObserver(spec, prior, journal, bar)
        faulty, timeout = examine_suspects(request, run, prior, journal.recovered, observer)
        for trial in faulty:
            observer.ended(trial)
        prior, trials = prior.resuming([*journal.recovered.records.values(), *map(prior.record, faulty)])
        search = plan(strategy, options, allowed, prior, lambda: hints_for(key, request.store.neighbours(key)))
        with runner_for(spec, run, timeout, observer) as runner:
            trials = tune(search, runner, observer.ended, trials)
            passed = {trial.config.id for trial in trials if trial.status == "ok"}
            if prior.best is not None and (prior.best.id not in passed or runner.no_majority):
                # The stored winner has failed, or cannot speak for those that it once beat. They get another chance.
                tried = {trial.config.id for trial in trials}
                rest = Exhaustive(prior.tried(), lambda c: c.id not in tried and prior.deserves_retrial(c))
                trials = tune(rest, runner, observer.ended, trials)
            winner = fastest(trials)
            built = runner.compiled(winner.config) if winner and isinstance(runner, InProcessRunner) else None
    seconds = time.perf_counter() - started
    return Outcome(trials, prior.updated(key, trials, seconds=seconds, is_complete=search.is_exhausted), built, seconds)


def examine_suspects(
    request: Request, run: RunRequest, prior: Prior, recovered: Recovered, observer: Observer
) -> tuple[list[Trial], float | None]:
    """Try in a worker what was running when a process ended, and what has crashed before and is to be retuned.

    Returns the trials of those that proved dangerous, and the time limit for the rest, if they need a worker too.
    """
    if (timeout := request.spec.terms.timeout) is not None:
        return [], timeout
    retry = {record.id: record.config for record in prior.retry if record.id not in recovered.records}
    found = (request.allowed.find(encoded, id) for id, encoded in (retry | recovered.suspects).items())
    if not (suspects := [config for config in found if config is not None]):
        return [], None
    repeat_crashers = [c for c in suspects if c.id in retry or recovered.crashes[c.id] >= CRASH_LIMIT]
    log.info(f"{request.spec.name}: trying {len(suspects)} configs in a worker, since they may end a process")
    try:
        with isolated(request.spec, run, DEFAULT_TIMEOUT, observer) as runner:
            trials = list(runner.evaluate(suspects, math.inf))
    except UnexplainedCrashes:
        raise
    except WorkerError as obstacle:
        return [_unexamined(request, config, obstacle) for config in repeat_crashers if config.id not in retry], None
    faulty = [trial for trial in trials if trial.status in ("fault", "timeout")]
    return faulty, DEFAULT_TIMEOUT if faulty or repeat_crashers else None


def runner_for(
    spec: KernelSpec, request: RunRequest, timeout: float | None, observer: Observer
) -> InProcessRunner | IsolatedRunner:
    return InProcessRunner(request, observer) if timeout is None else isolated(spec, request, timeout, observer)


def isolated(spec: KernelSpec, request: RunRequest, timeout: float, observer: Observer) -> IsolatedRunner:
    from autotune.runners.isolated.runner import IsolatedRunner  # Most programs never need cloudpickle.

    return IsolatedRunner(request, spec.config_set.hooks, timeout, observer)


@contextlib.contextmanager
def explaining_workers(spec: KernelSpec) -> Iterator[None]:
    try:
        yield
    except WorkerError as obstacle:
        raise spec.failure(f"cannot be tuned in a worker process: {obstacle}") from obstacle.__cause__


@contextlib.contextmanager
def explaining_corruption(spec: KernelSpec, journal: Journal) -> Iterator[None]:
    try:
        yield
    except ContextCorrupted as fault:
        journal.mark_faulty(fault.config)
        advice = "The next run will get past it" if journal.is_kept else "With isolate=True, tuning gets past it"
        problem = f"lost the device to the config {fault.config}, so this process has to end. {advice}.\n{fault}"
        trial = Trial(config=fault.config, status="fault", message=str(fault))
        raise spec.failure(problem, [trial]) from fault.__cause__


def _unexamined(request: Request, config: Config, obstacle: WorkerError) -> Trial:
    message = f"it has ended a process before, and cannot be tried in a worker: {obstacle}"
    log.warn(f"{request.spec.name}: leaving out the config {config}: {message}. tune() tries it again.")
    return Trial(config=config, status="fault", message=message)
