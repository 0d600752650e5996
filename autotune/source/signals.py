"""Holds back the signals that end a process until the user's file is safe."""

from __future__ import annotations

import signal
import threading
from typing import Any

from autotune.base import log

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interrupted(KeyboardInterrupt):
    pass


class HeldSignals:
    """Defers signals, whose handlers could raise in the middle of a write. `check` raises where that is safe.

    On leaving the `with` block, a deferred signal goes to its original handler.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup; or set outside Python.
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._received is not None:
            if isinstance(error, Exception):  # The signal may end the process before anybody can show it.
                log.warn(str(error))
            signal.raise_signal(self._received)

    def check(self) -> None:
        if self._received is not None:
            raise Interrupted(signal.Signals(self._received).name)

    def _note(self, number: int, frame: object) -> None:
        self._received = self._received or number
