"""Whether kernels may tune. A mode holds for the whole process, since autograd runs kernels in threads of its own."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from autotune import settings
from autotune.names import require_known

if TYPE_CHECKING:
    from autotune.supervision import Supervisor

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
    def forget_choices(self) -> None: ...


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
        follower.forget_choices()


@functools.cache
def _from_variable(name: str) -> Mode:
    return _checked(name, settings.MODE)


def _checked(name: str, where: str) -> Mode:
    require_known([str(name)], MODES, where, "a mode")
    return Mode(name)
