"""Holds a predicted config to the kernel's own `reference` or `manual_check`, once for a signature, with no timing."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

from autotune.base import log
from autotune.base.bounded import remember
from autotune.core.config import Config
from autotune.core.faults import ContextCorrupted, describe
from autotune.core.protocols import Observer
from autotune.core.results import Trial, reasons
from autotune.runners import locks
from autotune.tuning import recovery
from autotune.tuning.request import Request
from autotune.tuning.winners import Selection

_MOST_TRIED = 64


def wants_check(request: Request) -> bool:
    return bool(request.spec.options.check) and request.spec.options.checks_explicitly


def first_that_passes(request: Request, configs: Iterable[Config]) -> Selection | None:
    """The first config that passes. Raises if all fail. None if there is no config, or the check cannot be run."""
    spec, key, failures = request.spec, request.key, list[Trial]()
    for config in itertools.islice(configs, _MOST_TRIED):
        trial, recheck_on = request.winners.checks.get((key.id, config.id)), tuple[str, ...]()
        if trial is None:
            try:
                trial, recheck_on = _checked(request, config)
            except ContextCorrupted as fault:
                raise spec.failure(f"lost the device to the predicted config {config}.\n{fault}") from fault
            except Exception as error:  # A server may lack what the reference needs.
                problem = f"{spec.name}: its check cannot be run, so predicted configs are not checked"
                log.warn(f"{problem}: {describe(error)}", once=(spec.name, spec.code.digest, "prediction check"))
                if failures:
                    break
                return None
            if not recheck_on and trial.status != "error":  # Memory may be free next time.
                remember(request.winners.checks, (key.id, config.id), trial)
        if trial.status == "ok":
            selection = Selection.unmeasured(config)
            report = dataclasses.replace(selection.report, checked=trial.checked)
            return dataclasses.replace(selection, report=report, recheck_on=recheck_on)
        failures.append(trial)
    if not failures:
        return None
    problem = f"has no stored winner for {key.shown_signature}, and no predicted config passes its check"
    raise spec.failure(f"{problem}:\n{reasons(failures)}", failures)


def _checked(request: Request, config: Config) -> tuple[Trial, tuple[str, ...]]:
    """The config's trial, and the arguments whose placeholder values kept the check from failing."""
    spec = request.spec
    # With no reference, a kernel with a baseline gives the baseline's output to `manual_check`.
    baseline = next(iter(request.defaults)) if spec.settings.has_baseline and not spec.options.reference else None
    run = recovery.run_request(spec, request.call, request.policy, key_id=request.key.id, baseline=baseline)
    options = dataclasses.replace(run.options, do_bench=_untimed, strategy="exhaustive")
    configs = [config] if baseline is None or baseline.id == config.id else [baseline, config]
    opened = recovery.open_runner(dataclasses.replace(run, options=options), spec.settings.timeout, Observer())
    with locks.timing_lock_released(), opened as runner:
        result = runner.finalize(list(runner.evaluate(configs, math.inf)))
    return next(trial for trial in result.trials if trial.config.id == config.id), result.recheck_on


def _untimed(launch: object, quantiles: object) -> float:
    return 1.0
