"""One tuning of one signature: puts a search, a runner and the journal together, and runs the loop."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass

from autotune import log
from autotune.backends import Candidate
from autotune.cache.entry import Entry
from autotune.config import Config
from autotune.journal import Journal
from autotune.planning import hints_for, plan, strategy_for
from autotune.progress import ProgressBar
from autotune.recovery import examine_suspects, explaining_poison, explaining_workers, runner_for
from autotune.results import Trial, fastest
from autotune.reuse import Prior
from autotune.runners.assignment import Assignment
from autotune.runners.in_process import InProcessRunner
from autotune.runners.watcher import Stage, progress_listeners
from autotune.search.exhaustive import Exhaustive
from autotune.subject import Case, Subject
from autotune.tuning import tune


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
