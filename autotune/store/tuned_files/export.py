"""Writes the cache's winners as a tuned file."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from autotune.base import log, settings
from autotune.base.errors import BadInput, suggestion
from autotune.base.text import count
from autotune.core.entry import Entry, Key, Record
from autotune.core.fingerprint import Json
from autotune.store import query
from autotune.store.tuned_files import formats, updating
from autotune.store.tuned_files.rows import BUILD, TIMES, Row, key_of, row_for, slot, texts, value_of
from autotune.store.tuned_files.times_cell import add_bugs, record_to_serve, with_times

Kept = Mapping[tuple[str, tuple[str, str, str]], Collection[str]]  # Ids of configs, by a kernel's name and build.

_NAMED_FOR_A_KERNEL = 10


def winners(kernel: str | None) -> list[Entry]:
    return [entry for entry in stored(kernel) if entry.winner is not None]


def stored(kernel: str | None) -> list[Entry]:
    """The cache's entries, oldest first."""
    found = sorted(query.survey(settings.cache_dir()), key=lambda each: (each.written, each.path))
    entries = [each.entry for each in found]
    names = sorted({entry.key.kernel for entry in entries if entry.winner is not None})
    if kernel is not None and kernel not in names:
        raise BadInput(f"the cache in {settings.cache_dir()} has no winner for {kernel!r}. {suggestion(kernel, names)}")
    return [entry for entry in entries if kernel in (None, entry.key.kernel)]


def export(path: Path, entries: Iterable[Entry], *, append: bool, kept: Kept | None = None) -> int:
    """Write these entries' winners to a tuned file, and return how many rows the file has."""
    updating.require_writable(path)
    winning, fresh, without_row = [], {}, []
    for entry in entries:
        limit = (kept or {}).get((entry.key.kernel, entry.key.build))
        if (record := record_to_serve(entry, limit)) is not None:
            row = with_times(row_for(entry.key, record, _shape(entry.key.signature)), entry, limit)
            winning.append((entry.key, record))
            fresh[_identity(row)] = row
        else:
            without_row.append(entry)
    add_bugs(fresh.values(), without_row)
    with updating.locked(path):
        present = updating.to_update(path, updating.present_bytes(path))  # Only a tuned file is ever replaced.
        contents = present if append else formats.Contents()
        old = [row for _, row in contents.rows]
        _refuse_beyond_limit(path, [row for row in old if _identity(row) not in fresh], kept or {})
        ordered = sorted(_merged(old, fresh), key=_order)
        columns = formats.widened(contents.columns, ordered)
        lines = (formats.render_row(path, columns, row) for row in ordered)
        updating.replace(path, formats.render(path, columns, lines, contents.comments))
    warn_unchecked(winning)
    return len(ordered)


def _refuse_beyond_limit(path: Path, staying: Iterable[Row], kept: Kept) -> None:
    for key in map(key_of, staying):
        if (key.kernel, key.build) in kept:
            raise BadInput(
                f"{path} has a row of {key.kernel} for {key.shown_signature} that --max-configs cannot replace from "
                "the cache. Leave out --append, or tune that shape"
            )


def warn_unchecked(exported: Iterable[tuple[Key, Record]]) -> None:
    """Count and name, in one warning, the exported configs that passed no check."""
    by_kernel: dict[str, list[str]] = {}
    for key, record in exported:
        if record.checked == "none":
            by_kernel.setdefault(key.kernel, []).append(key.shown_signature)
    lines = []
    for kernel, signatures in by_kernel.items():
        lines += [f"\n  {kernel} for {signature}" for signature in signatures[:_NAMED_FOR_A_KERNEL]]
        if rest := signatures[_NAMED_FOR_A_KERNEL:]:
            lines.append(f"\n  {kernel} for {count(len(rest), 'more signature')}")
    if total := sum(map(len, by_kernel.values())):
        advice = "Tune on real data, with a reference if the configs disagree"
        log.warn(f'exported {count(total, "unchecked winner")} (checked is "none"). {advice}:{"".join(lines)}')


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
            kept[identity, texts(old, "op")] = old | {TIMES: fresh[identity][TIMES]} if identity in fresh else old
            covered.add(identity)
    return [*kept.values(), *(row for identity, row in fresh.items() if identity not in covered)]


def _is_same_measurement(old: Row, new: Row) -> bool:
    is_same_config = all(value_of(old, name, "config") == value_of(new, name, "config") for name in new["parameters"])
    return is_same_config and texts(old, "us", "check") == texts(new, "us", "check")


def _order(row: Row) -> tuple[object, ...]:
    if row.get("op") is not None:  # The sort is stable, so these stay in their op's order.
        return (str(row["op"]),)
    return "", *texts(row, "kernel", "device"), query.natural_order(list(row["signature"].values()))
