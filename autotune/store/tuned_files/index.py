"""Reads the tuned files that `AUTOTUNE_CONFIGS` names, and indexes their rows. A bad file or row costs a warning."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.base import log, settings
from autotune.base.errors import BadInput
from autotune.core.entry import Key
from autotune.core.fingerprint import Json
from autotune.store.tuned_files import csv_reader, formats
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.rows import Row, canonical, key_of, value_of

_WARNINGS_A_FILE = 20


@dataclass(frozen=True)
class PlacedRow:
    place: str  # The file and the line.
    key: Key
    row: Row


def winners_of(kernel: str) -> Iterator[tuple[Key, Mapping[str, Json]]]:
    """The key and encoded config of every row for a kernel of this name, whatever its code, device or signature."""
    for by_signature in rows_for(kernel):
        for rows in by_signature.values():
            working = [placed for placed in rows if worked(placed.row)]
            for placed in sorted(working, key=lambda placed: placed.row.get("us") or math.inf):
                yield placed.key, {name: value_of(placed.row, name, "config") for name in parameters_of(placed.row)}


def worked(row: Row) -> bool:
    """Whether a row is of a config that worked. A hand-written row may give no time, and then ranks last."""
    us = row.get("us")
    return row.get("status") in (None, "ok") and (us is None or (is_number(us) and 0 <= us < math.inf))


def parameters_of(row: Row) -> list[str]:
    return row.get("parameters") or []


def rows_for(kernel: str) -> list[dict[str, list[PlacedRow]]]:
    return [_read(path, _version(path)).get(kernel, {}) for path in settings.tuned_files()]


def _version(path: Path) -> object:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_ino, status.st_mtime_ns, status.st_size
    return None


@functools.lru_cache(maxsize=256)
def _read(path: Path, version: object) -> dict[str, dict[str, list[PlacedRow]]]:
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
    rows: dict[str, dict[str, list[PlacedRow]]] = {}
    for line, row in contents.rows:
        placed = PlacedRow(f"{path}, line {line}", key_of(row), row)
        rows.setdefault(placed.key.kernel, {}).setdefault(canonical(row["signature"]), []).append(placed)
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
