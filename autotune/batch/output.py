"""The files that a run writes: the tuned file, and the profile file of all trials."""

import bisect
import operator
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.base.errors import BadInput
from autotune.batch.messages import DeviceGroup, KernelResult, RowVersion, version_of
from autotune.batch.op import Op, Shape, columns_of, names_of, sort_key, with_batch
from autotune.store.tuned_files import formats, updating
from autotune.store.tuned_files.rows import BUILD, PLACE, TIMES, Row, key_of, shapes_of, slot, texts

# A save rewrites the file. The next save waits this many times as long as the last took, which bounds the overhead.
_SAVE_INTERVAL_FACTOR = 9
_order = operator.attrgetter("order")


@dataclass(eq=False)
class _Item:
    """A row, with values that would be slow to recompute for every save."""

    row: Row
    shapes: dict[Shape, None]  # The measured shape comes first. Empty if the row is another op's.
    slot: RowVersion
    version: RowVersion
    order: tuple[Any, ...]
    text: str = ""

    def is_at(self, group: DeviceGroup) -> bool:
        return texts(self.row, *PLACE) in group.places


class Output:
    def __init__(self, path: Path, op: Op, *, is_read_only: bool = False) -> None:
        self._path, self._op, self._is_read_only = path, op, is_read_only
        self.replaced: list[tuple[Row, Row]] = []  # Each old row that a new measurement has replaced, with that.
        self._shape_columns, self._names, self._sort_key = columns_of(op), names_of(op), sort_key(op)
        self._unsaved: list[tuple[DeviceGroup, Shape, Sequence[KernelResult]]] = []
        self._content, self._next_save = b"", 0.0
        formats.require_suffix(path)
        if not is_read_only:
            updating.require_writable(path)
        self._load(updating.present_bytes(path))

    def __len__(self) -> int:
        return len(self._items)

    @property
    def rows(self) -> list[Row]:
        return [item.row for item in self._items]

    def done_at(self, group: DeviceGroup) -> set[Shape]:
        """The shapes that have rows for this device, none of them stale."""
        current: set[Shape] = set()
        stale: set[Shape] = set()
        for item in self._items:
            if item.is_at(group):
                (current if item.version in group.versions else stale).update(item.shapes)
        return current - stale

    def has(self, signature: RowVersion) -> bool:
        return bool(self._by_slot.get(signature))

    def add(self, group: DeviceGroup, shape: Shape, results: Sequence[KernelResult]) -> None:
        self._unsaved.append((group, shape, results))

    def replace_kernels(self, rows: Sequence[tuple[DeviceGroup, Shape, Row, Row | None]]) -> None:
        """Save these as all the rows of their kernels. Each winner's row is paired with the row to write, if any."""
        builds, slots = {texts(row, "kernel", *PLACE, *BUILD) for _, _, row, _ in rows}, {slot(row[2]) for row in rows}
        ours = [item for item in self._items if texts(item.row, "kernel", *PLACE, *BUILD) in builds]
        if other := next((item.row for item in ours if item.slot not in slots), None):
            raise BadInput(
                f"{self._path} has a row of {other['kernel']} for {key_of(other).shown_signature}, which this run did "
                "not call, so --max-configs cannot cover it. Add that shape, or write to another file"
            )
        written = set()
        for group, shape, winning, row in rows:
            if row is None:
                for item in list(self._by_slot[slot(winning)]):
                    self._remove(item)
            else:
                self.add(group, shape, [KernelResult(row=row, measured=slot(row) not in written)])
                written.add(slot(row))
        self.save()

    def save_if_due(self) -> None:
        if self._unsaved and time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if self._is_read_only:
            return
        with updating.locked(self._path):
            started = time.monotonic()
            if (content := updating.present_bytes(self._path)) != self._content:  # Another run has saved.
                self._load(content)
            for group, shape, results in self._unsaved:
                for result in results:
                    if result.row is not None:
                        self._put(group, shape, result.row, result.measured)
                for item in self._as_loaded.get(shape, ()):  # Rows of kernels that the op no longer calls.
                    if item.version not in group.versions and item.is_at(group):
                        self._remove(item)
            if (content := self._render()) != self._content:
                updating.replace(self._path, content)
            self._content, self._unsaved = content, []
        self._next_save = time.monotonic() + _SAVE_INTERVAL_FACTOR * (time.monotonic() - started)

    def _load(self, content: bytes) -> None:
        contents = updating.to_update(self._path, content)
        self._content, self._columns, self._comments = content, contents.columns, contents.comments
        self._items = sorted((self._item(row, line) for line, row in contents.rows), key=_order)
        self._changed = dict.fromkeys(self._items)
        self._by_slot: dict[RowVersion, list[_Item]] = defaultdict(list)
        self._as_loaded: dict[Shape, list[_Item]] = defaultdict(list)
        for item in self._items:
            self._by_slot[item.slot].append(item)
            for shape in item.shapes:
                self._as_loaded[shape].append(item)

    def _item(self, row: Row, line: int = 0) -> _Item:
        shapes = shapes_of(row, self._names) if row.get("op") == self._op.name else []
        shapes = [with_batch(self._op, shape) for shape in shapes]
        if not all(map(self._is_shape, shapes)):
            shapes = []
        where = slot(row)
        order = (0, self._sort_key(shapes[0]), where) if shapes else (1, line)  # Other ops' rows keep their order.
        return _Item(row, dict.fromkeys(shapes), where, version_of(row), (*texts(row, "op"), *order))

    def _is_shape(self, shape: Shape) -> bool:
        pairs = zip(self._shape_columns, shape, strict=True)
        return all(value in c.choices if c.choices else isinstance(value, (int, float)) for c, value in pairs)

    def _put(self, group: DeviceGroup, shape: Shape, row: Row, measured: bool) -> None:
        new = self._item(row)
        for old in list(self._by_slot[new.slot]):
            if old.shapes and texts(old.row, *BUILD) == texts(row, *BUILD):
                if not measured and (old.version == new.version or texts(old.row, "us") == texts(row, "us")):
                    # The old row has the shape that was timed, and so the rates.
                    old.shapes[shape], old.row["terms"], old.version = None, row["terms"], new.version
                    old.row[TIMES] = row.get(TIMES)
                    self._changed[old] = None
                    return
                new.shapes |= old.shapes
            # Another of the op's kernels, with the same name.
            has_same_name = old.shapes and old.version in group.versions and old.version != new.version
            if old.row.get("op") in (None, self._op.name) and not has_same_name:
                self._remove(old)
                self.replaced.append((old.row, row))
        bisect.insort(self._items, new, key=_order)
        self._by_slot[new.slot].append(new)
        self._changed[new] = None

    def _remove(self, item: _Item) -> None:
        if item in self._by_slot[item.slot]:
            self._by_slot[item.slot].remove(item)
            del self._items[self._items.index(item, bisect.bisect_left(self._items, item.order, key=_order))]
            self._changed.pop(item, None)

    def _render(self) -> bytes:
        for item in self._changed:
            if len(item.shapes) > 1:
                item.row["shared_with"] = self._differences(*item.shapes)
        columns = formats.widened(self._columns, (item.row for item in self._changed))
        for item in self._changed if columns == self._columns else self._items:
            item.text = formats.render_row(self._path, columns, item.row)
        self._columns, self._changed = columns, {}
        return formats.render(self._path, columns, [item.text for item in self._items], self._comments)

    def _differences(self, own: Shape, *others: Shape) -> list[dict[str, Any]]:
        return [
            {name: theirs for name, ours, theirs in zip(self._names, own, other, strict=True) if theirs != ours}
            for other in sorted(others, key=self._sort_key)
        ]


