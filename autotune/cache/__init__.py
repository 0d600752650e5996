"""Where winners are kept between processes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from autotune.cache.entry import Entry, Key
from autotune.fingerprint import Json


class Store(Protocol):
    """No method raises because of the storage: trouble there costs a warning and a miss."""

    def load(self, key: Key) -> Entry | None: ...

    def neighbours(self, key: Key) -> Iterator[Entry]:
        """The entries of the same code for other signatures, devices and compilers."""

    def lease(self, key: Key) -> AbstractContextManager[None]:
        """Wait for the sole right to tune this key, or until its holder has stopped making progress."""

    def journal(self, key: Key, event: Mapping[str, Json]) -> None:
        """Note a step of the tuning under way. Those who wait for the lease read it as a sign of life."""

    def commit(self, key: Key, entry: Entry) -> Entry:
        """Store an entry, and return the one that now stands.

        `entry.revision` is that of the entry it was made from. If another has been stored since, that one
        stays and is returned, so that all processes launch the same winner.
        """

    def describe(self, key: Key) -> str:
        """Where the entry is, for the log."""
