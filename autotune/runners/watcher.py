"""Who is told what a runner is doing, so that a crash or a hang can be pinned on a config."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from autotune.config import Config

Stage = Literal["compiling", "loading", "running", "timing"]
BEAT_SECONDS = 1.0

# Told of any tuning's progress. A worker listens, since a tuning inside it is that of a kernel that its own calls.
progress_listeners: list[Callable[[], None]] = []


class Watcher(Protocol):
    """Any thread may call it. A config is in one step at a time."""

    def started(self, config: Config, stage: Stage) -> None: ...

    def paused(self, config: Config) -> None: ...

    def beat(self) -> None:
        """The runner is waiting, and is not stuck."""


class Unwatched:
    def started(self, config: Config, stage: Stage) -> None:
        pass

    def paused(self, config: Config) -> None:
        pass

    def beat(self) -> None:
        pass


@contextlib.contextmanager
def step(watcher: Watcher, config: Config, stage: Stage) -> Iterator[None]:
    """Ctrl-C leaves the step open: it may be the user's answer to a hang."""
    watcher.started(config, stage)
    try:
        yield
    except Exception:
        watcher.paused(config)
        raise
    watcher.paused(config)
