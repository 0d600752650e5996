"""The store for `cache_results=False`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from autotune.cache.entry import Entry, Key
from autotune.journal import Journal


class MemoryStore:
    """No other process can see it, so it needs no lease and no journal."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def describe(self, key: Key) -> str:
        return "memory only (cache_results=False)"

    def load(self, key: Key) -> Entry | None:
        return self._entries.get(key.id)

    def neighbours(self, key: Key) -> Iterator[Entry]:
        entries = list(self._entries.values())
        return (entry for entry in entries if entry.key.code == key.code and entry.key.id != key.id)

    def namesakes(self, key: Key) -> Iterator[Entry]:
        return (entry for entry in list(self._entries.values()) if entry.key.kernel == key.kernel)

    def lease(self, key: Key) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    def journal(self, key: Key, terms: str, *, is_ours: bool = True) -> Journal:
        return Journal(None, terms)

    def commit(self, key: Key, entry: Entry) -> Entry:
        present = self._entries.get(key.id)
        if present is None or present.revision == entry.revision:
            self._entries[key.id] = dataclasses.replace(entry, revision=os.urandom(8).hex())
        return self._entries[key.id]
