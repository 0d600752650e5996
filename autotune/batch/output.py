"""The tuned file of a run: what it already covers, and saving into it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.batch.jobs import Finding, Site, Stamp, stamp_of
from autotune.batch.op import Op, Shape, columns_of, names_of, sort_key
from autotune.tuned_files import formats, updating
from autotune.tuned_files.rows import BUILD, PLACE, Row, shapes_of, slot, texts

# A save rewrites the file. So that saving stays a small part of any run, the next waits for this many times as long.
_REST = 9


@dataclass(eq=False)
class _Item:
    """A row, and what is slow to work out again for every save."""

    row: Row
    shapes: dict[Shape, None]  # The one that it was measured on is first. Empty if the row is not this op's.
    place: Stamp
    stamp: Stamp
    order: tuple[Any, ...]
    text: str | None = None


class Output:
    def __init__(self, path: Path, op: Op) -> None:
        self._path, self._op, self._names, self._sort_key = path, op, names_of(op), sort_key(op)
        self._unsaved: list[tuple[Site, Shape, Sequence[Finding]]] = []
        self._content, self._rested_at = b"", 0.0
        formats.require_suffix(path)
        updating.require_writable(path)
        self._load(updating.present_bytes(path))

    def __len__(self) -> int:
        return sum(map(len, self._slots.values()))

    def done_at(self, site: Site) -> set[Shape]:
        """The shapes that have rows for this device, none of them stale."""
        current: set[Shape] = set()
        stale: set[Shape] = set()
        for item in self._items():
            if item.place in site.places:
                (current if item.stamp in site.stamps else stale).update(item.shapes)
        return current - stale

    def add(self, site: Site, shape: Shape, findings: Sequence[Finding]) -> None:
        self._unsaved.append((site, shape, findings))

    def has(self, signature: Stamp) -> bool:
        return bool(self._slots.get(signature))

    def save_if_due(self) -> None:
        if self._unsaved and time.monotonic() >= self._rested_at:
            self.save()

    def save(self) -> None:
        with updating.locked(self._path):
            started = time.monotonic()
            if (content := updating.present_bytes(self._path)) != self._content:  # Another run has saved.
                self._load(content)
            for _, shape, findings in self._unsaved:
                for finding in findings:
                    self._put(shape, finding)
            self._drop_stale()
            if (content := self._render()) != self._content:
                updating.replace(self._path, content)
            self._content, self._unsaved = content, []
        self._rested_at = time.monotonic() + _REST * (time.monotonic() - started)

    def _load(self, content: bytes) -> None:
        contents = updating.to_update(self._path, content)
        self._content, self._columns, self._comments = content, contents.columns, contents.comments
        self._slots: dict[Stamp, list[_Item]] = {}
        for line, row in contents.rows:
            self._slots.setdefault(slot(row), []).append(self._item(row, line))

    def _item(self, row: Row, line: int = 0) -> _Item:
        shapes = shapes_of(row, self._names) if row.get("op") == self._op.name else []
        shapes = shapes if all(map(self._is_shape, shapes)) else []
        # The rows of other ops stay in the order that they have.
        order = (0, self._sort_key(shapes[0]), slot(row)) if shapes else (1, line)
        return _Item(row, dict.fromkeys(shapes), texts(row, *PLACE), stamp_of(row), (*texts(row, "op"), *order))

    def _is_shape(self, shape: Shape) -> bool:
        pairs = zip(columns_of(self._op), shape, strict=True)
        return all(value in c.choices if c.choices else isinstance(value, (int, float)) for c, value in pairs)

    def _put(self, shape: Shape, finding: Finding) -> None:
        if (row := finding.row) is None:
            return
        new, rivals = self._item(row), self._slots.setdefault(slot(row), [])
        build = texts(row, *BUILD)
        old = next((item for item in rivals if item.shapes and texts(item.row, *BUILD) == build), None)
        if old and not finding.measured and (old.stamp == new.stamp or texts(old.row, "us") == texts(row, "us")):
            old.shapes[shape], old.row["terms"], old.stamp, old.text = None, row["terms"], new.stamp, None
            return
        new.shapes |= old.shapes if old else {}
        # An exported row gives way to this one. That of another op does not, and this op's own are for `_drop_stale`.
        rivals[:] = [new, *(item for item in rivals if item is not old and item.row.get("op") is not None)]

    def _drop_stale(self) -> None:
        tuned: dict[Site, set[Shape]] = {}
        for site, shape, _ in self._unsaved:
            tuned.setdefault(site, set()).add(shape)
        for site, shapes in tuned.items():
            for rivals in self._slots.values():
                for item in [i for i in rivals if i.stamp not in site.stamps and i.row.get("op") == self._op.name]:
                    is_replaced = any(other.stamp in site.stamps and other.shapes for other in rivals)
                    if item.place in site.places and (is_replaced or not shapes.isdisjoint(item.shapes)):
                        rivals.remove(item)

    def _render(self) -> bytes:
        items = sorted(self._items(), key=lambda item: item.order)
        changed = [item for item in items if item.text is None]
        for item in changed:
            if len(item.shapes) > 1:
                item.row["shared_with"] = self._differences(*item.shapes)
        if (columns := formats.widened(self._columns, (item.row for item in changed))) != self._columns:
            self._columns, changed = columns, items
        for item in changed:
            item.text = formats.render_row(self._path, columns, item.row)
        return formats.render(self._path, columns, (item.text or "" for item in items), self._comments)

    def _differences(self, own: Shape, *others: Shape) -> list[dict[str, Any]]:
        return [
            {name: theirs for name, ours, theirs in zip(self._names, own, other, strict=True) if theirs != ours}
            for other in sorted(others, key=self._sort_key)
        ]

    def _items(self) -> list[_Item]:
        return [item for rivals in self._slots.values() for item in rivals]
