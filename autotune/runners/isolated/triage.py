"""Finds the config that caused a worker's crash, by running the suspects in new workers."""

import math
from collections import Counter
from collections.abc import Sequence

from autotune.core.config import Config
from autotune.core.faults import CRASH_LIMIT, UnexplainedCrashes
from autotune.core.results import Status, Trial
from autotune.runners.isolated.steps import WorkerCrash
from autotune.runners.isolated.worker_factory import WorkerFactory

_MOST_UNEXPLAINED = 3


class CrashTriage:
    """Each crash marks a config as faulty or counts towards a limit, so a tuning cannot lose workers for ever."""

    def __init__(self, workers: WorkerFactory) -> None:
        self.faulty: dict[str, Trial] = {}
        self._workers = workers
        self._crashes: Counter[str] = Counter()
        self._unexplained = 0

    def diagnose(self, crash: WorkerCrash) -> None:
        if not crash.suspects:
            return self._count_unexplained(crash)
        if crash.is_hang and not crash.was_concurrent:  # No other step delayed it, and its memory was intact.
            return self._mark_faulty(crash.suspects[0], crash)
        for suspect in crash.suspects:
            if again := self._crash_of(suspect):
                return self._mark_faulty(suspect, again) if again.suspects else self._count_unexplained(again)
        failing = crash.suspects[0]
        if not crash.is_hang and (culprit := self._find_culprit(failing, [c for c in crash.ran if c is not failing])):
            message = f"after it had run, {failing} could not: {crash.message}"
            self.faulty[culprit.id] = Trial(config=culprit, status="fault", message=message)
        elif not (crash.was_concurrent and self._workers.halve_compile_threads()):  # Memory or the GIL may be short.
            self._crashes.update(suspect.id for suspect in crash.suspects)
            for suspect in crash.suspects:  # A first crash may have been a kill from outside.
                if self._crashes[suspect.id] >= CRASH_LIMIT:
                    self._mark_faulty(suspect, crash)

    def _find_culprit(self, failing: Config, earlier: Sequence[Config]) -> Config | None:
        """Find by bisection the earlier config that leaves a worker unable to run `failing`."""
        while earlier and self._crash_of(failing, after=earlier):
            if len(earlier) == 1:
                return earlier[0]
            first, second = earlier[: len(earlier) // 2], earlier[len(earlier) // 2 :]
            earlier = first if self._crash_of(failing, after=first) else second
        return None

    def _crash_of(self, config: Config, after: Sequence[Config] = ()) -> WorkerCrash | None:
        client, has_started = self._workers.spawn(), False
        try:
            client.call("evaluate", after, math.inf, about=after)
            has_started = True
            client.call("evaluate", [config], math.inf, about=[config])
        except WorkerCrash as crash:
            return crash.with_traceback(None) if has_started else None
        finally:
            client.kill()
        return None

    def _mark_faulty(self, config: Config, crash: WorkerCrash) -> None:
        status: Status = "timeout" if crash.is_hang else "fault"
        self.faulty[config.id] = Trial(config=config, status=status, message=crash.message)

    def _count_unexplained(self, crash: WorkerCrash) -> None:
        self._unexplained += 1
        if self._unexplained == _MOST_UNEXPLAINED:
            raise UnexplainedCrashes(f"with no config running, as in the reference, {crash.message}")
