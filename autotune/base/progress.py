"""A progress bar for long tuning, on a terminal only."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0
_terminal = threading.Lock()  # One bar at a time, however many threads tune.


class ProgressBar:
    """Drawn only when told of a step: a thread that redrew it would disturb the timing."""

    def __init__(self, title: str, count_configs: Callable[[], int]) -> None:
        self._title, self._count_configs = title, count_configs
        self._done: Counter[str] = Counter()
        self._started = time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            _terminal.release()

    def step(self, stage: str) -> None:
        """One more config has entered this stage."""
        self._done[stage] += 1
        if self._bar is None and self._is_due() and _terminal.acquire(blocking=False):
            self._bar = _new_bar(self._count_configs())
        if self._bar is not None:
            description = f"tuning {self._title}: {stage}"
            self._bar.update(self._bar.task_ids[0], description=description, completed=self._done[stage])
            self._bar.refresh()

    def _is_due(self) -> bool:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        return on_terminal and time.monotonic() - self._started >= _QUIET_SECONDS


def _new_bar(total: int) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("", total=total)
    bar.start()
    return bar
