"""A `do_bench` that only wraps the compiler's default timer, as fla's does, need not cost 125 ms for each config.

Its author has chosen no way of timing, so the race is used, and each of its turns runs inside the wrapper.
"""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotune.core import toolchains
from profiler.clocks import Clock, Task

QUANTILES = (0.5, 0.2, 0.8)


@dataclass(frozen=True)
class WrappedClock:
    clock: Clock
    do_bench: Callable[..., Any]

    def sample(self, task: Task, count: int) -> list[float]:
        samples: list[float] = []

        def timer(call: Task, quantiles: Any) -> list[float]:
            samples.extend(self.clock.sample(task, count))
            return [statistics.median(samples) / 1e3] * len(quantiles)

        _call_with(timer, self.do_bench, task)
        return samples


def only_wraps_default(do_bench: Callable[..., Any]) -> bool:
    """Whether `do_bench` asks for the default timer, passes its own arguments on once, and returns the result."""
    if "get_benchmarker" not in getattr(getattr(do_bench, "__code__", None), "co_names", ()):
        return False  # No other `do_bench` should notice the question.
    nothing, calls, answer = Task(lambda: None), [], [1.0, 1.0, 1.0]

    def timer(*args: Any, **kwargs: Any) -> list[float]:
        calls.append((args, kwargs))
        return answer

    with contextlib.suppress(Exception):  # A real fault will be blamed on the first config.
        is_returned = _call_with(timer, do_bench, nothing) is answer and answer == [1.0, 1.0, 1.0]
        return is_returned and calls == [((nothing,), {"quantiles": QUANTILES})]
    return False


def _call_with(timer: Callable[..., Any], do_bench: Callable[..., Any], task: Task) -> Any:
    with contextlib.ExitStack() as stack:
        for toolchain in toolchains.loaded():
            stack.enter_context(toolchain.default_timer_replaced(timer))
        return do_bench(task, quantiles=QUANTILES)
