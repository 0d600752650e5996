"""What a call is allowed to do to get its config. Each request carries a `Policy`, and `mode()` sets the default."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from autotune.base import forks, settings
from autotune.base.errors import require_known
from autotune.core.entry import Entry, Key, Record
from autotune.core.results import Report

MODES = ("tune", "retune", "background", "cached", "strict", "off")


@dataclass(frozen=True)
class Resolution:
    """The outcome for one signature. `entry` is None if nothing was measured; `report.best` is empty if it failed."""

    key: Key
    entry: Entry | None
    report: Report


@dataclass(frozen=True, eq=False)
class Policy:
    """A mode, and what batch tuning adds to it. Each `with mode(...)` block has its own, compared by identity."""

    mode: str
    overrides: Mapping[str, Any] = field(default_factory=dict)  # Changes to every kernel's `Options`.
    # With this listener, tuned files are ignored, and even a kernel's only config gets a trial.
    on_resolved: Callable[[Resolution], None] | None = None
    # For a process that can have no worker, and that its parent restarts after a crash. Trials then run in the process
    # itself, inside this context, which tells the parent that a restart would go on from the journal.
    restartable: Callable[[], AbstractContextManager[None]] | None = None
    # Gets each `Request`, and gives its `Selection`, in place of any lookup or tuning.
    decide: Callable[[Any], Any] | None = None
    # By key id: configs that get a trial if they have had none, whatever the budget.
    also_try: Mapping[str, Sequence[Record]] = field(default_factory=dict)

    @property
    def measures(self) -> bool:
        return self.mode in ("tune", "retune", "background")

    @property
    def is_supervised(self) -> bool:
        return self.on_resolved is not None

    @property
    def worker_variables(self) -> dict[str, str]:
        """The environment for the kernels that a kernel calls in a worker. Each new worker need not retune them."""
        variables = {settings.MODE: "tune" if self.measures else self.mode}
        return variables | {settings.ISOLATE: "1"} if self.is_supervised else variables


class PolicyListener(Protocol):
    def invalidate(self) -> None: ...


_entered: list[Policy] = []
_listeners: weakref.WeakSet[PolicyListener] = weakref.WeakSet()
_lock = forks.lock()


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """Use a mode in place of `AUTOTUNE_MODE`, in every thread, until the block ends.

    "background" launches a prediction on a miss, and tunes in small slices of later calls.
    "tune" tunes on a miss. "retune" ignores stored winners, once for each signature. "cached" never measures, and
    predicts a config on a miss. "strict" raises on a miss. "off" takes the first legal config.
    """
    with as_default(_checked(name, "mode()")):
        yield


@contextlib.contextmanager
def supervising(
    *,
    retune: bool = False,
    restartable: Callable[[], AbstractContextManager[None]] | None = None,
    decide: Callable[[Any], Any] | None = None,
    also_try: Mapping[str, Sequence[Record]] | None = None,
    **overrides: Any,
) -> Iterator[list[Resolution]]:
    """Make every kernel tune with these changes to its `Options`, whatever the mode.

    The list that is yielded gets an item for each signature that is called, even if its tuning raises `TuningError`.
    """
    resolutions: list[Resolution] = []
    name = "retune" if retune else "tune"
    with as_default(Policy(name, overrides, resolutions.append, restartable, decide, also_try or {})):
        yield resolutions


@contextlib.contextmanager
def as_default(policy: Policy) -> Iterator[None]:
    """Set the default for the whole process, since autograd runs kernels in threads of its own."""
    _entered.append(policy)
    try:
        _notify()
        yield
    finally:
        _entered.remove(policy)
        _notify()


def default_policy() -> Policy:
    return latest[0] if (latest := _entered[-1:]) else _from_variable(settings.mode())


def on_default_change(listener: PolicyListener) -> None:
    """Invalidate `listener` whenever the default changes, so that warm calls never have to read it."""
    with _lock:
        _listeners.add(listener)


def _notify() -> None:
    with _lock:
        listeners = list(_listeners)
    for listener in listeners:
        listener.invalidate()


@functools.cache
def _from_variable(name: str) -> Policy:
    return _checked(name, settings.MODE)


def _checked(name: str, where: str) -> Policy:
    require_known([str(name)], MODES, where, "a mode")
    return Policy(name)
