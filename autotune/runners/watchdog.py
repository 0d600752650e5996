"""A time limit for trials that run in this process. The only way to stop such a trial is to end the process."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from collections.abc import Callable

from autotune.base import forks
from autotune.core.config import Config
from autotune.core.protocols import HEARTBEAT_SECONDS, Observer, Stage
from autotune.core.results import Trial
from autotune.runners.isolated.steps import Steps

_active: list[Watchdog] = []  # The last is that of the innermost tuning.


class Watchdog(Observer):
    """An observer that passes each step on to `observer`, and ends the process if a step overruns.

    If the config that hung is certain, `on_timeout` gets its trial first. Use it in a `with` block.
    """

    def __init__(self, observer: Observer, timeout: float, on_timeout: Callable[[Trial], None]) -> None:
        self._observer, self._timeout, self._on_timeout = observer, timeout, on_timeout
        self._steps, self._lock, self._done = Steps(timeout), forks.lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="autotune-watchdog", daemon=True)

    def __enter__(self) -> Watchdog:
        _active.append(self)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()
        _active.remove(self)

    def started(self, config: Config, stage: Stage) -> None:
        self._observer.started(config, stage)
        with self._lock:
            self._steps.start(config, stage, threading.get_ident())

    def paused(self, config: Config) -> None:
        with self._lock:
            self._steps.end(config)
        self._observer.paused(config)

    def heartbeat(self) -> None:
        self._observer.heartbeat()

    def _watch(self) -> None:
        while not self._done.is_set():
            # If a step keeps the GIL, this thread never runs again, and faulthandler ends the process.
            faulthandler.dump_traceback_later(2 * (self._timeout + HEARTBEAT_SECONDS), exit=True)
            with self._lock:
                if _active[-1] is not self:
                    self._steps.restart_clocks()
                elif self._steps.open and time.monotonic() >= self._steps.deadline():
                    if not (hang := self._steps.hang()).was_concurrent:
                        self._on_timeout(Trial(config=hang.suspects[0], status="timeout", message=hang.message))
                    os._exit(1)
            self._done.wait(HEARTBEAT_SECONDS)
        faulthandler.cancel_dump_traceback_later()
