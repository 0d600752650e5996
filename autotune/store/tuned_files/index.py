"""Reads the tuned files that `AUTOTUNE_CONFIGS` names, and indexes their rows. A bad file or row costs a warning."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.base import log, settings
from autotune.base.errors import BadInput
from autotune.core.entry import Key
from autotune.core.fingerprint import Json
from autotune.core.former_hashes import as_current
from autotune.core.times import Known, Times, known
from autotune.store.tuned_files import csv_reader, formats, times_cell
from autotune.store.tuned_files.cells import matches
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.rows import TIMES, Row, canonical, key_of, value_of

_WARNINGS_A_FILE = 20


@dataclass(frozen=True)
class PlacedRow:
    place: str  # The file and the line.
    key: Key
    row: Row

    @functools.cached_property
    def times(self) -> Times:
        """The row's config, and the other configs' times. Those count only if the config is the one that was timed."""
        cells = {name: as_current(value_of(self.row, name, "config")) for name in parameters_of(self.row)}
        stored = Times(self.key, [], [])
        try:
            if (cell := self.row.get(TIMES)) is not None:
                stored = times_cell.read_times(self.key, as_current(cell))
        except times_cell.UnreadableTimes as problem:
            text = f"{self.place}: {TIMES} cannot be read: {problem}. Predictions use only the row's winner"
            log.warn(f"{text} ({settings.CONFIGS})", once=(self.place.rpartition(",")[0], TIMES))
        timed = stored.winner.encoded if stored.winner else None
        if timed is not None and timed.keys() == cells.keys() and all(matches(cells[n], [timed[n]]) for n in timed):
            return stored
        bugs = list(stored.bugs())
        return Times(self.key, [known(cells), *bugs], [1.0, *["wrong"] * len(bugs)], stored.bugs_elsewhere)


class KernelRows(dict[str, list[PlacedRow]]):
    """One file's rows for one kernel, by signature."""

    def working(self) -> Iterator[PlacedRow]:
        """The rows of configs that worked, whatever their code or device. Of one signature, the fastest is first."""
        for rows in self.values():
            yield from sorted((each for each in rows if worked(each.row)), key=lambda p: p.row.get("us") or math.inf)

    @functools.cached_property
    def limits(self) -> dict[tuple[str, str, str], dict[str, Known]]:
        """The configs that `--max-configs` kept, by id, for each code, device and compiler."""
        limits: dict[tuple[str, str, str], dict[str, Known]] = {}
        for placed in self.working():
            if times_cell.is_limited(placed.row):
                kept = limits.setdefault(placed.key.build, {})
                kept |= {c.id: c for c, share in zip(placed.times.configs, placed.times.shares(), strict=True) if share}
        return limits


def working_rows(kernel: str) -> Iterator[PlacedRow]:
    return (placed for rows in rows_for(kernel) for placed in rows.working())


def limit_for(key: Key) -> dict[str, Known]:
    """The only configs that the files want this kernel to launch, by id. Empty if they set no limit."""
    return {id: config for rows in rows_for(key.kernel) for id, config in rows.limits.get(key.build, {}).items()}


def worked(row: Row) -> bool:
    """Whether a row is of a config that worked. A hand-written row may give no time, and then ranks last."""
    us = row.get("us")
    return row.get("status") in (None, "ok") and (us is None or (is_number(us) and 0 <= us < math.inf))


def parameters_of(row: Row) -> list[str]:
    return row.get("parameters") or []


def rows_for(kernel: str) -> list[KernelRows]:
    return [_read(path, _version(path)).get(kernel, KernelRows()) for path in settings.tuned_files()]


def _version(path: Path) -> object:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_ino, status.st_mtime_ns, status.st_size
    return None


@functools.lru_cache(maxsize=256)
def _read(path: Path, version: object) -> dict[str, KernelRows]:
    """A file's rows, by kernel and then by signature. `version` is only a key for the cache."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would hang.
            raise BadInput(f"{path} is not a plain file")
        contents = formats.parse(path, csv_reader.decode(path, csv_reader.read_bytes(path)))
    except (BadInput, OSError) as problem:
        log.warn(f"{problem}. Going on without this file ({settings.CONFIGS}).")
        return {}
    for line, reason in contents.unreadable[:_WARNINGS_A_FILE]:
        warn_skipped(f"{path}, line {line}", reason)
    if (more := len(contents.unreadable) - _WARNINGS_A_FILE) > 0:
        log.warn(f"{path}: {more} more rows cannot be read, and are skipped ({settings.CONFIGS})")
    rows: dict[str, KernelRows] = {}
    for line, row in contents.rows:
        placed = PlacedRow(f"{path}, line {line}", key_of(row), row)
        rows.setdefault(placed.key.kernel, KernelRows()).setdefault(canonical(row["signature"]), []).append(placed)
    for by_signature in rows.values():  # A program may have saved a signature's numbers as text.
        for same in list(by_signature.values()):
            signature = {path: _as_numbers(value) for path, value in same[0].key.signature.items()}
            if signature != same[0].key.signature:
                read = [PlacedRow(p.place, dataclasses.replace(p.key, signature=signature), p.row) for p in same]
                by_signature.setdefault(canonical(signature), read)
    return rows


def _as_numbers(value: Json) -> Json:
    """A size or a shape, with text that is a number read as that number."""
    items = value if isinstance(value, list) else [value]
    read = [n if isinstance(item, str) and is_number(n := formats.from_cell(item)) else item for item in items]
    return read if isinstance(value, list) else read[0]


def warn_skipped(place: str, reason: str, once: Hashable = None) -> None:
    log.warn(f"{place} is skipped: {reason} ({settings.CONFIGS})", once=once or (place, reason))
