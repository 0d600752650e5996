"""`bench`, which times one function."""

import contextlib
import math
import numbers
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from profiler.clocks import Clock, Task, clock_for
from profiler.device import Device, Gpu, current_device, device_at

_LEAST_WARMUP_US = 100.0
_LEAST_RUNS, _MOST_RUNS = 5, 1000


@dataclass(frozen=True)
class Timing:
    """The times of single runs, in microseconds, in the order of the runs."""

    samples: tuple[float, ...] = field(repr=False)

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples)

    @property
    def p20_us(self) -> float:
        return self.quantile(0.2)

    @property
    def p80_us(self) -> float:
        return self.quantile(0.8)

    @property
    def spread_us(self) -> float:
        """The width of the middle 60% of the runs."""
        return self.p80_us - self.p20_us

    def quantile(self, fraction: float) -> float:
        if not 0 <= fraction <= 1:
            raise ValueError(f"a quantile is from 0 to 1; got {fraction!r}")
        ordered = sorted(self.samples)
        position = fraction * (len(ordered) - 1)
        low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
        return low + (high - low) * (position % 1)

    def __repr__(self) -> str:
        return f"Timing(median_us={self.median_us:.2f}, spread_us={self.spread_us:.2f}, runs={len(self.samples)})"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The lengths of the warm-up and of the measurement. A count of runs, where given, replaces the time."""

    warmup_iters: int | None = None
    iters: int | None = None
    warmup_ms: float = 10.0
    measure_ms: float = 40.0

    def __post_init__(self) -> None:
        for name, count, least in ("warmup_iters", self.warmup_iters, 0), ("iters", self.iters, 1):
            if count is not None and (not isinstance(count, numbers.Integral) or count < least):
                raise ValueError(f"{name} must be a whole number, {least} or more; got {count!r}")


def bench(
    fn: Callable[[], object],
    *,
    warmup_iters: int | None = None,
    iters: int | None = None,
    flush_l2: bool = True,
    cuda_graph: bool = False,
    device: torch.device | str | None = None,
) -> Timing:
    """Time `fn()`: with device events on a GPU, else with the host's clock.

    `device` is where `fn` works. The default is the current GPU if the program uses a GPU.
    """
    if not callable(fn):
        raise TypeError(f"bench takes a function of no arguments, as in bench(lambda: f(x)); got {type(fn).__name__}")
    schedule = Schedule(warmup_iters=warmup_iters, iters=iters)
    if warmup_iters is None:
        fn()  # The first call may compile, or be the program's first use of the GPU.
    target: Device = current_device() if device is None else device_at(device)
    if cuda_graph and not isinstance(target, Gpu):
        raise ValueError("cuda_graph=True needs a GPU, and this program is not using one")
    with target.selected():
        if flush_l2 and isinstance(target, Gpu):
            with contextlib.suppress(torch.OutOfMemoryError):
                return measure(clock_for(target, cuda_graph=cuda_graph), Task(fn), schedule)
            warnings.warn("the GPU has no room for the flush buffer, so the cache is not flushed", stacklevel=2)
            target.release_cached_memory()
        return measure(clock_for(target, flush_l2=False, cuda_graph=cuda_graph), Task(fn), schedule)


def measure(clock: Clock, task: Task, schedule: Schedule) -> Timing:
    if schedule.warmup_iters is None:
        _run_for(clock, task, max(schedule.warmup_ms * 1e3, _LEAST_WARMUP_US), least=1)
    else:
        clock.sample(task, schedule.warmup_iters)
    if schedule.iters is None:
        return Timing(tuple(_run_for(clock, task, schedule.measure_ms * 1e3, least=_LEAST_RUNS)))
    return Timing(tuple(clock.sample(task, schedule.iters)))


def _run_for(clock: Clock, task: Task, total_us: float, least: int) -> list[float]:
    """The times of runs that add up to `total_us`. A short kernel stops at `_MOST_RUNS`, after `_LEAST_WARMUP_US`."""
    samples = clock.sample(task, least)
    while (spent := sum(samples)) < (total_us if len(samples) < _MOST_RUNS else _LEAST_WARMUP_US):
        needed = (total_us - spent) / max(spent / len(samples), 0.01)
        samples += [max(us, 0.001) for us in clock.sample(task, min(math.ceil(needed), len(samples), 256))]
    return samples
