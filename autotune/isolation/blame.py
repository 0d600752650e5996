"""From what a worker was doing when it ended, which config is to answer for that."""

from __future__ import annotations

import re
import signal
import time
from dataclasses import dataclass, field

from autotune.isolation.channel import Started
from autotune.isolation.processes import Ending
from autotune.runners.faults import LONGEST_MESSAGE

_SILENCE_SECONDS = 600.0  # Outside any step: a reference may be slow, and a turn to be timed may be long in coming.
_LINES_SHOWN = 6


@dataclass
class Death(Exception):
    """`suspects` are config ids. A hang with one suspect is beyond doubt, since the arguments were audited before."""

    suspects: list[str]
    message: str
    is_hang: bool = False


@dataclass
class Steps:
    """The steps that are open in one worker, and when each began."""

    timeout: float
    open: dict[str, tuple[Started, float]] = field(default_factory=dict)
    ran: dict[str, None] = field(default_factory=dict)  # In the order of their latest runs.
    heard_at: float = field(default_factory=time.monotonic)

    def start(self, step: Started) -> None:
        self.open[step.config] = step, time.monotonic()
        if step.stage in ("running", "timing"):
            self.ran.pop(step.config, None)
            self.ran[step.config] = None

    def deadline(self) -> float:
        """When the worker is to be killed, if nothing changes.

        A step that keeps the GIL makes those beside it late as well. So when one overruns, the others that
        are open get their own time: if they end, it was not their doing.
        """
        starts = [start for _, start in self.open.values()]
        if not starts:
            return self.heard_at + max(_SILENCE_SECONDS, self.timeout)
        first = min(starts) + self.timeout
        return first if time.monotonic() < first else max(s for s in starts if s <= first) + self.timeout

    def hang(self) -> Death:
        late = [step for step, start in self.open.values() if time.monotonic() >= start + self.timeout]
        if not late:
            return Death(list(self.ran)[-1:], f"the worker was silent for {_SILENCE_SECONDS:g} s")
        stage = "compiling" if late[0].stage == "compiling" else "running"
        return Death([step.config for step in late], f"still {stage} after {self.timeout:g} s", is_hang=True)

    def crash(self, ending: Ending) -> Death:
        output, _, dump = ending.stderr.partition("Fatal Python error: ")
        thread = re.search(r"Current thread (0x[0-9a-f]+).*\n(  File .*)?", dump)
        steps = [step for step, _ in self.open.values()]
        likeliest = [step for step in steps if thread and step.thread == int(thread[1], 16)] or [
            step for step in steps if step.stage != "compiling"
        ]
        # A damaged heap may bring a process down after the step that damaged it.
        suspects = [step.config for step in likeliest or steps] or list(self.ran)[-1:]
        stage = next((step.stage for step in likeliest or steps), None)
        where = [thread[2].strip()] if thread and thread[2] else []
        lines = [f"{_how(ending.status)}{' while compiling' * (stage == 'compiling')}", *where]
        tail = "\n".join(output.strip().splitlines()[-_LINES_SHOWN:])[-LONGEST_MESSAGE:]
        return Death(suspects, "\n".join([*lines, tail]).strip())


def _how(status: int | None) -> str:
    if status is None:
        return "the worker vanished"
    if status >= 0:
        return f"the worker exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the worker was killed by {names.get(-status, f'signal {-status}')} ({signal.strsignal(-status)})"
