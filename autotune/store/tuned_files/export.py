"""Writes the cache's winners as a tuned file."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from autotune.base import settings
from autotune.base.errors import BadInput, suggestion
from autotune.core.entry import Entry
from autotune.core.fingerprint import Json
from autotune.store import query
from autotune.store.tuned_files import formats, updating
from autotune.store.tuned_files.rows import BUILD, Row, row_for, slot, texts, value_of


def winners(kernel: str | None) -> list[Entry]:
    """The cache's entries that have a winner, oldest first."""
    found = sorted(query.survey(settings.cache_dir()), key=lambda each: (each.written, each.path))
    entries = [each.entry for each in found if each.winner is not None]
    names = sorted({entry.key.kernel for entry in entries})
    if kernel is not None and kernel not in names:
        raise BadInput(f"the cache in {settings.cache_dir()} has no winner for {kernel!r}. {suggestion(kernel, names)}")
    return [entry for entry in entries if kernel in (None, entry.key.kernel)]


def export(path: Path, entries: Iterable[Entry], *, append: bool) -> int:
    """Write these entries' winners to a tuned file, and return how many rows the file has."""
    updating.require_writable(path)
    fresh = {_identity(row): row for row in map(_row, entries)}
    with updating.locked(path):
        present = updating.to_update(path, updating.present_bytes(path))  # Only a tuned file is ever replaced.
        contents = present if append else formats.Contents()
        ordered = sorted(_merged([row for _, row in contents.rows], fresh), key=_order)
        columns = formats.widened(contents.columns, ordered)
        lines = (formats.render_row(path, columns, row) for row in ordered)
        updating.replace(path, formats.render(path, columns, lines, contents.comments))
    return len(ordered)


def _row(entry: Entry) -> Row:
    record = next(record for record in entry.records if record.id == entry.winner)
    return row_for(entry.key, record, _shape(entry.key.signature))


def _shape(signature: Mapping[str, Json]) -> dict[str, Json]:
    """The shape columns for an entry, which knows no op: the signature's plain arguments, and its first dtype."""
    dtypes = [value for path, value in signature.items() if path.endswith(".dtype")]
    plain = {path: value for path, value in signature.items() if "." not in path}
    return plain | {"dtype": dtypes[0]} if dtypes and "dtype" not in signature else plain


def _identity(row: Row) -> tuple[str, ...]:
    """What makes a row distinct. Every build keeps its row, since only a running program knows which is current."""
    return *slot(row), *texts(row, *BUILD)


def _merged(present: Iterable[Row], fresh: Mapping[tuple[str, ...], Row]) -> list[Row]:
    """The old and new rows. An old row of the same measurement stays, since a row from `run` has shape and rates."""
    kept, covered = {}, set()
    for old in present:
        identity = _identity(old)
        if identity not in fresh or _is_same_measurement(old, fresh[identity]):
            kept[identity, texts(old, "op")] = old
            covered.add(identity)
    return [*kept.values(), *(row for identity, row in fresh.items() if identity not in covered)]


def _is_same_measurement(old: Row, new: Row) -> bool:
    is_same_config = all(value_of(old, name, "config") == value_of(new, name, "config") for name in new["parameters"])
    return is_same_config and texts(old, "us", "check") == texts(new, "us", "check")


def _order(row: Row) -> tuple[object, ...]:
    if row.get("op") is not None:  # The sort is stable, so these stay in their op's order.
        return (str(row["op"]),)
    return "", *texts(row, "kernel", "device"), query.natural_order(list(row["signature"].values()))
