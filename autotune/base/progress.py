"""The progress bar, for one tuning and for a batch run."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from autotune.base import forks

if TYPE_CHECKING:
    from rich.progress import Progress

_terminal = threading.Lock()  # One bar at a time, however many threads tune.


class ProgressBar:
    """A bar on a terminal, after `delay` seconds. Elsewhere, a line every `log_every` seconds, if that is given.

    It is drawn only by `update`, since a thread that redrew it would disturb the timing.
    """

    def __init__(self, *, delay: float = 0.0, log_every: float | None = None) -> None:
        self._due, self._log_every, self._logged = time.monotonic() + delay, log_every, 0
        self._bar: Progress | None = None

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
            _terminal.release()

    def _abandon(self) -> None:
        """Leave the bar to the parent process. While a bar is shown, `sys.stderr` goes through the bar's locks."""
        if self._bar is not None:
            self._bar, self._due = None, math.inf
            sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
            _terminal.release()

    def update(self, text: str, done: int, total: Callable[[], int]) -> None:
        """Show "done/total text". `total` is called only if something is shown."""
        if time.monotonic() < self._due:
            return
        if sys.stderr is not None and sys.stderr.isatty():
            if self._bar is None and _terminal.acquire(blocking=False):
                self._bar = _new_bar()
                forks.in_child(self, ProgressBar._abandon)
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], description=text, completed=done, total=total(), refresh=True)
        elif self._log_every is not None and done != self._logged:
            print(f"{done}/{total()} {text}", file=sys.stderr, flush=True)
            self._logged, self._due = done, time.monotonic() + self._log_every


def _new_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar
