"""Locks that a thread holds while it runs the program's code. That code may wait for a thread that needs the same lock.

So a waiter borrows the lock if the holder waits for one of the waiter's locks, or stays blocked in the launch that was
under way when the waiter came. A borrower may launch, and must not tune.
"""

import contextlib
import contextvars
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from autotune.base import forks

_BLOCKED_SECONDS = 2.0
_LAUNCH_SECONDS = 600.0  # For a launch that waits in a way that we cannot see, such as by polling.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.0005, 0.25
_WAITS = "threading", "selectors", "torch.autograd.graph"  # The last waits for autograd's threads.
_OURS = "autotune", "profiler"


@dataclass(eq=False)
class _Claim:
    names: frozenset[Hashable]
    thread: int = field(default_factory=threading.get_ident)
    is_borrowed: bool = False
    was_lent: bool = False


_changed = threading.Condition(forks.lock())
_claims: list[_Claim] = []
_waits_for: dict[int, _Claim] = {}
# A context variable, so that compile threads share the claims of the thread that they work for.
_own: contextvars.ContextVar[tuple[_Claim, ...]] = contextvars.ContextVar("claims", default=())
forks.in_child(_changed, lambda _: _claims.clear())
forks.in_child(_changed, lambda _: _waits_for.clear())


@contextlib.contextmanager
def claim(names: Collection[Hashable]) -> Iterator[None]:
    """Lock all these names at once. The lock is reentrant."""
    new, lenders = _Claim(frozenset(names)), set[_Claim]()
    token = _own.set((*_own.get(), new))
    try:
        with _changed:
            while holder := next((each for each in _holders(new.names) if each not in lenders), None):
                if _must_borrow_from(holder):
                    holder.was_lent = True
                    lenders.add(holder)
            new.is_borrowed = not lenders.isdisjoint(_claims)
            _claims.append(new)
        yield
    finally:
        _own.reset(token)
        with _changed:
            _claims[:] = [each for each in _claims if each is not new]
            _changed.notify_all()


def is_borrowing() -> bool:
    return any(each.is_borrowed and each in _claims for each in _own.get())


def _holders(names: frozenset[Hashable]) -> Iterator[_Claim]:
    """Other threads' claims on these names, newest first, back to this thread's own claim on each."""
    for each in reversed(_claims):
        if each.thread == threading.get_ident() or each in _own.get():
            names -= each.names
        elif names & each.names:
            yield each


def _must_borrow_from(holder: _Claim) -> bool:
    """Wait until a claim ends, and return False, or until its thread seems to wait for this one."""
    if _is_waiting_for_us(holder):
        return True
    under_way, launch, since, pause = _stack(holder.thread), None, 0.0, _FIRST_POLL_SECONDS
    _waits_for[threading.get_ident()] = holder
    try:
        while holder in _claims:
            if frames := _program_frames(holder.thread):
                launch, since = frames[-1], since if frames[-1] is launch else time.monotonic()
                patience = _LAUNCH_SECONDS
                if launch in under_way and _module(frames[0]) in _WAITS:
                    patience = 0.0 if _has_helpers(holder.thread) else _BLOCKED_SECONDS
                if time.monotonic() - since >= patience:
                    return True
            _changed.wait(pause := min(2 * pause, _LAST_POLL_SECONDS))
        return False
    finally:
        del _waits_for[threading.get_ident()]


def _has_helpers(thread: int) -> bool:
    """Whether a thread's launches have needed other threads before, or it is such a thread itself."""
    return any(each.was_lent or each.is_borrowed for each in _claims if each.thread == thread)


def _is_waiting_for_us(holder: _Claim) -> bool:
    """Whether a chain of waits leads from a claim to this thread. No chain is a cycle, since none is ever closed."""
    while holder.thread != threading.get_ident():
        if (awaited := _waits_for.get(holder.thread)) is None or awaited not in _claims:
            return False
        holder = awaited
    return True


def _program_frames(thread: int) -> list[FrameType]:
    """A thread's frames since it last left our code, or no frames if it only waits for our own work."""
    frames = list(itertools.takewhile(lambda frame: _package(frame) not in _OURS, _stack(thread)))
    return frames if any(_package(frame) not in sys.stdlib_module_names for frame in frames) else []


def _stack(thread: int) -> list[FrameType]:
    """A thread's frames, innermost first."""
    innermost = sys._current_frames().get(thread)  # noqa: SLF001
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]
