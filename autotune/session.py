"""One tuning of one signature: puts a search, a runner and a check together, and runs the loop."""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import dataclass

from autotune import log
from autotune.backends import Candidate
from autotune.cache.entry import Entry
from autotune.checks import Check
from autotune.checks.consensus import ConsensusCheck
from autotune.checks.explicit import ExplicitCheck
from autotune.config import Config
from autotune.journal import Journal
from autotune.planning import hints_for, plan, strategy_for
from autotune.progress import ProgressBar
from autotune.results import Trial, fastest
from autotune.reuse import Prior
from autotune.runners.in_process import InProcessRunner
from autotune.runners.workbench import Workbench
from autotune.search.exhaustive import Exhaustive
from autotune.subject import Case, Subject
from autotune.tuning import tune


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    entry: Entry
    built: Candidate | None  # The winner.
    seconds: float


def measure(case: Case, prior: Prior, journal: Journal) -> Outcome:
    """Make the trials that `prior` lacks."""
    subject, call, allowed, store, key = case.subject, case.call, case.allowed, case.store, case.key

    def on_step(stage: str, config: Config) -> None:
        journal.beat()
        bar.step(stage)

    def record(trial: Trial) -> None:
        journal.beat()
        log.logger.debug("%s: %s: %s %s", subject.name, trial.config, trial.status, trial.us or trial.message)

    def count_configs() -> int:
        new = itertools.islice(filter(prior.is_untried, allowed), int(min(max(prior.budget_left, 0), 1e9)))
        return sum(1 for _ in new) + sum(map(prior.needs_trial, prior.tried()))

    started, options = time.perf_counter(), subject.options
    strategy = strategy_for(options, allowed, subject.terms.budget)
    search = plan(strategy, options, allowed, prior, lambda: hints_for(key, store.neighbours(key)))
    make_check = functools.partial(_check_for, subject, prior)
    with (
        ProgressBar(subject.name, count_configs) as bar,
        InProcessRunner(subject.backend, call, options, make_check, on_step, screens=strategy == "model") as runner,
    ):
        trials = tune(search, runner, record)
        passed = {trial.config.id for trial in trials if trial.status == "ok"}
        if prior.best is not None and (prior.best.id not in passed or runner.is_split):
            # The stored winner has failed, or cannot speak for those that it once beat. They get another chance.
            tried = {trial.config.id for trial in trials}
            rest = Exhaustive(prior.tried(), lambda config: config.id not in tried and prior.deserves_retrial(config))
            trials = tune(rest, runner, record, trials)
        built = runner.candidate(winner.config) if (winner := fastest(trials)) else None
    seconds = time.perf_counter() - started
    return Outcome(trials, prior.updated(key, trials, seconds=seconds, is_complete=search.is_exhausted), built, seconds)


def _check_for(subject: Subject, prior: Prior, bench: Workbench) -> Check:
    if not subject.options.check:
        return Check()
    if subject.options.checks_explicitly:
        return ExplicitCheck(subject.name, bench, subject.options)
    return ConsensusCheck(subject.name, bench, subject.options, subject.code.names, prior.seniority)
