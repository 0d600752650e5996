"""Lists and filters the entries of a cache folder, which may hold the user's files and be changing meanwhile."""

import contextlib
import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.base import settings
from autotune.base.errors import suggestion
from autotune.core.config import Config
from autotune.core.entry import DamagedEntry, Entry, Key, NewerFormat, Record
from autotune.core.fingerprint import Json
from autotune.core.results import Trial, ranked
from autotune.store.cache import read_entry

_FOLDER = re.compile(r"\w{0,80}-[0-9a-f]{16}", re.ASCII)
_ENTRY = re.compile(r"[0-9a-f]{16}\.json")


def entries(root: Path) -> Iterator[tuple[Path, Entry]]:
    """Every entry that can be read, in the order of their paths."""
    for folder in kernel_folders(root):
        for path in children(folder):
            if is_named_as_entry(path):
                with contextlib.suppress(DamagedEntry, NewerFormat, OSError):
                    if entry := read_in_place(path):
                        yield path, entry


def kernel_folders(root: Path) -> list[Path]:
    return [path for path in children(root) if _FOLDER.fullmatch(path.name)]


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def is_named_as_entry(path: Path) -> bool:
    return _ENTRY.fullmatch(path.name) is not None


def read_in_place(path: Path) -> Entry | None:
    """The entry in a file, or None if there is no such file. Raises if the entry does not match its path."""
    if not path.is_file():  # Opening a pipe would hang.
        return None
    entry = read_entry(path)
    if entry and (path.stem != entry.key.id or not path.parent.name.endswith(f"-{entry.key.code}")):
        raise DamagedEntry("it is for another kernel, device or signature than its name says")
    return entry


# Closures that one job tunes together differ only in their code, and a copied folder has all its files at one time.
_SETTLING_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Selects entries by exact kernel name, by whole words of the device or compiler name, and by id prefixes."""

    kernel: str | None = None
    device: str | None = None
    compiler: str | None = None
    ids: tuple[str, ...] = ()

    def admits(self, key: Key) -> bool:
        return (
            self.kernel in (None, key.kernel)
            and _mentions(key.device, self.device)
            and _mentions(key.compiler, self.compiler)
            and key.id.startswith(self.ids or "")
        )


@dataclass(frozen=True, kw_only=True)
class Stored:
    path: Path
    entry: Entry
    written: float  # In seconds since the epoch.
    stale: bool

    @functools.cached_property
    def winner(self) -> Record | None:
        passed = (record for record in self.entry.records if record.status == "ok")
        return next((record for record in passed if record.id == self.entry.winner), None)

    @property
    def best(self) -> Mapping[str, Json] | None:
        return self.winner.config if self.winner else None

    @property
    def us(self) -> float | None:
        return self.winner.us if self.winner else None

    @property
    def ranking(self) -> list[Trial]:
        return ranked([record.trial(Config(record.config)) for record in self.entry.records], self.best)

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.entry.records if record.status != "ok"]


def survey(root: Path) -> list[Stored]:
    """Every entry that can be read, sorted by kernel, device, compiler, code and signature."""
    found = []
    for path, entry in entries(root):
        with contextlib.suppress(OSError):
            found.append((path, entry, path.stat().st_mtime))
    stale = _stale([(entry, written) for _, entry, written in found])
    stored = [Stored(path=path, entry=entry, written=at, stale=entry.key.id in stale) for path, entry, at in found]
    return sorted(stored, key=lambda each: (_version(each.entry.key), _in_order(each.entry.key.signature)))


def unreadable(root: Path, found: Sequence[Stored]) -> Iterator[str]:
    """The problem with each file that is named like an entry, and is not among the `found` entries."""
    known = {each.path for each in found}
    for path in itertools.chain.from_iterable(map(children, kernel_folders(root))):
        if is_named_as_entry(path) and path not in known:
            try:
                read_in_place(path)
            except (DamagedEntry, NewerFormat, OSError) as problem:
                yield f"{path}: {problem}"


def by_version(found: Iterable[Stored]) -> list[list[Stored]]:
    """Surveyed entries, in groups that differ only in their signatures."""
    return [list(group) for _, group in itertools.groupby(found, lambda each: _version(each.entry.key))]


def why_none(root: Path, found: Sequence[Stored], wanted: Filter) -> str:
    """The message for a filter that admits none of the `found` entries."""
    keys = [each.entry.key for each in found]
    if not keys:
        return f"the cache in {root} has no usable entries ({settings.CACHE_DIR} moves it)"
    if wanted.kernel is not None and wanted.kernel not in (kernels := sorted({key.kernel for key in keys})):
        return f"the cache has no kernel {wanted.kernel!r}. {suggestion(wanted.kernel, kernels)}"
    for part, words in ("device", wanted.device), ("compiler", wanted.compiler):
        names = sorted({getattr(key, part) for key in keys})
        if not any(_mentions(name, words) for name in names):
            return f"the cache has no {part} with {words!r} in its name. It has: {'; '.join(names)}"
    return f"no entry in {root} matches"


def natural_order(value: object) -> tuple[int, object]:
    """A sort key for any values that JSON holds, by which 8 comes before 16."""
    if isinstance(value, (int, float)):
        return 0, value
    return (1, tuple(map(natural_order, value))) if isinstance(value, list) else (2, str(value))


def _stale(written: Sequence[tuple[Entry, float]]) -> set[str]:
    """The ids of entries whose signature has a winner under other code, tuned well after their own code last was.

    Reading an entry leaves no trace, so only another entry can show that it is unused. An entry for another device or
    compiler shows nothing, since machines may share the folder.
    """
    last_tuned: dict[object, float] = defaultdict(float)
    last_won: dict[object, float] = defaultdict(float)
    for entry, at in written:
        version, task = _version(entry.key), _task(entry.key)
        last_tuned[version] = max(last_tuned[version], at)
        if entry.winner is not None:
            last_won[task] = max(last_won[task], at)
    keys = (entry.key for entry, _ in written)
    return {key.id for key in keys if last_won[_task(key)] >= last_tuned[_version(key)] + _SETTLING_SECONDS}


def _version(key: Key) -> tuple[str, ...]:
    return key.kernel, key.device, key.compiler, key.code


def _task(key: Key) -> tuple[str, ...]:
    return key.kernel, key.device, key.compiler, repr(sorted(key.signature.items()))


def _in_order(signature: Mapping[str, object]) -> list[object]:
    return [natural_order(value) for value in signature.values()]


def _mentions(name: str, words: str | None) -> bool:
    """Whether a name contains these whole words: "A10" is not in "A100", nor "3.1" in "3.10"."""
    return words is None or re.search(rf"(?<![^\W_]){re.escape(words)}(?![^\W_])", name, re.IGNORECASE) is not None
