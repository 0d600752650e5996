"""`--profile-file`: every trial, appended under one header."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from autotune.tuned_files import formats, tables, updating
from autotune.tuned_files.rows import Row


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
        """Not if there are new columns, or another run has changed the header or was killed in mid-line."""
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
        except tables.BadInput:
            whole_lines = content[: content.rfind(b"\n") + 1]  # The last may have been cut short.
            contents = updating.to_update(path, whole_lines, "profile")
            if "status" not in contents.columns:
                raise
        self._columns = formats.widened(contents.columns, new)
        self._header = formats.render(path, self._columns, [], contents.comments)
        if new:
            lines = (formats.render_row(path, self._columns, row) for row in (*(r for _, r in contents.rows), *new))
            updating.replace(path, formats.render(path, self._columns, lines, contents.comments))
