"""Changes to process-wide state that last only while some thread needs them."""

import contextlib
import threading
from collections.abc import Callable

from autotune.base import forks


class SharedPatch(contextlib.ContextDecorator):
    """A context manager, or a decorator. The first to enter calls `apply`, and the last to leave calls its result."""

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        self._apply = apply
        self._users: list[int] = []  # A thread's id for each time that it has entered.
        forks.in_child(self, SharedPatch._drop_other_threads)

    def __enter__(self) -> None:
        with forks.postponed:
            if not self._users:
                self._undo = self._apply()
            self._users.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._leave(threading.get_ident())

    def _leave(self, thread: int) -> None:
        with forks.postponed:
            self._users.remove(thread)
            if not self._users:
                self._undo()

    def _drop_other_threads(self) -> None:
        for thread in [user for user in self._users if user != threading.get_ident()]:
            self._leave(thread)
