"""One tuning of one signature: puts a search, a runner and a check together, and runs the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from autotune import log
from autotune.backends import Backend, Candidate
from autotune.call import Call
from autotune.candidates import Allowed
from autotune.checks import Check
from autotune.checks.consensus import ConsensusCheck
from autotune.checks.explicit import ExplicitCheck
from autotune.config import Config
from autotune.fingerprint import Fingerprint, Json, digest, fingerprint
from autotune.options import Options
from autotune.progress import ProgressBar
from autotune.results import Trial, fastest
from autotune.reuse import CONSENSUS, UNCHECKED, Prior, Terms
from autotune.runners.in_process import InProcessRunner
from autotune.runners.timers import timer_id
from autotune.runners.workbench import Workbench
from autotune.search.exhaustive import Exhaustive
from autotune.tuning import tune


@dataclass(frozen=True)
class Subject:
    """A kernel, and how it is to be tuned. Fingerprints wait for its first call, when its helpers exist."""

    name: str
    backend: Backend
    options: Options
    hooks: tuple[object, ...] = ()

    @functools.cached_property
    def code(self) -> Fingerprint:
        return fingerprint(self.backend.fn, beside=self._all_code)

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms(timer_id(self.options, self._all_code), self._check_id())

    @property
    def _all_code(self) -> list[object]:
        return [self.backend.fn, *self.options.functions, *self.hooks]

    def _check_id(self) -> str:
        options = self.options
        if not options.check:
            return UNCHECKED
        settings = options.outputs, options.rtol, options.atol, options.max_mismatch or None
        if not options.checks_explicitly:
            return f"{CONSENSUS}#{digest(repr(settings))}" if settings != (None,) * len(settings) else CONSENSUS
        callbacks = options.reference, options.manual_check
        code = [callback and fingerprint(callback.fn, beside=self._all_code).digest for callback in callbacks]
        return f"explicit#{digest(repr((code, settings)))}"


def measure(
    subject: Subject, call: Call, allowed: Allowed, prior: Prior, journal: Callable[[Mapping[str, Json]], None]
) -> tuple[list[Trial], Candidate | None]:
    """The trials that `prior` lacks, and the winner, still built."""

    def on_step(stage: str, config: Config) -> None:
        journal({"stage": stage, "config": config.encoded})
        bar.step(stage)

    def record(trial: Trial) -> None:
        journal({"stage": "done", "config": trial.config.encoded, "status": trial.status, "us": trial.us})
        log.logger.debug("%s: %s: %s %s", subject.name, trial.config, trial.status, trial.us or trial.message)

    make_check = functools.partial(_check_for, subject, prior)
    with (
        ProgressBar(subject.name, lambda: sum(map(prior.needs_trial, allowed))) as bar,
        InProcessRunner(subject.backend, call, subject.options, make_check, on_step) as runner,
    ):
        trials = tune(Exhaustive(allowed, prior.needs_trial), runner, record)
        passed = {trial.config.id for trial in trials if trial.status == "ok"}
        if prior.best is not None and (prior.best.id not in passed or runner.is_split):
            # The stored winner has failed, or cannot speak for those that it once beat. They get another chance.
            tried = {trial.config.id for trial in trials}
            rest = Exhaustive(allowed, lambda config: config.id not in tried and prior.deserves_retrial(config))
            trials = tune(rest, runner, record, trials)
        winner = fastest(trials)
        return trials, runner.candidate(winner.config) if winner else None


def _check_for(subject: Subject, prior: Prior, bench: Workbench) -> Check:
    if not subject.options.check:
        return Check()
    if subject.options.checks_explicitly:
        return ExplicitCheck(subject.name, bench, subject.options)
    return ConsensusCheck(subject.name, bench, subject.options, subject.code.names, prior.seniority)
