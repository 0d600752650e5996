"""The one owner of all that this process remembers about a kernel's winners."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from autotune.base import forks
from autotune.base.bounded import remember
from autotune.core.config import Config
from autotune.core.entry import Entry, Key
from autotune.core.protocols import Compiled
from autotune.core.results import Report, Trial
from autotune.prediction.predictor import Predictor
from autotune.runners.claims import claim
from autotune.store.cache import MemoryStore
from autotune.tuning.policy import Policy, default_policy, on_default_change

_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Selection:
    """The config chosen for a call, and the report on how it was chosen."""

    config: Config
    report: Report
    cacheable: bool = True  # False for a temporary fallback, which must not be remembered.
    compiled: Compiled | None = None  # The config, if choosing it meant building it.
    key_id: str | None = None  # The key whose new winner makes it out of date. None if no winner can.
    entry: Entry | None = None  # The entry whose winner it is, if any.
    recheck_on: tuple[str, ...] = ()  # Constant arguments that kept the check from failing, to watch for real data.
    wants_call: Callable[[], bool] | None = None  # While it is tuned in the background: is this call to take a slice?

    @classmethod
    def unmeasured(cls, config: Config, compiled: Compiled | None = None) -> Selection:
        return cls(config, Report(best=dict(config), trials=(), source="fallback", checked="none"), compiled=compiled)


@dataclass(frozen=True)
class KnownEntry:
    entry: Entry
    own: bool  # This process tuned it.


class WarmTable(Protocol):
    """A table that leads from calls straight to their selections."""

    def drop(self, key_id: str | None) -> None:
        """Forget the calls of one key, or with None all calls."""


class Winners:
    """A kernel's cache entries, the selections made from them, and the warm tables made from the selections.

    Reading takes no lock. Changes take a short one, which is never held while anything is compiled or measured.
    """

    def __init__(self) -> None:
        self.memory_store = MemoryStore()  # For `cache_results=False`.
        self.retuned_under: dict[str, Policy] = {}  # By key id: the policy of its latest tuning.
        self.predictors: dict[Hashable, Predictor] = {}  # The latest of each kind, to spare a fit to the same times.
        self.checks: dict[tuple[str, str], Trial] = {}  # Of predicted configs, by key id and config id.
        self._entries: dict[str, KnownEntry] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._derived: dict[Hashable, object] = {}
        self.last_derived: dict[Hashable, object] = {}  # These outlast a new winner, for calls that cannot wait.
        self._tables: weakref.WeakSet[WarmTable] = weakref.WeakSet()
        self._lock = forks.lock()
        on_default_change(self)

    def entry(self, key: Key) -> KnownEntry | None:
        return self._entries.get(key.id)

    def entries(self) -> dict[str, KnownEntry]:
        return self._entries.copy()

    def add_entry(self, key: Key, entry: Entry) -> bool:
        """Keep an entry that was loaded from the store, unless the key has one. Returns whether it was kept."""
        with self._lock:
            return self._entries.setdefault(key.id, known := KnownEntry(entry, own=False)) is known

    def replace_entry(self, key: Key, entry: Entry, *, own: bool) -> None:
        """Give a key a new entry, and drop what was made from its old one. The caller holds `tuning_lock`."""
        with self._lock:
            self._entries[key.id] = KnownEntry(entry, own)
            self.invalidate(key.id)

    def derived(self, name: Hashable, make: Callable[[], _Made]) -> _Made:
        """Something made from all the kernel's stored winners. It is kept until one changes, as misses may be many."""
        if (found := (kept := self._derived).get(name)) is None:
            found = kept[name] = make()
        return cast(_Made, found)

    def selection(self, dispatch_key: Hashable) -> Selection | None:
        return self._selections.get(dispatch_key)

    def set_selection(self, dispatch_key: Hashable, selection: Selection) -> None:
        with self._lock:
            if self._is_current(selection):  # The compiled config is left out: a factory's callable may own memory.
                remember(self._selections, dispatch_key, dataclasses.replace(selection, compiled=None))

    def warm(self, table: WarmTable, selection: Selection, policy: Policy, add: Callable[[], None]) -> None:
        """Call `add`, which puts a selection in a warm table, unless its winner or the policy has changed meanwhile."""
        with self._lock:
            if policy is default_policy() and self._is_current(selection):
                self._tables.add(table)
                add()

    def invalidate(self, key_id: str | None = None) -> None:
        """Drop the selections and warm entries of one key, or all of them."""
        with self._lock:
            self._selections = {k: kept for k, kept in self._selections.items() if key_id not in (None, kept.key_id)}
            self._derived = {}
            self.last_derived = self.last_derived if key_id else {}
            for table in self._tables:
                table.drop(key_id)

    def clear(self) -> None:
        """Forget everything. The cache folder stays as it is."""
        with self._lock:
            self.memory_store = MemoryStore()
            self._entries.clear()
            self.checks.clear()
            self.invalidate()

    def forget(self, key_id: str) -> None:
        """As `clear`, for one key."""
        with self._lock:
            self.memory_store.discard(key_id)
            self._entries.pop(key_id, None)
            self.invalidate(key_id)

    def tuning_lock(self, key: Key) -> AbstractContextManager[None]:
        """The lock that lets one thread at a time tune a key."""
        return claim([(self, key.id)])

    def _is_current(self, selection: Selection) -> bool:
        known = self._entries.get(selection.key_id or "")
        is_latest = selection.entry is None or (known is not None and known.entry is selection.entry)
        return selection.cacheable and is_latest
