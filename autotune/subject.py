"""What is tuned: a kernel, and one call of it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.backends import Backend
from autotune.cache import Store
from autotune.cache.entry import Key
from autotune.call import Call
from autotune.candidates import Allowed, Candidates
from autotune.fingerprint import Fingerprint, Json, digest, fingerprint
from autotune.options import Options
from autotune.reuse import CONSENSUS, UNCHECKED, Terms
from autotune.runners.timers import timer_id


@dataclass(frozen=True)
class Subject:
    """A kernel, and how it is to be tuned. Fingerprints wait for its first call, when its helpers exist."""

    name: str
    backend: Backend
    options: Options
    candidates: Candidates

    @functools.cached_property
    def code(self) -> Fingerprint:
        return fingerprint(self.backend.fn, beside=self._all_code)

    @property
    def terms(self) -> Terms:
        return dataclasses.replace(self._fixed_terms, timeout=self.options.time_limit)

    def changed(self, changes: Mapping[str, Any]) -> Subject:
        changed = dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))
        vars(changed)["code"] = self.code
        return changed

    @functools.cached_property
    def _fixed_terms(self) -> Terms:
        options, candidates = self.options, self.candidates
        budget = options.budget_for(is_list=isinstance(candidates.declared, list))
        timer, seconds = timer_id(options, self._all_code), options.max_seconds or math.inf
        return Terms(timer, self._check_id(), budget, seconds, *candidates.extent)

    @property
    def _all_code(self) -> list[object]:
        return [self.backend.fn, *self.options.functions, *self.candidates.hooks]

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
class Case:
    """One call that needs a config."""

    subject: Subject
    call: Call
    signature: Mapping[str, Json]
    allowed: Allowed
    store: Store

    @functools.cached_property
    def key(self) -> Key:
        subject, identity = self.subject, self.subject.backend.identity(self.call)
        where = {"device": identity.device, "compiler": identity.compiler}
        return Key(kernel=subject.name, code=subject.code.digest, signature=self.signature, **where)
