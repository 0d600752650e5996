"""Where winners are kept between processes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from autotune.cache.entry import Entry, Key

if TYPE_CHECKING:
    from autotune.journal import Journal


class Store(Protocol):
    """No method raises because of the storage: trouble there costs a warning and a miss."""

    def load(self, key: Key) -> Entry | None: ...

    def neighbours(self, key: Key) -> Iterator[Entry]:
        """The entries of the same code for other signatures, devices and compilers."""

    def namesakes(self, key: Key) -> Iterator[Entry]:
        """The entries of every kernel of this name, whatever its code."""

    def lease(self, key: Key) -> AbstractContextManager[bool]:
        """Wait for the sole right to tune this key, or until its holder stops making progress. Yields which."""

    def journal(self, key: Key, terms: str, *, is_ours: bool = True) -> Journal:
        """It is that of the lease's holder. Those who wait read its growth as a sign of life."""

    def commit(self, key: Key, entry: Entry) -> Entry:
        """Store an entry, and return the one that now stands.

        `entry.revision` is that of the entry it was made from. If another has been stored since, that one
        stays and is returned, so that all processes launch the same winner.
        """

    def describe(self, key: Key) -> str:
        """Where the entry is, for the log."""
