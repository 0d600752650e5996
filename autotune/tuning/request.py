"""What is tuned: a kernel, and one call of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.entry import Key
from autotune.core.fingerprint import Fingerprint, Json, digest, fingerprint
from autotune.core.options import Options
from autotune.core.protocols import Backend, Compiled
from autotune.core.results import Report, Trial, TuningError
from autotune.runners import locks
from autotune.runners.timers import timer_id
from autotune.store.cache import Store
from autotune.tuning.cache_policy import CONSENSUS, UNCHECKED, TuningSettings
from autotune.tuning.policy import Mode
from profiler.tensors import arrays_in, has_data


@dataclass(frozen=True)
class KernelSpec:
    """A kernel, and how it is to be tuned. Fingerprints wait for its first call, when its helpers exist."""

    name: str
    backend: Backend
    options: Options
    config_set: ConfigSet
    error: type[TuningError]

    @functools.cached_property
    def code(self) -> Fingerprint:
        return fingerprint(self.backend.fn, beside=self._all_code)

    @property
    def terms(self) -> TuningSettings:
        return dataclasses.replace(self._fixed_terms, timeout=self.options.time_limit)

    def under(self, mode: Mode) -> KernelSpec:
        """With the options as the mode's supervisor has them."""
        if mode.supervisor is None:
            return self
        changed = dataclasses.replace(self, options=dataclasses.replace(self.options, **mode.supervisor.changes))
        vars(changed)["code"] = self.code
        return changed

    def key(self, call: Call, signature: Mapping[str, Json]) -> Key:
        identity = self.backend.identity(call)
        where = {"device": identity.device, "compiler": identity.compiler}
        return Key(kernel=self.name, code=self.code.digest, signature=signature, **where)

    def build(self, config: Config, call: Call) -> Compiled:
        with locks.compiling():
            compiled = self.backend.build(config, call)
        compiled.load()
        return compiled

    def obstacle(self, call: Call) -> str | None:
        """Why nothing can be measured on this call."""
        if self.backend.device(call).capturing():
            return "while a graph is being captured"
        return None if all(map(has_data, arrays_in(call.named))) else "on fake or meta tensors"

    def failure(self, problem: str, trials: Iterable[Trial] = ()) -> TuningError:
        report = Report(best={}, trials=tuple(trials), source="tuned", checked="none")
        return self.error(f"{self.name} {problem}", report)

    @functools.cached_property
    def _fixed_terms(self) -> TuningSettings:
        options, config_set = self.options, self.config_set
        budget = options.budget_for(is_list=isinstance(config_set.declared, list))
        timer, seconds = timer_id(options, self._all_code), options.max_seconds or math.inf
        return TuningSettings(timer, self._check_id(), budget, seconds, *config_set.extent)

    @property
    def _all_code(self) -> list[object]:
        return [self.backend.fn, *self.options.functions, *self.config_set.hooks]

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


@dataclass(frozen=True)
class Request:
    """One call that needs a config."""

    spec: KernelSpec
    mode: Mode
    call: Call
    signature: Mapping[str, Json]
    allowed: ConfigView
    store: Store

    @functools.cached_property
    def key(self) -> Key:
        return self.spec.key(self.call, self.signature)

    def require_configs(self) -> list[Config]:
        """The first two that are allowed."""
        if not (configs := list(itertools.islice(self.allowed, 2))):
            raise self.spec.failure(f"has no config to try: {self.allowed.filter} left none for {self.call.describe()}")
        return configs

    def only_config(self) -> Config | None:
        """The only allowed config, unless the user's own check or a supervisor wants it tried."""
        first, *others = self.require_configs()
        return None if others or self.spec.options.checks_explicitly or self.mode.supervisor else first


@dataclass(frozen=True)
class Selection:
    config: Config
    report: Report
    cacheable: bool = True  # False for a stopgap, which must not be remembered.

    @classmethod
    def unmeasured(cls, config: Config) -> Selection:
        return cls(config, Report(best=dict(config), trials=(), source="fallback", checked="none"))


Chosen = tuple[Selection, Compiled | None]  # With the built config, if choosing it meant building it.
