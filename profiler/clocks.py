"""Three ways to time single runs: the host's clock, device events, and graph replay."""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from profiler.device import Device, Gpu


@dataclass(frozen=True)
class Task:
    """A function to time, and the untimed steps before and after each of its runs."""

    run: Callable[[], object]
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None

    def __call__(self) -> object:
        self.before()
        result = self.run()
        self.after()
        return result


class Clock(Protocol):
    def sample(self, task: Task, count: int) -> list[float]:
        """Run the task `count` times, and return the microseconds of each run."""


def clock_for(device: Device, *, flush_l2: bool = True, cuda_graph: bool = False) -> Clock:
    if not isinstance(device, Gpu):
        return HostClock()
    events = EventClock(device, flush_l2)
    return GraphClock(device, events) if cuda_graph else events


class HostClock:
    def sample(self, task: Task, count: int) -> list[float]:
        samples = []
        with _no_garbage_collection():
            for _ in range(count):
                task.before()
                start = time.perf_counter_ns()
                task.run()
                samples.append((time.perf_counter_ns() - start) / 1e3)
                task.after()
        return samples


class EventClock:
    """A clock that records events on the current stream around each run.

    The device spins while the host queues the start event, the launch and the end event. Otherwise the device
    would reach the start event early, and the wait for Python would be counted as the kernel's time.
    """

    _LEAST_SPIN_US, _MOST_SPIN_US = 100.0, 2000.0

    def __init__(self, device: Gpu, flush_l2: bool) -> None:
        self._device, self.flush_l2 = device, flush_l2
        self._cycles_per_us = self._measure_spin()
        self._spin_us = 4 * self._LEAST_SPIN_US

    def sample(self, task: Task, count: int) -> list[float]:
        device = self._device
        # The buffer is not kept between calls, so that the checks in between can use its memory.
        flush = torch.empty(device.flush_bytes // 4, dtype=torch.int32, device=device.memory) if self.flush_l2 else None
        pairs = [(device.event(), device.event()) for _ in range(count)]
        with _no_garbage_collection():
            for start, end in pairs:
                task.before()
                if flush is not None:
                    flush.zero_()
                device.spin(int(self._spin_us * self._cycles_per_us))
                queued = time.perf_counter()
                start.record()
                task.run()
                end.record()
                host_us = (time.perf_counter() - queued) * 1e6
                self._spin_us = min(max(2 * host_us, self._LEAST_SPIN_US), self._MOST_SPIN_US)
                task.after()
        device.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairs]

    def _measure_spin(self) -> float:
        """Return the spin's cycles per microsecond: the core clock on NVIDIA, and 20 times fewer on some AMD cards."""
        cycles, start, end = 200_000, self._device.event(), self._device.event()
        self._device.spin(cycles)  # Loads the kernel, and hides the launch of the next.
        start.record()
        self._device.spin(cycles)
        end.record()
        self._device.synchronize()
        return cycles / max(float(start.elapsed_time(end)) * 1e3, 50.0)


class GraphClock:
    """A clock that times replays of a captured task. The task's `before` and `after` are captured and timed too."""

    def __init__(self, device: Gpu, events: EventClock) -> None:
        self._device, self._events = device, events
        self._task: Task | None = None
        self._graph: Any = None

    def sample(self, task: Task, count: int) -> list[float]:
        if task is not self._task:
            task()  # Compiling and loading cannot be captured.
            # A collected kernel would unload its module, which is not allowed during a capture.
            with _no_garbage_collection():
                self._graph = self._device.capture(task)
            self._task = task
        return self._events.sample(Task(self._graph.replay), count)


_collection_is_paused = False


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    global _collection_is_paused
    if enabled := gc.isenabled():
        _collection_is_paused = True
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            _resume_collection()


def _resume_collection() -> None:
    """Turn garbage collection back on: after a timing, or in a child that was forked during one."""
    global _collection_is_paused
    if _collection_is_paused:
        gc.enable()
        _collection_is_paused = False


os.register_at_fork(after_in_child=_resume_collection)
