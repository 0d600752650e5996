"""The runner for this process: a pinned pool compiles, and the calling thread loads, checks and times."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import torch

from autotune.core.config import Config
from autotune.core.faults import ConfigFailed, Skipped, release_frames
from autotune.core.protocols import HEARTBEAT_SECONDS, Compiled, Observer, RunResult, step
from autotune.core.results import Status, Trial, fastest, ran_out_of_memory, resources_of
from autotune.runners import locks
from autotune.runners.checks.base import Unproven, most_rechecks
from autotune.runners.compile_pool import CompilePool
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from autotune.runners.locks import device_lock
from autotune.runners.memory_guard import MemoryGuard
from autotune.runners.request import RunRequest
from autotune.runners.timers import Job, Time, Timer, timer_for

# A crash loses the configs that were not yet timed, so they are timed this often. Timing pauses the compilers.
_CHECKPOINT_SECONDS, _CHECKPOINT_SECONDS_WHILE_COMPILING = 1.0, 30.0
_SLOWEST_HEALTHY_BUILD_SECONDS = 120.0
_MOST_EARLIER_FINALISTS = 8
_LAST_SLICE_RECHECKS = 4
_LEAST_GAIN = 1.03  # How much faster than a call site's own config another must be, so that noise does not replace it.

# By key id. A context variable, so that compile threads share it and the program's other threads do not.
tunings_under_way: ContextVar[Mapping[str, TrialLauncher]] = ContextVar("tunings", default=MappingProxyType({}))


class InProcessRunner:
    """A runner that uses the caller's own arguments. Leaving its `with` block always restores their data."""

    def __init__(self, request: RunRequest, observer: Observer, guard: MemoryGuard | None = None) -> None:
        self._request, self._observer, self._guard = request, observer, guard
        self._backend, self._call, self._options = request.backend, request.call, request.options
        self._device = self._backend.device(self._call)
        self._trials: dict[str, Trial] = {}
        self._running: dict[str, LoadedConfig] = {}  # The loaded configs that have not failed.
        self._jobs: dict[str, Job] = {}
        self._first_with: dict[Hashable, LoadedConfig] = {}
        self._duplicate_of: dict[str, Config] = {}
        self._timed_elsewhere: set[str] = set()  # Configs whose times are from another process.
        self._resources: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # Fields of each config's `Trial`.
        self._may_skip = self._options.strategy != "exhaustive"

    def __enter__(self) -> InProcessRunner:
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).clear)  # Tensors and buffers go now, even if a traceback keeps the runner.
            self._pool = stack.enter_context(CompilePool(self._device, self._options.workers))
            name, observer = self._request.name, self._observer
            launcher = TrialLauncher(name, self._device, self._call, self._options, observer, self._guard)
            stack.enter_context(self._device.keeping_stack_size())
            self._launcher = stack.enter_context(launcher)
            under_way = {**tunings_under_way.get(), self._request.key_id: launcher}
            stack.callback(tunings_under_way.reset, tunings_under_way.set(under_way))
            # A trial must not add to the autograd history of the caller's tensors.
            stack.enter_context(torch.no_grad())
            if part := self._request.slice:
                stack.callback(most_rechecks.reset, most_rechecks.set(_LAST_SLICE_RECHECKS * part.is_last))
            self._check = self._request.check(self._launcher)
            stack.callback(vars(self._check).clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def width(self) -> int:
        return self._pool.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        untimed: list[Config] = []
        since, left = time.monotonic(), len(configs)
        position = {config.id: at for at, config in enumerate(configs)}
        # Triton keeps its binaries on disk, so a crash would cost less than the pause.
        while_compiling = math.inf if self._backend.kind == "triton" else _CHECKPOINT_SECONDS_WHILE_COMPILING
        for config, is_compiling in self._load_each(self._longest_first(configs)):
            left -= 1
            if config.id in self._trials:
                yield self._trial(config)
            else:
                untimed.append(config)
            timeout = while_compiling if is_compiling else _CHECKPOINT_SECONDS
            if untimed and (not left or time.monotonic() - since > timeout):
                untimed.sort(key=lambda config: position[config.id])
                leader = fastest(self._trials.values())
                yield from self._measure(untimed, min(cutoff, leader.us if leader and leader.us else math.inf))
                untimed, since = [], time.monotonic()

    def finalize(self, trials: Sequence[Trial]) -> RunResult:
        for trial in trials:
            self._resources[trial.config.id] = resources_of(trial) | self._resources[trial.config.id]
            if trial.config.id not in self._trials and trial.config.id not in self._duplicate_of:
                self._trials[trial.config.id] = trial
                self._timed_elsewhere.add(trial.config.id)
        reviewed: set[LoadedConfig] = set()
        while fastest(self._trials.values()) or self._try_skipped():
            with self._recording_failure():
                self._load_earlier_trials()
                if unreviewed := [loaded for loaded in self._running.values() if loaded not in reviewed]:
                    self._reject(lambda: self._check.review(unreviewed))
                    reviewed.update(unreviewed)
                finalists = [self._jobs[id] for id in self._running if id not in self._timed_elsewhere]
                deque(self._time(finalists, self._timer.finalize), maxlen=0)
                if self._confirm_leader():
                    break
        final = [self._trial(trial.config) for trial in trials]
        best = self._leader(final)
        winner = self._running[self._duplicate_of.get(best.config.id, best.config).id].compiled if best else None
        return RunResult(
            final, best.config.id if best else None, self._check.no_majority, self._check.recheck_on, winner
        )

    def _try_skipped(self) -> bool:
        """Build the configs that were skipped, now that no other works. Returns whether one of them does."""
        skipped = [trial.config for trial in self._trials.values() if trial.status == "skipped"]
        for config in skipped:
            del self._trials[config.id]
            self._timed_elsewhere.discard(config.id)
        self._may_skip = False
        deque(self.evaluate(skipped, math.inf), maxlen=0)
        return fastest(self._trials.values()) is not None

    def _leader(self, trials: Collection[Trial]) -> Trial | None:
        """The trial that wins as things stand: the fastest, unless the baseline stays."""
        best, baseline = fastest(trials), fastest(trial for trial in trials if self._is_baseline(trial.config))
        if best is None or baseline is None:
            return best
        gain = _LEAST_GAIN if self._request.has_call_site else 1.0
        return baseline if self._check.was_in_vain or (best.us or 0) * gain > (baseline.us or 0) else best

    def _is_baseline(self, config: Config) -> bool:
        return self._request.baseline is not None and config.id == self._request.baseline.id

    def _longest_first(self, configs: Sequence[Config]) -> Sequence[Config]:
        """An order in which the compile threads end together. The first config, which may be the baseline, stays."""
        effort = getattr(self._backend, "effort", None)
        return [*configs[:1], *sorted(configs[1:], key=effort, reverse=True)] if effort else configs

    def _load_each(self, configs: Sequence[Config]) -> Iterator[tuple[Config, bool]]:
        """Load and check each config. Yields the config, and whether other configs are still compiling."""
        builds = deque(map(self._start_building, configs))
        for config in configs:
            self._wait_for(builds[0])
            with device_lock(self._options.device_lock_file, alone=False), self._recording_failure():
                self._launcher.making_room(functools.partial(self._load_and_check, config, builds.popleft()))
            if (failure := self._trials.get(config.id)) and ran_out_of_memory(failure.message):
                self._release(config)
            yield config, not all(build.done() for build in reversed(builds))

    def _start_building(self, config: Config) -> concurrent.futures.Future[Compiled]:
        built = self._request.slice.built.get(config.id) if self._request.slice else None
        if built is None or (isinstance(built.result, Skipped) and not self._may_skip):
            return self._pool.submit(self._build, config)
        if self._compiles:
            self._resources[config.id]["compile_s"] = round(built.seconds, 4)
        build: concurrent.futures.Future[Compiled] = concurrent.futures.Future()
        (build.set_exception if isinstance(built.result, Exception) else build.set_result)(built.result)  # type: ignore[arg-type]
        return build

    @property
    def _compiles(self) -> bool:
        return self._backend.kind != "function" and not getattr(self._backend, "interpreted", False)

    def _build(self, config: Config) -> Compiled:
        is_new = config.id not in self._trials
        may_skip = self._may_skip and is_new and not self._is_baseline(config)
        is_compiled = is_new and self._compiles
        started, resources = time.perf_counter(), self._resources  # After Ctrl-C, this may outlive the runner.
        try:
            with step(self._observer, config, "compiling"):
                return self._backend.build(config, dataclasses.replace(self._call, may_skip=may_skip))
        finally:
            if is_compiled:
                resources[config.id]["compile_s"] = round(time.perf_counter() - started, 4)

    def _wait_for(self, build: concurrent.futures.Future[Compiled]) -> None:
        deadline = time.monotonic() + _SLOWEST_HEALTHY_BUILD_SECONDS
        while concurrent.futures.wait([build], HEARTBEAT_SECONDS).not_done:
            if time.monotonic() < deadline:
                self._observer.heartbeat()

    def _load_and_check(self, config: Config, build: concurrent.futures.Future[Compiled]) -> None:
        """Load one config, and check its first run."""
        self._resources[config.id] |= getattr(build.exception() or build.result(), "resources", {})
        if isinstance(build.exception(), Skipped):
            return self._fail(config, "skipped", str(build.exception()))
        with self._launcher.blaming(config, "loading"), self._launcher.telling_hooks_of_failure(config, self._call):
            if self._launcher.offloader.on_host and isinstance(build.exception(), torch.OutOfMemoryError):
                build = self._pool.submit(self._build, config)  # Our copies may have taken its memory.
            compiled = build.result()
            launch_key = compiled.launch_key(self._call), config.pre_hook
            if (first := None if self._is_baseline(config) else self._first_with.get(launch_key)) is None:
                compiled.load()
            self._resources[config.id] |= getattr(first.compiled if first else compiled, "resources", {})
        if first is not None and first.config is not config:
            self._duplicate_of[config.id] = first.config
            self._trials.pop(config.id, None)
            return
        loaded = self._first_with[launch_key] = self._launcher.admit(config, compiled, self._call)
        self._check.prepare(loaded)
        if problem := self._check.judge(loaded, self._launcher.first_run(loaded)):
            return self._rule_out(config, problem)
        self._jobs[config.id] = Job(self._launcher.timed_task(loaded), functools.partial(self._attempt, config))
        self._running[config.id] = loaded

    def _release(self, config: Config) -> None:
        self._first_with = {key: first for key, first in self._first_with.items() if first.config is not config}
        self._device.release_cached_memory()

    def _measure(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        if self._request.screens and (fresh := [self._running[c.id] for c in configs if c.id in self._running]):
            with self._recording_failure():
                self._reject(lambda: self._check.screen(list(self._running.values()), fresh))
        waiting = {config.id: config for config in configs}
        jobs = [self._jobs[id] for id in waiting if id in self._running]
        for id in self._time(jobs, lambda jobs: self._timer.time(jobs, cutoff)):
            yield self._trial(waiting.pop(id))
        yield from map(self._trial, waiting.values())

    def _load_earlier_trials(self) -> None:
        """Load the configs that passed in another process, if they have a vote or a chance to win."""
        passed = sorted((trial for trial in self._trials.values() if trial.status == "ok"), key=lambda t: t.us or 0)
        close = [trial.config for trial in passed if (trial.us or 0) <= (passed[0].us or 0) * self._timer.margin]
        finalists = [config for config in close[:_MOST_EARLIER_FINALISTS] if not self._is_baseline(config)]
        finalists += [trial.config for trial in passed if self._is_baseline(trial.config)]
        needed = [trial.config for trial in passed] if self._check.needs_all else finalists
        deque(self._load_each([config for config in needed if config.id not in self._running]), maxlen=0)
        self._timed_elsewhere.difference_update(config.id for config in finalists)

    def _reject(self, find_problems: Callable[[], Any]) -> None:
        with device_lock(self._options.device_lock_file, alone=False):
            problems = self._launcher.making_room(find_problems)
        for loaded, problem in problems.items():
            self._rule_out(loaded.config, problem)

    def _confirm_leader(self) -> bool:
        best = self._leader(self._trials.values())
        if best is None or best.config.id in self._timed_elsewhere:
            return False
        leader = self._running[best.config.id]
        with device_lock(self._options.device_lock_file, alone=False):
            if problem := self._launcher.making_room(lambda: self._check.recheck(leader)):
                self._rule_out(leader.config, problem)
                return False
            if self._leader(self._trials.values()) is not best:  # The check has turned out to be in vain.
                return False
            self._launcher.making_room(lambda: self._launcher.finish(leader))
        return True

    def _time(self, jobs: Sequence[Job], how: Callable[[Sequence[Job]], Iterator[tuple[Job, Time]]]) -> Iterator[str]:
        """Yields the id of each config that gets a time."""
        if not jobs:
            return
        ids = {job: id for id, job in self._jobs.items()}
        self._launcher.snapshot.restore()
        with locks.timing(), device_lock(self._options.device_lock_file, alone=True):
            for job, taken in how(jobs):
                config = self._running[ids[job]].config
                self._trials[config.id] = Trial(config=config, status="ok", us=taken.us, spread_us=taken.spread_us)
                yield config.id

    @functools.cached_property
    def _timer(self) -> Timer:
        return timer_for(self._options, self._device, is_brief=self._request.slice is not None)

    def _attempt(self, config: Config, work: Callable[[], Any]) -> Any:
        with self._recording_failure():
            return self._launcher.making_room(lambda: self._launcher.attempt(config, work, "timing"), self._timer)
        return None

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except ConfigFailed as failure:
            self._fail(failure.config, "error", str(failure))
            release_frames(failure)

    def _rule_out(self, config: Config, problem: str) -> None:
        timed = self._trials.get(config.id)
        self._fail(config, problem.status if isinstance(problem, Unproven) else "wrong", str(problem))
        if timed and isinstance(problem, Unproven):
            self._trials[config.id] = dataclasses.replace(timed, status=problem.status, message=str(problem))

    def _fail(self, config: Config, status: Status, message: str) -> None:
        self._running.pop(config.id, None)
        self._trials[config.id] = Trial(config=config, status=status, message=message)

    def _trial(self, config: Config) -> Trial:
        measured = self._duplicate_of.get(config.id, config)
        trial = dataclasses.replace(self._trials[measured.id], config=config, **self._resources[config.id])
        if (loaded := self._running.get(measured.id)) is None:
            return trial
        note = "" if measured is config else f"same binary and launch as {measured}"
        checked, deviation = self._check.checked(loaded), self._check.deviation(loaded)
        return dataclasses.replace(trial, checked=checked, deviation=deviation, message=note)
