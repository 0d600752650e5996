"""How entrants are timed: a race by default, or as the decorator asks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from autotune.core.fingerprint import fingerprint
from autotune.core.options import Options
from profiler import race
from profiler.clocks import Task, clock_for
from profiler.device import Device
from profiler.timing import Schedule, measure


@dataclass(frozen=True)
class Time:
    us: float
    spread_us: float | None


@dataclass(frozen=True, eq=False)
class Job:
    """`attempt(work)` does some timing of `task`; if that raises, it blames the config and returns None."""

    task: Task
    attempt: Callable[[Callable[[], Any]], Any]


class Timer(Protocol):
    margin: float  # How many times slower than the best a job may have seemed, and yet win when it settles.

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        """The times of the jobs that do not fail, each as soon as it is known."""

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        """Better times, if there are any to be had, for jobs that were timed before, here or elsewhere."""


def timer_for(options: Options, device: Device) -> Timer:
    if do_bench := options.do_bench:
        return _Once(lambda task: _from_do_bench(do_bench(task, quantiles=(0.5, 0.2, 0.8))))
    clock = clock_for(device, cuda_graph=options.use_cuda_graph)
    if (schedule := schedule_of(options)) is None:
        return _Race(clock.sample)

    def on_schedule(task: Task) -> Time:
        timing = measure(clock, task, schedule)
        return Time(timing.median_us, timing.spread_us)

    return _Once(on_schedule)


def timer_id(options: Options, beside: Sequence[object]) -> str:
    if options.do_bench:
        return f"do_bench#{fingerprint(options.do_bench, beside=beside).digest}"
    asked = {name: getattr(options, name) for name in ("warmup_iters", "iters", "warmup", "rep")}
    fixed = [f"{name}={value}" for name, value in asked.items() if value is not None]
    return ",".join([*fixed, *["use_cuda_graph"] * options.use_cuda_graph]) or "race"


def schedule_of(options: Options) -> Schedule | None:
    counts: dict[str, Any] = {"warmup_iters": options.warmup_iters, "iters": options.iters}
    if options.warmup is not None or options.rep is not None or options.use_cuda_graph:  # Triton's defaults.
        warmup, rep = 25 if options.warmup is None else options.warmup, 100 if options.rep is None else options.rep
        return Schedule(**counts, warmup_ms=warmup, measure_ms=rep)
    return Schedule(**counts) if counts != dict.fromkeys(counts) else None


class _Once:
    margin = 1.0

    def __init__(self, time: Callable[[Task], Time]) -> None:
        self._time = time

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        for job in jobs:
            if (time := job.attempt(functools.partial(self._time, job.task))) is not None:
                yield job, time

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        return iter(())


class _Race:
    margin = race.STEADY_MARGIN

    def __init__(self, sample: Callable[[Task, int], list[float]]) -> None:
        self._sample = sample
        self._lanes: dict[Job, race.Lane] = {}

    def time(self, jobs: Sequence[Job], cutoff: float) -> Iterator[tuple[Job, Time]]:
        self._run_heats(jobs, cutoff)
        return self._times(jobs)

    def finalize(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        self._run_heats([job for job in jobs if job not in self._lanes], math.inf)
        race.run_final([self._lanes[job] for job in jobs])
        return self._times(jobs)

    def _run_heats(self, jobs: Sequence[Job], cutoff: float) -> None:
        self._lanes |= {job: self._lane(job) for job in jobs}
        race.run_heats([self._lanes[job] for job in jobs], cutoff)

    def _lane(self, job: Job) -> race.Lane:
        sample = self._sample
        return race.Lane(lambda count: job.attempt(lambda: sample(job.task, count)) or [])

    def _times(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Time]]:
        return ((job, Time(lane.us, lane.spread_us)) for job in jobs if not (lane := self._lanes[job]).failed)


def _from_do_bench(milliseconds: Any) -> Time:
    """It gives the quantiles that were asked for, or just one time."""
    if milliseconds is None:
        raise TypeError("do_bench returned None; it must return milliseconds")
    median, *others = (float(ms) * 1e3 for ms in np.ravel(milliseconds))
    if not 0 <= median < math.inf:
        raise ValueError(f"do_bench gave the time {median}")
    spread = abs(others[1] - others[0]) if len(others) == 2 else math.nan
    return Time(median, spread if math.isfinite(spread) else None)
