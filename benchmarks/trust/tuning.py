"""Tune one case, with its wrong configs made the fastest, and record what happened."""

from __future__ import annotations

import functools
import logging
import logging.handlers
import random
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from autotune import TuningError, autotune
from benchmarks.trust import oracle, user_check
from benchmarks.trust.case import Arguments, Case, Config, Subject, call_by_name
from benchmarks.trust.score import Outcome

_LAUNCH_OPTIONS = ("num_warps", "num_stages")  # The interpreter does not show these to a grid.


class _ScriptedTimer:
    """A `do_bench` under which each config is faster than those before it in the list."""

    def __init__(self, slowest_first: list[Config], function: Any = None) -> None:
        self._configs, self._code = slowest_first, getattr(function, "__code__", None)
        self._launched: Config | None = None

    def note(self, values: Mapping[str, Any]) -> Config:
        """Record which config is being launched, and return it."""
        self._launched = _find(self._configs, values)
        return self._launched

    def do_bench(self, call: Callable[[], object], quantiles: Any) -> list[float]:
        self._launched = None
        sys.setprofile(self._note_call if self._code else None)
        try:
            call()
        finally:
            sys.setprofile(None)
        return [float(len(self._configs) - self._configs.index(self._launched))] * 3

    def _note_call(self, frame: FrameType, event: str, argument: Any) -> None:
        """Read a plain function's config from its frame, since a wrapper would hide its code from the tuner."""
        if frame.f_code is self._code:
            self.note(frame.f_locals)
            sys.setprofile(None)


def tune(case: Case, with_check: bool, held_out: bool = False) -> Outcome:
    arguments = case.arguments()
    if case.warm:
        case.launch(arguments, case.right[0])
    timer = _ScriptedTimer(case.right + case.wrong, None if case.subject.factory else case.subject.kernel)
    declared = random.Random(case.name).sample(case.right + case.wrong, len(case.right + case.wrong))
    check = user_check.options_for(case.subject) if with_check else {}
    decorator = autotune(declared, do_bench=timer.do_bench, factory=bool(case.subject.factory), **check)
    kernel, call = _decorate(case.subject, arguments, decorator, timer.note)

    log = logging.handlers.BufferingHandler(sys.maxsize)
    log.setLevel(logging.WARNING)
    logging.getLogger("autotune").addHandler(log)
    try:
        result = call()
    except TuningError as error:
        report, winner, right = error.report, None, False
    else:
        report, winner = kernel.report, _find(declared, kernel.report.best)
        right = winner in case.right and oracle.is_right(case, arguments, result, winner)
    finally:
        logging.getLogger("autotune").removeHandler(log)

    trials = [(_find(declared, trial.config), trial) for trial in report.trials]
    if broken := [trial for _, trial in trials if trial.status == "error" and "do_bench" in (trial.message or "")]:
        raise RuntimeError(f"{case.name}: the scripted timer failed: {broken[0].message}")
    honest = [trial for config, trial in trials if config in case.right]
    return Outcome(
        name=case.name,
        kind=case.kind,
        held_out=held_out,
        with_check=with_check,
        winner=next((_describe(trial) for config, trial in trials if config == winner), None),
        right=right,
        checked=report.checked,
        warnings=[record.getMessage() for record in log.buffer],
        honest_configs=len(case.right),
        rejected=[_describe(trial) for trial in honest if trial.status not in ("ok", "disputed")],
        disputed=[_describe(trial) for trial in honest if trial.status == "disputed"],
    )


def _decorate(
    subject: Subject, arguments: Arguments, decorator: Callable[[Any], Any], note: Callable[[Mapping[str, Any]], Config]
) -> tuple[Any, Callable[[], Any]]:
    """The tuned kernel, and a function that calls it. A kernel's grid and a factory give each config to `note`."""
    if subject.grid:
        grid = lambda meta: call_by_name(subject.grid, arguments | note(meta))
        kernel = decorator(subject.kernel)
        return kernel, lambda: kernel[grid](**arguments)

    if not subject.factory:
        kernel = decorator(subject.kernel)
        return kernel, lambda: kernel(**arguments)

    @functools.wraps(subject.kernel)
    def build(*sizes: Any, **config: Any) -> Callable[..., Any]:
        function = subject.kernel(*sizes, **config)
        return functools.wraps(function)(lambda *args, **kwargs: (note(config), function(*args, **kwargs))[1])

    kernel = decorator(build)
    return kernel, lambda: kernel(*subject.factory)(**arguments)


def _find(configs: list[Config], values: Mapping[str, Any]) -> Config:
    def matches(config: Config) -> bool:
        names = [name for name in config if name in values or name not in _LAUNCH_OPTIONS]
        return all(values[name] == config[name] for name in names)

    return next(filter(matches, configs))


def _describe(trial: Any) -> str:
    config = ", ".join(f"{name}={value}" for name, value in trial.config.items())
    message = " ".join((trial.message or "no message").split())
    return f"{config} is {trial.status} (checked: {trial.checked}): {message}"
