"""Checks and times the configs that a tuned file holds, on the present code and compiler. It stores nothing."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.base.errors import first_line
from autotune.base.text import bounded, duration
from autotune.core.config import Config
from autotune.core.protocols import Observer
from autotune.core.results import Trial
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.index import PlacedRow
from autotune.store.tuned_files.rows import canonical, value_of
from autotune.tuning import lookup, recovery
from autotune.tuning.cache_policy import CONSENSUS
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import stored_config
from autotune.tuning.winners import Selection

_VOTERS = 3
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)  # Before each further timing of a suspect. Other work on a machine comes in bursts.


class Verifier:
    """`decide` is the policy's. Before each shape, set `shape`; afterwards, take `problems`."""

    def __init__(self, rows: Sequence[PlacedRow], threshold: float) -> None:
        self._rows: dict[tuple[str, str, str], list[PlacedRow]] = {}
        for placed in rows:
            where = placed.key.kernel, placed.key.device, canonical(placed.key.signature)
            self._rows.setdefault(where, []).append(placed)
        self._threshold = threshold
        self.shape: Mapping[str, Any] = {}
        self.problems: dict[str, list[str]] = {}  # By key.

    def decide(self, request: Request) -> Selection:
        key = request.key
        rows = self._rows.get((key.kernel, key.device, canonical(key.signature)), [])
        if not rows and (needs_no_row := lookup.only_allowed(request) or lookup.left_alone(request)):
            return dataclasses.replace(needs_no_row, cacheable=False)
        found = [(placed, *stored_config(placed, request)) for placed in rows]
        placed, config, problem = min(found, key=lambda each: each[2] is not None, default=(None, None, None))
        if key.id not in self.problems:
            problems = (
                [f"it would not be served: {problem}"] if problem else [] if placed else ["there is no row for it"]
            )
            problems += self._problems(request, placed, config) if placed and config is not None else ()
            self.problems[key.id] = [f"{key.kernel}: {each}" for each in problems]
        # The op goes on to its other kernels, but not with a config that has just failed.
        configs = [config] if config is not None and not self.problems[key.id] else request.defaults
        return dataclasses.replace(lookup.first_that_compiles(request, configs), cacheable=False)

    def _problems(self, request: Request, placed: PlacedRow, config: Config) -> Iterator[str]:
        trial = _trial(request, config, is_checked=True)
        if trial.status != "ok":
            yield f"{config} is {trial.status}: {first_line(trial.message)}"
            return
        # A row that shapes share has the time of one of them.
        is_its_shape = all(value_of(placed.row, name, "shape") in (None, value) for name, value in self.shape.items())
        if not is_its_shape or not is_number(stored := placed.row.get("us")):
            return
        us, limit = bounded(trial.us), stored * (1 + self._threshold)
        for pause in _PAUSES:
            if us <= limit:
                return
            time.sleep(pause)
            us = min(us, _trial(request, config, is_checked=False).us or math.inf)
        if us > limit:
            yield f"{config} is {us / bounded(stored) - 1:.0%} slower: {duration(stored)} then, {duration(us)} now"


def _trial(request: Request, config: Config, *, is_checked: bool) -> Trial:
    """Try a stored config, beside the configs that its check needs."""
    spec = request.spec
    baseline = next(iter(request.defaults)) if is_checked and spec.settings.has_baseline else None
    run = recovery.run_request(spec, request.call, request.policy, key_id=request.key.id, baseline=baseline)
    unchecked = {} if is_checked else {"check": False, "exact": False}
    options = dataclasses.replace(run.options, strategy="exhaustive", **unchecked)  # type: ignore[arg-type]
    others = (other for other in request.allowed if other.id != config.id)
    wanted = _VOTERS if is_checked and spec.settings.check.startswith(CONSENSUS) else 1
    timeout = None if request.policy.restartable else spec.settings.timeout
    run = dataclasses.replace(run, options=options)
    with recovery.explaining_workers(spec), recovery.open_runner(run, timeout, Observer()) as runner:
        first = {each.id: each for each in (baseline, config) if each is not None}
        trials = list(runner.evaluate(list(first.values()), math.inf))
        for other in itertools.islice(others, 4 * _VOTERS):
            if sum(trial.status == "ok" for trial in trials) < wanted and other.id not in first and wanted > 1:
                trials += runner.evaluate([other], math.inf)
        return next(trial for trial in runner.finalize(trials).trials if trial.config.id == config.id)
