"""What a worker is doing, and so which configs to suspect when it ends."""

from __future__ import annotations

import math
import re
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.config import Config
from autotune.core.faults import LONGEST_MESSAGE, UnexplainedDeaths
from autotune.core.protocols import Stage
from autotune.core.results import Trial
from autotune.runners.isolated.runner import Employer
from autotune.runners.isolated.worker_pool import Ending
from autotune.store.journal import CONVINCING_STRIKES

_SILENCE_SECONDS = 600.0  # Outside any step: a reference may be slow, and a turn to be timed may be long in coming.
_CROWDED = 0.1  # The part of its time that a step may have shared, and still count as having been alone.
_LINES_SHOWN = 6


@dataclass(eq=False)
class Death(Exception):
    message: str
    suspects: list[Config]
    ran: list[Config]  # All that the worker had run, in the order of their latest runs.
    was_crowded: bool  # Other steps were under way beside the suspect's.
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

    def excuse(self) -> None:
        """Start the clocks again: the time has gone on tuning a kernel that this one calls."""
        for step in self.open.values():
            step.start = time.monotonic()

    def deadline(self) -> float:
        """When the worker is to be killed, if nothing changes.

        A step that keeps the GIL makes those beside it late as well. So when one overruns, the others that
        are open get their own time: if they end, it was not their doing.
        """
        starts = [step.start for step in self.open.values()]
        if not starts:
            return self.heard_at + max(_SILENCE_SECONDS, self._timeout)
        first = min(starts) + self._timeout
        return first if time.monotonic() < first else max(start for start in starts if start <= first) + self._timeout

    def hang(self) -> Death:
        late = [step for step in self.open.values() if time.monotonic() >= step.start + self._timeout]
        if not late:
            return self._death(f"the worker was silent for {_SILENCE_SECONDS:g} s", [])
        stage = "compiling" if late[0].stage == "compiling" else "running"
        death = self._death(f"still {stage} after {self._timeout:g} s", late)
        death.is_hang = True
        death.was_crowded |= late[0].shared_until > late[0].start + _CROWDED * self._timeout
        return death

    def accusation(self, config: Config, message: str) -> Death:
        return Death(message, [config], list(self._ran.values()), was_crowded=bool(self.open))

    def crash(self, ending: Ending) -> Death:
        output, _, dump = ending.stderr.partition("Fatal Python error: ")  # From there on it is faulthandler's.
        thread = re.search(r"Current thread (0x[0-9a-f]+).*\n(  File .*)?", dump)
        crashed = thread and int(thread[1], 16)
        steps = sorted(self.open.values(), key=lambda step: (step.thread != crashed, step.stage == "compiling"))
        is_in_compiler = (
            bool(steps) and steps[0].stage == "compiling" and steps[0].thread == (crashed or steps[0].thread)
        )
        lines = [_how(ending.status) + " while compiling" * is_in_compiler]
        lines += [thread[2].strip()] if thread and thread[2] else []
        lines.append("\n".join(output.strip().splitlines()[-_LINES_SHOWN:])[-LONGEST_MESSAGE:])
        death = self._death("\n".join(lines).strip(), steps)
        if crashed and all(step.thread != crashed for step in steps):  # It was between two runs.
            death.suspects = list(dict.fromkeys([*death.ran[-1:], *death.suspects]))
        return death

    def _death(self, message: str, steps: Sequence[_Step]) -> Death:
        ran = list(self._ran.values())
        # Damaged memory may bring a process down after the step that damaged it.
        return Death(message, [step.config for step in steps] or ran[-1:], ran, was_crowded=len(self.open) > 1)


def _how(status: int | None) -> str:
    if status is None:
        return "the worker vanished"
    if status >= 0:
        return f"the worker exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the worker was killed by {names.get(-status, f'signal {-status}')} ({signal.strsignal(-status)})"


_MOST_UNEXPLAINED = 3


class Inquiry:
    """Each one convicts a config, or counts towards a limit, so a tuning cannot lose workers for ever."""

    def __init__(self, employer: Employer) -> None:
        self.verdicts: dict[str, Trial] = {}
        self._employer = employer
        self._strikes: Counter[str] = Counter()
        self._unexplained = 0

    def hold(self, death: Death) -> None:
        if not death.suspects:
            return self._count_unexplained(death)
        if death.is_hang and not death.was_crowded:  # Nothing held it up, and its arguments had passed their audit.
            return self._convict(death.suspects[0], death)
        for suspect in death.suspects:
            if again := self._death_of(suspect):
                return self._convict(suspect, again) if again.suspects else self._count_unexplained(again)
        victim = death.suspects[0]
        if not death.is_hang and (culprit := self._what_harms(victim, [c for c in death.ran if c is not victim])):
            message = f"after it had run, {victim} could not: {death.message}"
            self.verdicts[culprit.id] = Trial(config=culprit, status="fault", message=message)
        elif not (death.was_crowded and self._employer.compile_fewer()):  # They may have lacked memory, or the GIL.
            self._strikes.update(suspect.id for suspect in death.suspects)
            for suspect in death.suspects:  # The first time may have been a kill from outside.
                if self._strikes[suspect.id] >= CONVINCING_STRIKES:
                    self._convict(suspect, death)

    def _what_harms(self, victim: Config, earlier: Sequence[Config]) -> Config | None:
        """By bisection, the config that leaves a worker unable to run the victim."""
        while earlier and self._death_of(victim, after=earlier):
            if len(earlier) == 1:
                return earlier[0]
            first, second = earlier[: len(earlier) // 2], earlier[len(earlier) // 2 :]
            earlier = first if self._death_of(victim, after=first) else second
        return None

    def _death_of(self, config: Config, after: Sequence[Config] = ()) -> Death | None:
        remote, is_its_turn = self._employer.hire(), False
        try:
            remote.call("evaluate", after, math.inf, about=after)
            is_its_turn = True
            remote.call("evaluate", [config], math.inf, about=[config])
        except Death as death:
            return death.with_traceback(None) if is_its_turn else None
        finally:
            remote.kill()
        return None

    def _convict(self, config: Config, death: Death) -> None:
        self.verdicts[config.id] = Trial(
            config=config, status="timeout" if death.is_hang else "fault", message=death.message
        )

    def _count_unexplained(self, death: Death) -> None:
        self._unexplained += 1
        if self._unexplained == _MOST_UNEXPLAINED:
            raise UnexplainedDeaths(f"with no config running, as in the reference, {death.message}")
