"""The part of a background tuning that needs no data: choosing the next configs, and building them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import time
import weakref
from collections.abc import Sequence

from autotune.base import settings
from autotune.core.config import Config
from autotune.core.hollow import without_data
from autotune.core.protocols import Compiled
from autotune.runners.compile_pool import ThreadState
from autotune.runners.idle_threads import IdleThreads, Task
from autotune.runners.request import Built
from autotune.tuning.cache_policy import CacheLookup, ResumePlan
from autotune.tuning.policy import default_policy
from autotune.tuning.predictions import refit
from autotune.tuning.request import Request
from autotune.tuning.search_plan import strategy_for
from autotune.tuning.session import search_of

_BATCH = 4  # Of a search that learns.


class Job:
    """One key's background tuning. It keeps a call's layout, and none of its data."""

    def __init__(self, request: Request, fallback: Config, binary: object) -> None:
        self.fallback = fallback
        self.rechecks = request.cached.can_recheck
        self.calls, self.last_call, self.us = 1, time.monotonic(), math.inf
        self.waiting: dict[str, Config] = {}  # Chosen and not yet tried, in order.
        self.tried: set[str] = set()
        self.is_exhausted = self._is_choosing = False
        self.unlike = self.in_vain = 0  # Turns that came to nothing, for lack of the right call or of real data.
        self.build_for(request, binary)
        with threads.changed:
            jobs.add(self)
        threads.wake()

    @property
    def cost(self) -> tuple[float, int]:
        """Its calls' time so far. A job that has had no slice goes first, to learn that."""
        return self.calls * self.us, self.calls

    def build_for(self, request: Request, binary: object) -> None:
        """Build for calls like this one, for which the fallback compiled to `binary`."""
        call, device = without_data(request.call), request.spec.backend.device(request.call)
        allowed = request.allowed.for_call(call)
        with threads.changed:
            self.binary, self.built, self._building = binary, dict[str, Built](), set[str]()
            self.request = dataclasses.replace(request, call=call, allowed=allowed)
            self._cached = request.cached.among(allowed)
            self._state, self._context = ThreadState(device), contextvars.copy_context()
        threads.wake()

    def follow(self, cached: CacheLookup) -> None:
        """Take note of the key's latest entry, to which other processes may have added."""
        with threads.changed:
            self._cached = cached.among(self.request.allowed)
            for id, record in cached.records.items():
                if not cached.is_in_doubt(record) and not (self.rechecks and id not in self.tried):
                    self.waiting.pop(id, None)
        threads.wake()

    def finish(self, configs: Sequence[Config], cached: CacheLookup) -> None:
        """Take note of a slice."""
        with threads.changed:
            self.tried.update(config.id for config in configs)
            self.waiting = {id: config for id, config in self.waiting.items() if id not in self.tried}
            self.us = (cached.records[cached.best.id].us if cached.best is not None else None) or self.us
            self.follow(cached)

    def stop(self) -> None:
        with threads.changed:
            jobs.discard(self)

    @property
    def can_go_on(self) -> bool:
        """Whether a call could make the next step."""
        return self.request.policy is default_policy() and (self.is_exhausted or bool(self.ready()))

    def ready(self) -> list[Config]:
        """The waiting configs that can be tried with no wait for a compiler."""
        if any(config.id not in self.built for config in self._in_every_slice()):
            return []
        return [config for config in list(self.waiting.values()) if config.id in self.built]

    def next_task(self) -> Task | None:
        if self.is_exhausted or self.request.policy is not default_policy():
            return None
        if not self.waiting and not self._is_choosing:
            self._is_choosing = True
            return self._choose
        for config in itertools.chain(self._in_every_slice(), self.waiting.values()):
            if config.id not in self._building:
                self._building.add(config.id)
                return functools.partial(self._build, self.request, self.built, config)
        return None

    def _in_every_slice(self) -> list[Config]:
        baseline = next(iter(self.request.defaults), None) if self.request.spec.settings.has_baseline else None
        return [config for config in (self._cached.best, baseline) if config is not None]

    def _choose(self) -> None:
        request, chosen = self.request, list[Config]()
        try:
            refit(request)
            plan, options = ResumePlan(self._cached, from_scratch=False), request.spec.options
            search = search_of(request, plan, strategy_for(options, request.allowed, request.spec.settings.budget))
            best = self._cached.best
            while not chosen and (asked := search.ask(_BATCH)):
                chosen = [
                    c for c in asked if c.id not in self.tried and (self.rechecks or best is None or c.id != best.id)
                ]
        finally:
            start = int(len(chosen) * settings.share_before_this_rank())  # So they fill Triton's cache for each other.
            with threads.changed:
                self.waiting = {config.id: config for config in chosen[start:] + chosen[:start]}
                self.is_exhausted, self._is_choosing = not chosen, False
                threads.changed.notify_all()

    def _build(self, request: Request, built: dict[str, Built], config: Config) -> None:
        spec, started = request.spec, time.perf_counter()
        may_skip = spec.settings.skips and all(config.id != each.id for each in self._in_every_slice())
        call = dataclasses.replace(request.call, may_skip=may_skip)
        result: Compiled | Exception
        try:
            with threads.delaying_exit() if spec.backend.kind == "triton" else contextlib.nullcontext():
                result = self._context.copy().run(self._state.run, spec.backend.build, config, call)
        except Exception as error:
            result = error
        built[config.id] = Built(result, time.perf_counter() - started)


def _next_task() -> Task | None:
    return next(filter(None, (job.next_task() for job in sorted(jobs, key=lambda job: job.cost, reverse=True))), None)


jobs: weakref.WeakSet[Job] = weakref.WeakSet()
threads = IdleThreads(_next_task)