class ProfileFile:
    def __init__(self, path: Path) -> None:
        formats.require_suffix(path, (".csv", ".tsv"))
        updating.require_writable(path)
        self._path, self._header, self._columns = path, b"", [""]
        if path.exists():
            with updating.locked(path):
                self._rewrite([])

    def append(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        with updating.locked(self._path):
            if not self._can_append(rows):
                self._rewrite(rows)
                return
            with self._path.open("a", encoding="utf-8") as file:
                file.write("".join(f"{formats.render_row(self._path, self._columns, row)}\n" for row in rows))

    def _can_append(self, rows: Sequence[Row]) -> bool:
        """Whether the rows need no new column, and no other run has changed the header or left a partial line."""
        if formats.widened(self._columns, rows) != self._columns or not self._path.exists():
            return False
        with self._path.open("rb") as file:
            if file.read(len(self._header)) != self._header:
                return False
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"

    def _rewrite(self, new: Sequence[Row]) -> None:
        path, content = self._path, updating.present_bytes(self._path)
        try:
            contents = updating.to_update(path, content, "profile")
        except BadInput:
            whole_lines = content[: content.rfind(b"\n") + 1]  # The last may have been cut short.
            contents = updating.to_update(path, whole_lines, "profile")
            if "status" not in contents.columns:
                raise
        self._columns = formats.widened(contents.columns, new)
        self._header = formats.render(path, self._columns, [], contents.comments)
        if new:
            lines = (formats.render_row(path, self._columns, row) for row in (*(r for _, r in contents.rows), *new))
            updating.replace(path, formats.render(path, self._columns, lines, contents.comments))
