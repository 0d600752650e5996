"""Changes to process-wide state that last only while some thread needs them."""

import contextlib
import threading
from collections.abc import Callable


class SharedPatch(contextlib.ContextDecorator):
    """A context manager, or a decorator. The first to enter calls `apply`, and the last to leave calls its result."""

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        self._apply, self._users, self._lock = apply, 0, threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._apply()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()
