"""Where winners are kept: a folder with one JSON file for each entry, or this process's memory."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from autotune.base import log, settings
from autotune.base.files import LockHeld, atomic_write, file_lock
from autotune.core.entry import DamagedEntry, Entry, Key, NewerFormat, dumps, loads
from autotune.store.journal import Journal


class Store(Protocol):
    """A place to keep entries. A storage error never raises: it causes a warning and a cache miss."""

    def load(self, key: Key) -> Entry | None: ...

    def neighbours(self, key: Key) -> Iterator[Entry]:
        """The entries of the same code for other signatures, devices and compilers."""

    def entries_for_kernel(self, key: Key) -> Iterator[Entry]:
        """The entries of every kernel of this name, whatever its code."""

    def lease(self, key: Key, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Wait for the sole right to tune this key, or until the holder stalls. Yields whether the right was won."""

    def journal(self, key: Key, terms: str, *, is_ours: bool = True) -> Journal:
        """The journal of this key's tuning. The lease's holder writes it, and waiters see its growth as progress."""

    def commit(self, key: Key, entry: Entry) -> Entry:
        """Store an entry, and return the entry that the store now has.

        If the store has changed since `entry.revision`, its newer entry stays, so all processes launch one winner.
        """

    def describe(self, key: Key) -> str:
        """Where the entry is, for the log."""


COMMIT_LOCK, COMMIT_TIMEOUT_SECONDS = "commit.lock", 2.0
_POLL_SECONDS = 0.25
_LARGEST_ENTRY_BYTES = 256 << 20


class FileStore:
    def __init__(self, root: Path, timeout: float = 15.0) -> None:
        self._root, self._timeout = root, timeout

    def path(self, key: Key) -> Path:
        name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in key.kernel[:80])
        return self._root / f"{name}-{key.code}" / f"{key.id}.json"

    def describe(self, key: Key) -> str:
        return f"{self.path(key)} ({settings.CACHE_DIR} moves it)"

    def load(self, key: Key) -> Entry | None:
        path = self.path(key)
        try:
            return read_entry(path, key)
        except NewerFormat as problem:
            log.warn(f"{path} is from a newer release: {problem}. Tuning again, and leaving it as it is.", once=path)
        except (DamagedEntry, OSError) as problem:
            log.warn(f"{path} cannot be used: {problem}. Tuning again.", once=path)
        return None

    def neighbours(self, key: Key) -> Iterator[Entry]:
        entries = self._matching(f"{self.path(key).parent.name}/*.json")
        return (entry for entry in entries if entry.key.id != key.id)

    def entries_for_kernel(self, key: Key) -> Iterator[Entry]:
        entries = self._matching(f"{self.path(key).parent.name.removesuffix(key.code)}*/*.json")
        return (entry for entry in entries if entry.key.kernel == key.kernel)

    def lease(self, key: Key, *, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        path = self.path(key)
        with contextlib.suppress(OSError):  # `commit` is where an unwritable folder is reported.
            path.parent.mkdir(parents=True, exist_ok=True)
        progress = functools.partial(_size, path.with_suffix(".journal"))
        return _lease(path.with_suffix(".lock"), progress if wait else lambda: None, self._timeout if wait else 0.001)

    def journal(self, key: Key, terms: str, *, is_ours: bool = True) -> Journal:
        return Journal(self.path(key).with_suffix(".journal"), terms, is_ours=is_ours)

    def commit(self, key: Key, entry: Entry) -> Entry:
        path = self.path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Two processes get here together only when one has given up on the other's lease.
            with _lease(path.with_name(COMMIT_LOCK), lambda: None, COMMIT_TIMEOUT_SECONDS):
                with contextlib.suppress(DamagedEntry):
                    if (present := read_entry(path, key)) and present.revision != entry.revision:
                        return present
                stored = dataclasses.replace(entry, revision=os.urandom(8).hex())
                atomic_write(path, dumps(stored).encode())
                return stored
        except NewerFormat:
            self.load(key)  # Warns, if it has not yet.
        except OSError as problem:
            log.warn(
                f"cannot write to the cache in {self._root}: {problem}. Winners will last for this process only; "
                f"set {settings.CACHE_DIR} to a writable folder to keep them.",
                once=self._root,
            )
        return entry

    def _matching(self, pattern: str) -> Iterator[Entry]:
        with contextlib.suppress(OSError):
            for path in sorted(self._root.glob(pattern)):
                with contextlib.suppress(DamagedEntry, NewerFormat, OSError):
                    if entry := read_entry(path):
                        yield entry


def read_entry(path: Path, key: Key | None = None) -> Entry | None:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > _LARGEST_ENTRY_BYTES:
                raise DamagedEntry(f"it is larger than {_LARGEST_ENTRY_BYTES >> 20} MiB")
            entry = loads(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    if key is not None and entry.key.id != key.id:
        raise DamagedEntry("it is for another kernel, device or signature than its name says")
    return entry


def _size(path: Path) -> int | None:
    with contextlib.suppress(OSError), path.open("rb") as file:  # Opening, unlike stat, makes NFS ask the server.
        return file.seek(0, os.SEEK_END)
    return None


class MemoryStore:
    """The store for `cache_results=False`. No other process can see it, so it needs no lease and no journal."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = {entry.key.id: entry for entry in entries}

    def describe(self, key: Key) -> str:
        return "memory only (cache_results=False)"

    def load(self, key: Key) -> Entry | None:
        return self._entries.get(key.id)

    def neighbours(self, key: Key) -> Iterator[Entry]:
        entries = list(self._entries.values())
        return (entry for entry in entries if entry.key.code == key.code and entry.key.id != key.id)

    def entries_for_kernel(self, key: Key) -> Iterator[Entry]:
        return (entry for entry in list(self._entries.values()) if entry.key.kernel == key.kernel)

    def copy(self) -> "MemoryStore":
        return MemoryStore(list(self._entries.values()))

    def discard(self, key_id: str) -> None:
        self._entries.pop(key_id, None)

    def lease(self, key: Key, *, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    def journal(self, key: Key, terms: str, *, is_ours: bool = True) -> Journal:
        return Journal(None, terms)

    def commit(self, key: Key, entry: Entry) -> Entry:
        present = self._entries.get(key.id)
        if present is None or present.revision == entry.revision:
            self._entries[key.id] = dataclasses.replace(entry, revision=os.urandom(8).hex())
        return self._entries[key.id]


@contextlib.contextmanager
def _lease(path: Path, progress: Callable[[], object], timeout: float) -> Iterator[bool]:
    """Take a lock, or go on without it. Yields False if another process still holds it.

    A holder is waited for while `progress()` keeps changing, and for `timeout` seconds after. No clocks are compared,
    since they differ between hosts.
    """
    with contextlib.ExitStack() as held:
        seen, deadline, is_ours = progress(), time.monotonic() + timeout, False
        while not is_ours and time.monotonic() < deadline:
            try:
                held.enter_context(file_lock(path, timeout=min(_POLL_SECONDS, timeout)))
                is_ours = True
            except LockHeld:
                if (now := progress()) != seen:
                    seen, deadline = now, time.monotonic() + timeout
            except OSError:  # A read-only folder, or a file system without locks.
                is_ours = True
        yield is_ours
