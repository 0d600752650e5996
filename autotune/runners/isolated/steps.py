"""Tracks what a worker is doing, in order to know which configs to suspect when it crashes or hangs."""

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.config import Config
from autotune.core.faults import LONGEST_MESSAGE
from autotune.core.protocols import Stage
from autotune.runners.isolated.worker_pool import ExitStatus

_SILENCE_SECONDS = 600.0  # The limit outside any step: a reference, or a wait for the device lock, may be long.


_CONCURRENT_SHARE = 0.1  # A step that overlapped others for less than this part of its time counts as alone.


_LINES_SHOWN = 6


@dataclass(eq=False)
class WorkerCrash(Exception):
    message: str
    suspects: list[Config]
    ran: list[Config]  # The configs that the worker had run, in the order of their latest runs.
    was_concurrent: bool  # Other steps were under way beside the suspect's.
    is_hang: bool = False


@dataclass
class _Step:
    config: Config
    stage: Stage
    thread: int
    start: float
    shared_until: float = 0.0


class Steps:
    def __init__(self, timeout: float) -> None:
        self.open: dict[str, _Step] = {}
        self.heard_at = time.monotonic()
        self._timeout = timeout
        self._ran: dict[str, Config] = {}

    def start(self, config: Config, stage: Stage, thread: int) -> None:
        self.open[config.id] = _Step(config, stage, thread, time.monotonic())
        if stage in ("running", "timing"):
            self._ran.pop(config.id, None)
            self._ran[config.id] = config

    def end(self, config: Config) -> None:
        self.open.pop(config.id, None)
        for step in self.open.values():
            step.shared_until = time.monotonic()

    def restart_clocks(self) -> None:
        """Restart the open steps' timeouts, since the time was spent on tuning a nested kernel."""
        for step in self.open.values():
            step.start = time.monotonic()

    def deadline(self) -> float:
        """The time at which to kill the worker, if nothing changes.

        A step that holds the GIL delays other steps too. So when a step overruns, each open step gets its full timeout.
        """
        starts = [step.start for step in self.open.values()]
        if not starts:
            return self.heard_at + max(_SILENCE_SECONDS, self._timeout)
        first = min(starts) + self._timeout
        return first if time.monotonic() < first else max(start for start in starts if start <= first) + self._timeout

    def hang(self) -> WorkerCrash:
        late = [step for step in self.open.values() if time.monotonic() >= step.start + self._timeout]
        if not late:
            return self._crash(f"the worker was silent for {_SILENCE_SECONDS:g} s", [])
        stage = "compiling" if late[0].stage == "compiling" else "running"
        crash = self._crash(f"still {stage} after {self._timeout:g} s", late)
        crash.is_hang = True
        crash.was_concurrent |= late[0].shared_until > late[0].start + _CONCURRENT_SHARE * self._timeout
        return crash

    def corruption(self, config: Config, message: str) -> WorkerCrash:
        return WorkerCrash(message, [config], list(self._ran.values()), was_concurrent=bool(self.open))

    def crash(self, status: ExitStatus) -> WorkerCrash:
        output, _, dump = status.stderr.partition("Fatal Python error: ")  # From there on it is faulthandler's.
        thread = re.search(r"Current thread (0x[0-9a-f]+).*\n(  File .*)?", dump)
        crashed = thread and int(thread[1], 16)
        steps = sorted(self.open.values(), key=lambda step: (step.thread != crashed, step.stage == "compiling"))
        is_in_compiler = any(step.stage == "compiling" and crashed in (None, step.thread) for step in steps[:1])
        lines = [_describe_exit(status.status) + " while compiling" * is_in_compiler]
        lines += [thread[2].strip()] if thread and thread[2] else []
        lines.append("\n".join(output.strip().splitlines()[-_LINES_SHOWN:])[-LONGEST_MESSAGE:])
        crash = self._crash("\n".join(lines).strip(), steps)
        if crashed and all(step.thread != crashed for step in steps):  # The crash came between two runs.
            crash.suspects = list(dict.fromkeys([*crash.ran[-1:], *crash.suspects]))
        return crash

    def _crash(self, message: str, steps: Sequence[_Step]) -> WorkerCrash:
        ran = list(self._ran.values())
        # Damaged memory may bring a process down after the step that damaged it.
        return WorkerCrash(message, [step.config for step in steps] or ran[-1:], ran, was_concurrent=len(self.open) > 1)


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "the worker vanished"
    if status >= 0:
        return f"the worker exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the worker was killed by {names.get(-status, f'signal {-status}')} ({signal.strsignal(-status)})"
