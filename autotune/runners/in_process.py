"""The runner for this process: a pinned pool compiles, and the calling thread loads, checks and times."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from autotune.backends import Backend, Candidate
from autotune.call import Call
from autotune.checks import Check
from autotune.config import Config
from autotune.options import Options
from autotune.results import Status, Trial
from autotune.runners import quiet
from autotune.runners.pool import PinnedPool
from autotune.runners.timers import Job, Time, Timer, timer_for
from autotune.runners.workbench import ConfigFailed, Entrant, Workbench


class InProcessRunner:
    """Use it in a `with` block: the caller's data is put back on the way out, however that comes."""

    def __init__(
        self,
        backend: Backend,
        call: Call,
        options: Options,
        make_check: Callable[[Workbench], Check],
        on_step: Callable[[str, Config], None],
        *,
        screens: bool,
    ) -> None:
        """If it `screens`, each batch is checked in full before its trials go out, for a search that learns."""
        self._screens = screens
        self._backend, self._call, self._options = backend, call, options
        self._device = backend.device(call)
        self._make_check, self._on_step = make_check, on_step
        self._trials: dict[str, Trial] = {}
        self._running: dict[str, Entrant] = {}  # Those that have not failed.
        self._jobs: dict[str, Job] = {}
        self._first_with: dict[Hashable, Entrant] = {}
        self._twin_of: dict[str, Config] = {}
        self._timed: set[str] = set()

    def __enter__(self) -> InProcessRunner:
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).clear)  # Tensors and buffers go now, even if a traceback keeps the runner.
            self._pool = stack.enter_context(PinnedPool(self._device, self._options.workers))
            self._bench = stack.enter_context(Workbench(self._device, self._call, self._options))
            # A trial must not add to the autograd history of the caller's tensors.
            stack.enter_context(torch.no_grad())
            self._check = self._make_check(self._bench)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def width(self) -> int:
        return self._pool.width

    @property
    def is_split(self) -> bool:
        """Whether the configs voted, and no majority agreed."""
        return self._check.is_split

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        builds = [self._pool.submit(self._backend.build, config, self._call) for config in configs]
        for config in configs:
            with self._costing_one_config():
                self._enter(config, builds.pop(0))
            self._on_step("compiling", config)
        if self._screens and (fresh := [self._running[config.id] for config in configs if config.id in self._running]):
            with self._costing_one_config():
                for entrant, problem in self._check.screen(list(self._running.values()), fresh).items():
                    self._fail(entrant.config, "wrong", problem)
        jobs = [self._jobs[config.id] for config in configs if config.id in self._running]
        self._time(lambda timer: timer.time(jobs, cutoff))
        return map(self._trial, configs)

    def settle(self, trials: Sequence[Trial]) -> list[Trial]:
        reviewed = False
        while self._running:
            with self._costing_one_config():
                if not reviewed:
                    for entrant, problem in self._check.review(list(self._running.values())).items():
                        self._fail(entrant.config, "wrong", problem)
                    reviewed = True
                self._time(lambda timer: timer.settle([self._jobs[id] for id in self._running]))
                if self._running and self._confirm_leader():
                    break
        return [self._trial(trial.config) for trial in trials]

    def candidate(self, config: Config) -> Candidate:
        """What was built for a config that passed, so that the winner is not built twice."""
        return self._running[self._twin_of.get(config.id, config).id].candidate

    def _enter(self, config: Config, build: Future[Candidate]) -> None:
        """Load one config, and check its first run."""
        with self._bench.blaming(config):
            candidate = build.result()
            launch_key = candidate.launch_key(self._call), config.pre_hook
        if (first := self._first_with.get(launch_key)) is not None:
            self._twin_of[config.id] = first.config
            return
        with self._bench.blaming(config):
            candidate.load()
        entrant = self._first_with[launch_key] = self._bench.admit(config, candidate, self._call)
        self._check.prepare(entrant)
        if problem := self._check.judge(entrant, self._bench.first_run(entrant)):
            return self._fail(config, "wrong", problem)
        self._jobs[config.id] = Job(self._bench.timed_task(entrant), functools.partial(self._attempt, config))
        self._running[config.id] = entrant

    def _confirm_leader(self) -> bool:
        leader = min(self._running.values(), key=lambda entrant: self._trials[entrant.config.id].us or 0)
        if problem := self._check.recheck(leader):
            self._fail(leader.config, "wrong", problem)
            return False
        self._bench.finish(leader)
        return True

    def _time(self, work: Callable[[Timer], Mapping[Job, Time]]) -> None:
        if not self._running:
            return
        self._bench.snapshot.restore()
        with quiet.timing():
            times = work(self._timer)
        for id, entrant in self._running.items():
            if time := times.get(self._jobs[id]):
                self._trials[id] = Trial(config=entrant.config, status="ok", us=time.us, spread_us=time.spread_us)

    @functools.cached_property
    def _timer(self) -> Timer:
        return timer_for(self._options, self._device)

    def _attempt(self, config: Config, work: Callable[[], Any]) -> Any:
        if config.id not in self._timed:
            self._timed.add(config.id)
            self._on_step("timing", config)
        with self._costing_one_config(), self._bench.blaming(config):
            result = work()
            self._device.synchronize()
            return result
        return None

    @contextlib.contextmanager
    def _costing_one_config(self) -> Iterator[None]:
        try:
            yield
        except ConfigFailed as failure:
            self._fail(failure.config, "error", str(failure))

    def _fail(self, config: Config, status: Status, message: str) -> None:
        self._running.pop(config.id, None)
        self._trials[config.id] = Trial(config=config, status=status, message=message)

    def _trial(self, config: Config) -> Trial:
        measured = self._twin_of.get(config.id, config)
        trial = dataclasses.replace(self._trials[measured.id], config=config)
        if trial.status != "ok":
            return trial
        note = "" if measured is config else f"same binary and launch as {measured}"
        entrant, check = self._running[measured.id], self._check
        return dataclasses.replace(
            trial, checked=check.checked(entrant), deviation=check.deviation(entrant), message=note
        )
