"""Compares two tuned files, row by row."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.base.errors import BadInput
from autotune.base.text import assignments, bounded, clipped, count, duration, printable
from autotune.core.fingerprint import Json
from autotune.store.tuned_files import csv_reader, formats
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.index import PlacedRow, parameters_of, worked
from autotune.store.tuned_files.rows import Row, canonical, key_of, slot, value_of


def read_whole(path: Path) -> list[PlacedRow]:
    """Raises `BadInput` unless every row can be read, since a gate that skipped rows would pass too much."""
    if not path.is_file():
        raise BadInput(f"there is no tuned file {path}")
    if not (text := csv_reader.decode(path, csv_reader.read_bytes(path))).strip():
        raise BadInput(f"{path} is empty")
    contents = formats.parse(path, text)
    contents.require_whole(path)
    for line, row in contents.rows:
        if row.get("status") in (None, "ok") and not worked(row):
            raise BadInput(f"{path}, line {line}: us is {row['us']!r:.40}, which is not a time")
    return [PlacedRow(f"{path}, line {line}", key_of(row), row) for line, row in contents.rows if worked(row)]


@dataclass(frozen=True)
class Change:
    """What became of one kernel, device and signature. A row is None in the file that lacks it."""

    old: Row | None
    new: Row | None

    @property
    def ratio(self) -> float | None:
        """The new time over the old."""
        old, new = (row.get("us") if row else None for row in (self.old, self.new))
        return bounded(new) / bounded(old) if is_number(old) and is_number(new) else None

    def kind(self, threshold: float) -> str:
        if self.old is None or self.new is None:
            return "added" if self.old is None else "gone"
        if (ratio := self.ratio or 1.0) > 1 + threshold + 1e-9 or 1 / ratio > 1 + threshold + 1e-9:
            return "slower" if ratio > 1 else "faster"
        return "same" if canonical(_config(self.old)) == canonical(_config(self.new)) else "another config"

    def __str__(self) -> str:
        rows = [row for row in (self.old, self.new) if row]
        times = " -> ".join(duration(row.get("us")) for row in rows) + (
            f" ({self.ratio - 1:+.1%})" if self.ratio else ""
        )
        configs = " -> ".join(dict.fromkeys(assignments(_config(row)) for row in rows))
        where = f"{rows[0]['kernel']}({clipped(assignments(rows[0]['signature']), 200)}) on {rows[0]['device']}"
        return printable(f"{where}: {times}; {configs}")


def compare(old: Iterable[Row], new: Iterable[Row]) -> list[Change]:
    """Of a file's rows for one signature, as under two compilers, those that the other file has too are passed over."""
    before, after = _by_slot(old), _by_slot(new)
    changes = []
    for where in {**before, **after}:
        olds, news = before.get(where, []), after.get(where, [])
        gone, added = [row for row in olds if not _is_in(row, news)], [row for row in news if not _is_in(row, olds)]
        changes.append(Change(_fastest(gone or olds), _fastest(added or news)))
    return changes


def lines(changes: list[Change], threshold: float) -> Iterator[str]:
    kinds = {name: list[Change]() for name in ("slower", "faster", "another config", "added", "gone", "same")}
    for change in sorted(changes, key=lambda change: -(change.ratio or 1)):
        kinds[change.kind(threshold)].append(change)
    for name, group in kinds.items():
        if group and name != "same":
            yield from (f"{name.capitalize()}:", *(f"  {change}" for change in group), "")
    yield f"{count(len(changes), 'row')}: {', '.join(f'{len(group):,} {name}' for name, group in kinds.items())}."
    if ratios := [change.ratio for change in changes if change.ratio]:
        yield f"New time over old, as a geometric mean: {statistics.geometric_mean(ratios):.3f}"


def _by_slot(rows: Iterable[Row]) -> dict[tuple[str, ...], list[Row]]:
    found: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        found.setdefault(slot(row), []).append(row)
    return found


def _is_in(row: Row, rows: list[Row]) -> bool:
    return any(key_of(other).build == key_of(row).build and other.get("us") == row.get("us") for other in rows)


def _fastest(rows: list[Row]) -> Row | None:
    return min(rows, key=lambda row: bounded(row.get("us")), default=None)


def _config(row: Row) -> dict[str, Json]:
    return {name: value_of(row, name, "config") for name in parameters_of(row)}
