"""How far a run has got, and the time left: a bar on a terminal, and now and then a line in a log."""

from __future__ import annotations

import datetime
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_A_LINE = 30.0
_SECONDS_A_FRAME = 0.2


class RunProgress:
    def __init__(self) -> None:
        self._started, self._due = 0.0, 0.0
        self._shown = 0
        self._bar: Progress | None = None

    def show(self, done: int, total: int, failed: int) -> None:
        """The counts leave out what was done before this run, which would spoil the estimate."""
        now = time.monotonic()
        self._started = self._started or now
        if now < self._due or (done == self._shown and not sys.stderr.isatty()):
            return
        text = f"{done}/{total} shapes" + (f", {failed} failed" if failed else "")
        if 0 < done < total:
            text += f", about {datetime.timedelta(seconds=round((now - self._started) / done * (total - done)))} left"
        if sys.stderr.isatty():
            bar = self._bar = self._bar or _new_bar()
            bar.update(bar.task_ids[0], description=text, completed=done, total=total, refresh=True)
        else:
            print(text, file=sys.stderr, flush=True)
        self._shown, self._due = done, now + (_SECONDS_A_FRAME if self._bar else _SECONDS_A_LINE)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _new_bar() -> Progress:
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    bar.add_task("")
    bar.start()
    return bar
