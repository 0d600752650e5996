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
from autotune.core.faults import Poisoned, UnexplainedDeaths, WorkerError
from autotune.core.options import DEFAULT_TIMEOUT
from autotune.core.protocols import Candidate, Stage, Watcher, progress_listeners
from autotune.core.results import Trial, fastest
from autotune.runners.in_process import InProcessRunner
from autotune.runners.request import Assignment
from autotune.search.basic import Exhaustive
from autotune.store.journal import CONVINCING_STRIKES, Journal, Recovered
from autotune.tuning.cache_policy import Prior
from autotune.tuning.loop import tune
from autotune.tuning.request import Case, Subject
from autotune.tuning.search_plan import hints_for, plan, strategy_for

if TYPE_CHECKING:
    from autotune.runners.isolated.runner import IsolatedRunner


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    entry: Entry
    built: Candidate | None  # The winner, unless a worker built it.
    seconds: float


class _Scribe:
    """Keeps the journal and the progress bar up to date."""

    def __init__(self, subject: Subject, prior: Prior, journal: Journal, bar: ProgressBar) -> None:
        self._subject, self._prior, self._journal, self._bar = subject, prior, journal, bar
        self._counted: set[tuple[str, Stage]] = set()

    def started(self, config: Config, stage: Stage) -> None:
        self._journal.started(config)
        _announce_progress()
        if stage in ("loading", "timing") and (config.id, stage) not in self._counted:
            self._counted.add((config.id, stage))
            self._bar.step("compiling" if stage == "loading" else stage)

    def paused(self, config: Config) -> None:
        self._journal.paused(config)

    def beat(self) -> None:
        self._journal.beat()
        _announce_progress()

    def ended(self, trial: Trial) -> None:
        self._journal.ended(self._prior.record(trial))
        name = self._subject.name
        log.logger.debug("%s: %s: %s %s", name, trial.config, trial.status, trial.us or trial.message)
        if trial.status == "timeout" and self._subject.terms.timeout is None:  # A limit that the user never set.
            log.warn(
                f"{name}: leaving out the config {trial.config}: {trial.message}. A larger timeout= tries it again."
            )


def _announce_progress() -> None:
    for listener in progress_listeners:
        listener()


def measure(case: Case, prior: Prior, journal: Journal) -> Outcome:
    """Make the trials that `prior` and the journal lack."""

    def count_configs() -> int:
        new = itertools.islice(filter(prior.is_untried, allowed), int(min(max(prior.budget_left, 0), 1e9)))
        return sum(1 for _ in new) + sum(map(prior.needs_trial, prior.tried()))

    subject, allowed, key = case.subject, case.allowed, case.key
    started, options = time.perf_counter(), subject.options
    strategy = strategy_for(options, allowed, subject.terms.budget)
    assignment = Assignment(
        subject.name, subject.backend, case.call, options, subject.code.names, prior.seniority, strategy == "model"
    )
    with (
        ProgressBar(subject.name, count_configs) as bar,
        explaining_workers(subject),
        explaining_poison(subject, journal),
    ):
        scribe = _Scribe(subject, prior, journal, bar)
        convicted, timeout = examine_suspects(case, assignment, prior, journal.recovered, scribe)
        for trial in convicted:
            scribe.ended(trial)
        prior, trials = prior.resuming([*journal.recovered.records.values(), *map(prior.record, convicted)])
        search = plan(strategy, options, allowed, prior, lambda: hints_for(key, case.store.neighbours(key)))
        with runner_for(subject, assignment, timeout, scribe) as runner:
            trials = tune(search, runner, scribe.ended, trials)
            passed = {trial.config.id for trial in trials if trial.status == "ok"}
            if prior.best is not None and (prior.best.id not in passed or runner.is_split):
                # The stored winner has failed, or cannot speak for those that it once beat. They get another chance.
                tried = {trial.config.id for trial in trials}
                rest = Exhaustive(prior.tried(), lambda c: c.id not in tried and prior.deserves_retrial(c))
                trials = tune(rest, runner, scribe.ended, trials)
            winner = fastest(trials)
            built = runner.candidate(winner.config) if winner and isinstance(runner, InProcessRunner) else None
    seconds = time.perf_counter() - started
    return Outcome(trials, prior.updated(key, trials, seconds=seconds, is_complete=search.is_exhausted), built, seconds)


def examine_suspects(
    case: Case, assignment: Assignment, prior: Prior, recovered: Recovered, watcher: Watcher
) -> tuple[list[Trial], float | None]:
    """Try in a worker what was running when a process ended, and what has crashed before and is to be retuned.

    Returns the trials of those that proved dangerous, and the time limit for the rest, if they need a worker too.
    """
    if (timeout := case.subject.terms.timeout) is not None:
        return [], timeout
    pardoned = {record.id: record.config for record in prior.pardoned if record.id not in recovered.records}
    found = (case.allowed.find(encoded, id) for id, encoded in (pardoned | recovered.suspects).items())
    if not (suspects := [config for config in found if config is not None]):
        return [], None
    notorious = [c for c in suspects if c.id in pardoned or recovered.strikes[c.id] >= CONVINCING_STRIKES]
    log.info(f"{case.subject.name}: trying {len(suspects)} configs in a worker, since they may end a process")
    try:
        with isolated(case.subject, assignment, DEFAULT_TIMEOUT, watcher) as runner:
            trials = list(runner.evaluate(suspects, math.inf))
    except UnexplainedDeaths:
        raise
    except WorkerError as obstacle:
        return [_unexamined(case, config, obstacle) for config in notorious if config.id not in pardoned], None
    convicted = [trial for trial in trials if trial.status in ("fault", "timeout")]
    return convicted, DEFAULT_TIMEOUT if convicted or notorious else None


def runner_for(
    subject: Subject, assignment: Assignment, timeout: float | None, watcher: Watcher
) -> InProcessRunner | IsolatedRunner:
    return InProcessRunner(assignment, watcher) if timeout is None else isolated(subject, assignment, timeout, watcher)


def isolated(subject: Subject, assignment: Assignment, timeout: float, watcher: Watcher) -> IsolatedRunner:
    from autotune.runners.isolated.runner import IsolatedRunner  # Most programs never need cloudpickle.

    return IsolatedRunner(assignment, subject.candidates.hooks, timeout, watcher)


@contextlib.contextmanager
def explaining_workers(subject: Subject) -> Iterator[None]:
    try:
        yield
    except WorkerError as obstacle:
        raise subject.failure(f"cannot be tuned in a worker process: {obstacle}") from obstacle.__cause__


@contextlib.contextmanager
def explaining_poison(subject: Subject, journal: Journal) -> Iterator[None]:
    try:
        yield
    except Poisoned as fault:
        journal.accuse(fault.config)
        advice = "The next run will get past it" if journal.is_kept else "With isolate=True, tuning gets past it"
        problem = f"lost the device to the config {fault.config}, so this process has to end. {advice}.\n{fault}"
        trial = Trial(config=fault.config, status="fault", message=str(fault))
        raise subject.failure(problem, [trial]) from fault.__cause__


def _unexamined(case: Case, config: Config, obstacle: WorkerError) -> Trial:
    message = f"it has ended a process before, and cannot be tried in a worker: {obstacle}"
    log.warn(f"{case.subject.name}: leaving out the config {config}: {message}. tune() tries it again.")
    return Trial(config=config, status="fault", message=message)
