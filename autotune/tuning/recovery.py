"""Decides whether configs run in this process or in a worker, given what has crashed before."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from autotune.base import log
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.faults import CRASH_LIMIT, ContextCorrupted, UnexplainedCrashes, WorkerError
from autotune.core.options import DEFAULT_TIMEOUT
from autotune.core.protocols import Compiled, Observer, Runner
from autotune.core.results import Trial
from autotune.runners.in_process import InProcessRunner
from autotune.runners.request import RunRequest
from autotune.runners.watchdog import Watchdog
from autotune.store.journal import Journal, Recovered
from autotune.tuning.cache_policy import ResumePlan
from autotune.tuning.policy import Policy
from autotune.tuning.request import KernelSpec, Request

if TYPE_CHECKING:
    from autotune.runners.isolated.runner import IsolatedRunner

NameReader = Callable[[Config], tuple[tuple[str, ...], Compiled | None]]


def run_request(spec: KernelSpec, call: Call, policy: Policy, **more: Any) -> RunRequest:
    extras = {"mentions": spec.code.names, "hooks": spec.config_set.hooks, "worker_variables": policy.worker_variables}
    options = dataclasses.replace(spec.options, exact=spec.options.is_exact)
    more["has_call_site"] = spec.call_site is not None
    return RunRequest(spec.name, spec.backend, call, options, **extras, **more)  # type: ignore[arg-type]


def open_runner(run: RunRequest, timeout: float | None, observer: Observer) -> AbstractContextManager[Runner]:
    """A runner in a worker with this time limit for each step, or a runner in this process if `timeout` is None."""
    return InProcessRunner(run, observer) if timeout is None else _isolated(run, timeout, observer)


def examine_suspects(
    request: Request, run: RunRequest, plan: ResumePlan, recovered: Recovered, observer: Observer
) -> tuple[list[Trial], float | None]:
    """Try in a worker the configs that were running when a process ended, and the faulty ones that are being retuned.

    Returns the trials of the configs that crashed or hung, and a time limit if the other configs need a worker too.
    """
    if request.policy.restartable:
        return _examine_here(request, run, recovered, observer), None
    if (timeout := request.spec.settings.timeout) is not None:
        return [], timeout
    retry = {record.id: record.config for record in plan.retry if record.id not in recovered.records}
    found = (request.allowed.find(encoded, id) for id, encoded in (retry | recovered.suspects).items())
    if not (suspects := [config for config in found if config is not None]):
        return [], None
    repeat_crashers = [c for c in suspects if c.id in retry or recovered.crashes[c.id] >= CRASH_LIMIT]
    log.info(f"{run.name}: trying {len(suspects)} configs in a worker, since they may end a process")
    try:
        with open_runner(run, DEFAULT_TIMEOUT, observer) as runner:
            trials = list(runner.evaluate(suspects, math.inf))
    except UnexplainedCrashes:
        raise
    except WorkerError as reason:
        return [_left_out(run.name, config, reason) for config in repeat_crashers if config.id not in retry], None
    faulty = [trial for trial in trials if trial.status in ("fault", "timeout")]
    return faulty, DEFAULT_TIMEOUT if faulty or repeat_crashers else None


@contextlib.contextmanager
def watching(
    request: Request, journal: Journal, observer: Observer, record: Callable[[Trial], None]
) -> Iterator[Observer]:
    """Yields the observer for a tuning's runners. In a restartable process, it records a hang or a fault first."""
    if (restartable := request.policy.restartable) is None:
        yield observer
        return

    def on_timeout(trial: Trial) -> None:
        record(trial)
        journal.close()

    timeout = request.spec.settings.timeout or DEFAULT_TIMEOUT
    resumable = restartable() if journal.is_kept else contextlib.nullcontext()
    with resumable, Watchdog(observer, timeout, on_timeout) as watchdog:
        try:
            yield watchdog
        except ContextCorrupted as fault:
            record(Trial(config=fault.config, status="fault", message=str(fault)))
            raise


@contextlib.contextmanager
def name_reader(spec: KernelSpec, call: Call, policy: Policy) -> Iterator[NameReader]:
    """Yields a function that builds a factory's config, in a worker if trials run in one, and reads its names."""

    def build_here(config: Config) -> tuple[tuple[str, ...], Compiled]:
        compiled = spec.backend.build(config, call)
        return compiled.parameter_names, compiled

    timeout = None if policy.restartable else spec.options.time_limit
    if timeout is None or policy.mode == "off" or spec.cannot_measure_reason(call):
        yield build_here
        return
    with explaining_workers(spec), _isolated(run_request(spec, call, policy), timeout, Observer()) as runner:
        yield lambda config: (runner.read_names(config), None)


@contextlib.contextmanager
def explaining_workers(spec: KernelSpec) -> Iterator[None]:
    try:
        yield
    except WorkerError as reason:
        raise spec.failure(f"cannot be tuned in a worker process: {reason}") from reason.__cause__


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


def _examine_here(request: Request, run: RunRequest, recovered: Recovered, observer: Observer) -> list[Trial]:
    """Try the suspects in this process, one at a time, so that another crash shows which config is faulty."""
    trials = []
    for id, encoded in recovered.suspects.items():
        config, record = request.allowed.find(encoded, id), recovered.records.get(id)
        if config is None or (record is not None and record.is_dangerous):
            continue
        if id in recovered.alone and recovered.crashes[id] >= CRASH_LIMIT:
            trials.append(Trial(config=config, status="fault", message="the process died twice while it tried this"))
        else:
            with open_runner(run, None, observer) as runner:
                trials += runner.evaluate([config], math.inf)
    return trials


def _isolated(run: RunRequest, timeout: float, observer: Observer) -> IsolatedRunner:
    from autotune.runners.isolated.runner import IsolatedRunner  # Slow to import, and most programs never need it.

    return IsolatedRunner(run, timeout, observer)


def _left_out(kernel: str, config: Config, reason: WorkerError) -> Trial:
    message = f"it has ended a process before, and cannot be tried in a worker: {reason}"
    log.warn(f"{kernel}: leaving out the config {config}: {message}. tune() tries it again.")
    return Trial(config=config, status="fault", message=message)
