"""The timers for configs: a race by default, or a fixed schedule or `do_bench` if the decorator asks."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from autotune.core.fingerprint import code_hash
from autotune.core.options import Options
from autotune.runners.wrapped_clock import QUANTILES, WrappedClock, only_wraps_default
from profiler import race
from profiler.clocks import EventClock, Task, clock_for
from profiler.device import Device
from profiler.timing import Schedule, measure

_BRIEF_SECONDS, _MOST_BRIEF_ROUNDS = 0.004, 12


@dataclass(frozen=True)
class Time:
    us: float
    spread_us: float | None


@dataclass(frozen=True, eq=False)
class Job:
    """A config's task to time. `attempt(work)` returns `work()`, or blames the config and returns None on an error."""

    task: Task
    attempt: Callable[[Callable[[], Any]], Any]


class Timer(Protocol):
    is_simplified: bool
    margin: float  # The factor by which a job may seem slower than the best, and still win in `finalize`.

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        """The times of the jobs that do not fail, each as soon as it is known."""

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        """More exact times, if the timer has any, for jobs that this process or another has already timed."""

    def simplify(self) -> None:
        """From now on use no flush buffer, graph or `do_bench`, which need memory. The finalists are timed again."""


def timer_for(options: Options, device: Device, *, is_brief: bool = False) -> Timer:
    is_chosen = not only_wraps_default(options.do_bench) if options.do_bench else schedule_of(options) is not None
    if is_chosen:
        return _FixedTimer(options, device)
    return (_BriefTimer if is_brief else _RaceTimer)(device, options.do_bench)


def timer_id(options: Options, beside: Sequence[object]) -> str:
    if options.do_bench:
        return f"do_bench#{code_hash(options.do_bench, beside=beside)}"
    asked = {name: getattr(options, name) for name in ("warmup_iters", "iters", "warmup", "rep")}
    fixed = [f"{name}={value}" for name, value in asked.items() if value is not None]
    return ",".join([*fixed, *["use_cuda_graph"] * options.use_cuda_graph]) or "race"


def schedule_of(options: Options) -> Schedule | None:
    counts: dict[str, Any] = {"warmup_iters": options.warmup_iters, "iters": options.iters}
    if options.warmup is not None or options.rep is not None or options.use_cuda_graph:  # Triton's defaults.
        warmup, rep = 25 if options.warmup is None else options.warmup, 100 if options.rep is None else options.rep
        return Schedule(**counts, warmup_ms=warmup, measure_ms=rep)
    return Schedule(**counts) if counts != dict.fromkeys(counts) else None


class _FixedTimer:
    margin, is_simplified = 1.0, False

    def __init__(self, options: Options, device: Device) -> None:
        self._options, self._device = options, device

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        for job in jobs:
            if (taken := job.attempt(functools.partial(self._time, job.task))) is not None:
                yield job, taken

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        return self.time(jobs if self.is_simplified else (), math.inf)

    def simplify(self) -> None:
        self.is_simplified = True

    def _time(self, task: Task) -> Time:
        options, in_full = self._options, not self.is_simplified
        if options.do_bench and in_full:
            return _from_do_bench(options.do_bench(task, quantiles=QUANTILES))
        # A clock for each task, so that no graph holds memory afterwards.
        clock = clock_for(self._device, flush_l2=in_full, cuda_graph=in_full and options.use_cuda_graph)
        timing = measure(clock, task, schedule_of(options) or Schedule())
        return Time(timing.median_us, timing.spread_us)


class _RaceTimer:
    margin, is_simplified = race.STEADY_MARGIN, False

    def __init__(self, device: Device, wrapper: Callable[..., Any] | None) -> None:
        self._clock, self._wrapper = clock_for(device), wrapper
        self._lanes: dict[Job, race.Lane] = {}

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        self._run_heats(jobs, cutoff)
        return self._times(jobs)

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        if self.is_simplified:  # Some lanes may have been timed with a flush.
            self._lanes = {}
        self._run_heats([job for job in jobs if job not in self._lanes], math.inf)
        race.run_final([self._lanes[job] for job in jobs])
        return self._times(jobs)

    def simplify(self) -> None:
        self.is_simplified = True
        if isinstance(self._clock, EventClock):
            self._clock.flush_l2 = False

    def _run_heats(self, jobs: Sequence[Job], cutoff: float) -> None:
        self._lanes |= {job: self._lane(job) for job in jobs}
        race.run_heats([self._lanes[job] for job in jobs], cutoff)

    def _lane(self, job: Job) -> race.Lane:
        sample = (WrappedClock(self._clock, self._wrapper) if self._wrapper else self._clock).sample
        return race.Lane(lambda count: job.attempt(lambda: sample(job.task, count)) or [])

    def _times(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        return ((job, Time(lane.us, lane.spread_us)) for job in jobs if not (lane := self._lanes[job]).failed)


class _BriefTimer(_RaceTimer):
    """For a few configs that their checks have warmed up: rounds in turn for a few milliseconds, and no final."""

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        return iter(()) if self._lanes.keys() >= set(jobs) else self.time(jobs, math.inf)

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        self._lanes = {job: self._lane(job) for job in jobs}
        lanes, deadline = list(self._lanes.values()), time.monotonic() + _BRIEF_SECONDS
        for _ in range(_MOST_BRIEF_ROUNDS):
            for lane in lanes:
                lane.take_turn()
            if time.monotonic() > deadline or any(lane.failed for lane in lanes):
                break
        # A burst of other work only ever adds time.
        return ((job, Time(min(lane.turns), None)) for job, lane in self._lanes.items() if not lane.failed)


def _from_do_bench(milliseconds: Any) -> Time:
    """The `Time` for what `do_bench` returned: the quantiles that were asked for, or a single time."""
    if milliseconds is None:
        raise TypeError("do_bench returned None; it must return milliseconds")
    median, *others = (float(ms) * 1e3 for ms in np.ravel(milliseconds))
    if not 0 <= median < math.inf:
        raise ValueError(f"do_bench gave the time {median}")
    spread = abs(others[1] - others[0]) if len(others) == 2 else math.nan
    return Time(median, spread if math.isfinite(spread) else None)
