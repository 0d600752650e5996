"""Threads that work at the lowest priority, and that do not hold up the program's exit."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator

from autotune.base import forks, log, settings
from autotune.base.patches import SharedPatch
from autotune.base.processes import exiting

Task = Callable[[], None]

_MOST_THREADS = 4  # A compiler's front end is Python, and competes with the program for the interpreter.
_LOWEST_PRIORITY = 19
_SWITCH_SECONDS = 0.0002
_EXIT_SECONDS = 120.0  # On busy cores the lowest priority gets little time, and giving up risks an abort.


class IdleThreads:
    """Runs what `next_task` gives, under this object's lock, until it gives None. `wake` makes them ask again."""

    def __init__(self, next_task: Callable[[], Task | None]) -> None:
        self._next_task = next_task
        self._reset()
        forks.in_child(self, IdleThreads._reset)
        atexit.register(self._stop)

    def wake(self) -> None:
        with self.changed:
            for _ in range(min(max(settings.compile_threads() - 1, 1), _MOST_THREADS) - len(self._threads)):
                self._threads.append(threading.Thread(target=self._work, name="autotune-background", daemon=True))
                self._threads[-1].start()
            self.changed.notify_all()

    @contextlib.contextmanager
    def delaying_exit(self) -> Iterator[None]:
        """For native code that crashes if the interpreter ends under it. It should stop soon after `exiting` is set."""
        with self.changed:
            self._delaying += 1
        try:
            if exiting.is_set():
                raise SystemExit
            yield
        finally:
            with self.changed:
                self._delaying -= 1
                self.changed.notify_all()

    def _reset(self) -> None:
        self.changed = threading.Condition(threading.RLock())
        self._threads: list[threading.Thread] = []
        self._delaying = 0

    def _work(self) -> None:
        with contextlib.suppress(OSError):  # On Linux this is for one thread, and for the compilers that it starts.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        while True:
            with self.changed:
                task = self.changed.wait_for(lambda: not exiting.is_set() and self._next_task())
            try:
                with _switching_often:
                    task()  # type: ignore[misc, operator]
            except Exception as error:
                log.warn(f"background tuning has met an error: {error!r}", once="background")
            del task

    def _stop(self) -> None:
        exiting.set()
        with self.changed:
            for id in filter(None, (thread.native_id for thread in self._threads)):
                with contextlib.suppress(OSError):  # Only a privileged process may raise a priority.
                    os.setpriority(os.PRIO_PROCESS, id, os.getpriority(os.PRIO_PROCESS, 0))
            self.changed.wait_for(lambda: not self._delaying, _EXIT_SECONDS)


@SharedPatch
def _switching_often() -> Callable[[], object]:
    """Torch gives up the interpreter in each operation, and by default would wait 5 ms each time to get it back."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    return functools.partial(sys.setswitchinterval, before)
