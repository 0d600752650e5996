"""Whether kernels may tune. A mode holds for the whole process, since autograd runs kernels in threads of its own."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from autotune.base import settings
from autotune.base.errors import require_known
from autotune.core.entry import Entry, Key
from autotune.core.results import Report

MODES = ("tune", "retune", "cached", "strict", "off")


@dataclass(frozen=True, eq=False)
class Mode:
    """One spell of a mode. Each `with` block makes a new one."""

    name: str
    supervisor: Supervisor | None = None

    @property
    def measures(self) -> bool:
        return self.name in ("tune", "retune")


class Follower(Protocol):
    def forget_selections(self) -> None: ...


_entered: list[Mode] = []
_followers: weakref.WeakSet[Follower] = weakref.WeakSet()
_lock = threading.Lock()


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """Use a mode in place of `AUTOTUNE_MODE`, in every thread, until the block ends.

    "tune" tunes on a miss. "retune" ignores stored winners, once for each signature. "cached" never measures, and
    takes the nearest winner on a miss. "strict" raises on a miss. "off" takes the first legal config.
    """
    with entering(_checked(name, "mode()")):
        yield


@contextlib.contextmanager
def entering(new: Mode) -> Iterator[None]:
    _entered.append(new)
    try:
        _announce()
        yield
    finally:
        _entered.remove(new)
        _announce()


def current() -> Mode:
    return latest[0] if (latest := _entered[-1:]) else _from_variable(settings.mode())


def follow(follower: Follower) -> None:
    """Have its choices forgotten whenever a block begins or ends, so that warm calls need not ask for the mode."""
    with _lock:
        _followers.add(follower)


def _announce() -> None:
    with _lock:
        followers = list(_followers)
    for follower in followers:
        follower.forget_selections()


@functools.cache
def _from_variable(name: str) -> Mode:
    return _checked(name, settings.MODE)


def _checked(name: str, where: str) -> Mode:
    require_known([str(name)], MODES, where, "a mode")
    return Mode(name)


@dataclass(frozen=True)
class Resolution:
    """What came of one signature. There is no `entry` if nothing was measured, and no `report.best` if it failed."""

    key: Key
    entry: Entry | None
    report: Report


@dataclass(frozen=True)
class Supervisor:
    changes: Mapping[str, Any]
    resolutions: list[Resolution] = field(default_factory=list)


@contextlib.contextmanager
def supervising(*, retune: bool = False, **changes: Any) -> Iterator[list[Resolution]]:
    """Every kernel tunes with these changes to its `Options`, whatever the mode, and ignores tuned files.

    The list gets an item for each signature that is met, also if its tuning raises `TuningError`.
    """
    supervisor = Supervisor(changes)
    with entering(Mode("retune" if retune else "tune", supervisor)):
        yield supervisor.resolutions
