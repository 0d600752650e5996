"""Keeps a forked child, such as a data loader's, free of what its parent's other threads were doing.

Only the thread that forks lives on in the child. Nothing there would release the other threads' locks, or finish their
changes. Our own state is repaired in the child. Work that cannot be repaired, such as an import, is waited for.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

_Owner = TypeVar("_Owner")
_PREFIX = f"{__name__.partition('.')[0]}."
_TIMEOUT_SECONDS, _POLL_SECONDS = 30.0, 0.005

postponed = threading.RLock()  # No thread forks while another holds this. Hold it only briefly.
awaited: set[CodeType] = set()  # Other libraries' functions that a fork waits for, if our code has called them.
_owners: weakref.WeakValueDictionary[tuple[int, Callable[[Any], object]], Any] = weakref.WeakValueDictionary()


def in_child(owner: _Owner, repair: Callable[[_Owner], object]) -> _Owner:
    """Call `repair(owner)` in each child that is forked while `owner` is alive. Returns `owner`."""
    _owners[id(owner), repair] = owner
    return owner


def lock() -> threading.RLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it."""
    return in_child(threading.RLock(), _free)


def _free(lock: Any) -> None:
    if lock.acquire(blocking=False):
        lock.release()
    else:
        lock._at_fork_reinit()  # noqa: SLF001  # As `logging` and `threading` free their own.


def _is_awaited(innermost: FrameType) -> bool:
    """Whether a thread is in an import or an `awaited` function, with our code further up its stack."""
    is_inside = False
    for frame, _ in traceback.walk_stack(innermost):
        is_inside |= frame.f_code.co_filename == "<frozen importlib._bootstrap>" or frame.f_code in awaited
        if is_inside and str(frame.f_globals.get("__name__")).startswith(_PREFIX):
            return True
    return False


def _before_fork() -> None:
    deadline, forking = time.monotonic() + _TIMEOUT_SECONDS, threading.get_ident()
    try:
        while time.monotonic() < deadline:
            threads = sys._current_frames()  # noqa: SLF001
            del threads[forking]
            if not any(map(_is_awaited, threads.values())):
                break
            time.sleep(_POLL_SECONDS)
    finally:
        postponed.acquire()


def _repair_child() -> None:
    postponed.release()
    if sys.version_info < (3, 12):  # Each `cached_property` has one lock for all instances of its class.
        modules = [module for name, module in sys.modules.items() if module and name.startswith(_PREFIX)]
        for cls in {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}:
            for member in vars(cls).values():
                if type(member) is functools.cached_property:
                    _free(vars(member)["lock"])
    for (_, repair), owner in list(_owners.items()):
        repair(owner)


os.register_at_fork(before=_before_fork, after_in_parent=postponed.release, after_in_child=_repair_child)
