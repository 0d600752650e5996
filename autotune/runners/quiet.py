"""Keeps compiling away from timing, across all the threads of the process.

With two threads compiling, a quarter of all launches stall for over 100 µs.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

# Only accuracy is at stake, so a wait that may be a deadlock through the user's own threads is given up.
_PATIENCE_SECONDS = 120.0
_COMPILING, _TIMING, _WAITING = "compiling", "timing", "waiting to time"

_changed = threading.Condition()
_roles: dict[int, str] = {}


def compiling() -> contextlib.AbstractContextManager[None]:
    """Any number of threads, but not while one times or waits to."""
    return contextlib.nullcontext() if threading.get_ident() in _roles else _as(_COMPILING)


def timing() -> contextlib.AbstractContextManager[None]:
    """One thread, alone."""
    return _as(_TIMING)


def standing_aside() -> contextlib.AbstractContextManager[None]:
    """Give up this thread's role for a while: what it compiles or times may itself have a kernel to tune."""
    return _as(None)


@contextlib.contextmanager
def _as(role: str | None) -> Iterator[None]:
    previous = _roles.get(threading.get_ident())
    try:
        _become(role)
        yield
    finally:
        _become(previous)


def _become(role: str | None) -> None:
    thread = threading.get_ident()
    with _changed:
        _roles.pop(thread, None)
        if role == _TIMING:
            _roles[thread] = _WAITING
        _changed.notify_all()
        if role is not None:
            blockers = (_TIMING, _COMPILING if role == _TIMING else _WAITING)
            _changed.wait_for(lambda: set(_roles.values()).isdisjoint(blockers), _PATIENCE_SECONDS)
            _roles[thread] = role
