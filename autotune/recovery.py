"""Where a tuning's candidates may run, given what has brought processes down before."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autotune import log
from autotune.config import Config
from autotune.isolation import UnexplainedDeaths, WorkerError
from autotune.journal import CONVINCING_STRIKES, Journal, Recovered
from autotune.options import DEFAULT_TIMEOUT
from autotune.results import Trial
from autotune.reuse import Prior
from autotune.runners.assignment import Assignment
from autotune.runners.faults import Poisoned
from autotune.runners.in_process import InProcessRunner
from autotune.runners.watcher import Watcher
from autotune.subject import Case, Subject

if TYPE_CHECKING:
    from autotune.runners.isolated import IsolatedRunner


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
    from autotune.runners.isolated import IsolatedRunner  # Most programs never need cloudpickle.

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
