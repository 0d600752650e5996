"""What the benchmarks share: paired timing, fresh processes, and the table of results."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """`value` must be on the right side of `must`, if there is one: at most, or with `higher_is_better` at least."""

    name: str
    value: float
    detail: str
    must: float | None = None
    goal: float | None = None
    higher_is_better: bool = False

    def reaches(self, target: float | None) -> bool:
        return target is None or (self.value >= target if self.higher_is_better else self.value <= target)

    def __str__(self) -> str:
        verdict = "MISSED" if not self.reaches(self.must) else "goal" if self.reaches(self.goal) else "reached"
        targets = "" if self.must is None else f"{verdict} ({self.must:g}, goal {self.goal or self.must:g})"
        return f"{self.name:<52}{self.value:>8.3f}  {targets:<28}{self.detail}"


def host_us(calls: Mapping[str, Callable[[], object]], rounds: int = 60, number: int = 300) -> dict[str, float]:
    """Microseconds for each call: the median of short rounds, taken in turns so that all meet the same noise."""
    for call in calls.values():
        call()
    timers = {name: timeit.Timer(call) for name, call in calls.items()}
    samples = [{name: timer.timeit(number) for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) / number * 1e6 for name in calls}


def in_new_process(function: Callable[..., Any], *args: object, **variables: str) -> Any:
    """Call a module-level function in a fresh interpreter. Arguments and result travel as JSON."""
    module, name = function.__module__, function.__name__
    program = f"import json, {module} as m; print(json.dumps(m.{name}(*json.loads({json.dumps(args)!r}))))"
    command = [sys.executable, "-W", "ignore", "-c", program]
    done = subprocess.run(command, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])
