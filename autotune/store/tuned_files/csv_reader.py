"""Reads tables as people save them: in any usual encoding and separator, with titles, comments and blank lines."""

import csv
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.base.errors import BadInput
from autotune.base.patches import SharedPatch
from autotune.base.text import decode_text

MOST_ROWS = 1_000_000
_MOST_BYTES = 1 << 30
_HEADER_WITHIN_LINES = 1000
_SEPARATORS = ",\t;| "
_END = "\ud800"  # No decoded text holds it.
_COMMENT = re.compile(r"\s*#(?!N/A\b|NAME\?|DIV/0!|[A-Z]+!)")  # Not a spreadsheet's error, such as #REF!.
_RULE = re.compile(r"[-=:+|\s]+|```\w*")  # As Markdown and database shells draw around a table.

Lacks = Callable[[Sequence[str]], Sequence[str]]  # The required columns that are not among these names.


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[str]
    header_line: int  # Counted from 1, like every line number.
    header: list[str]
    separator: str

    @property
    def comments(self) -> list[str]:
        """The comment lines among the rows, and every line above the header."""
        above = [line for line in self.lines[: self.header_line - 1] if not line.lower().startswith("sep=")]
        remarks = filter(_is_comment, self.lines[self.header_line :])
        return [line.strip() for line in (*above, *remarks) if line.strip(self.separator + " ")]

    def refuse_rows_above(self, width: int) -> None:
        """Raise if a line above the header looks like data, with `width` or more cells that are mostly numbers."""
        for line, text in enumerate(self.lines[: self.header_line - 1], 1):
            cells = [cell for cell in map(str.strip, re.split(f"[,\t;|{self.separator}]", text)) if cell]
            if len(cells) >= width and 2 * sum(map(str.isdecimal, cells)) > len(cells) and not _is_comment(text):
                raise BadInput(f"{self.path}, line {line}: a row above the header, which is on line {self.header_line}")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The number of each row's first line, and its cells. Empty cells at its end are left out."""
        below = ("\n" if _is_not_data(line) else f"{line}\n" for line in self.lines[self.header_line :])
        reader = _reader(itertools.chain(below, [_END]), self.separator)
        line = self.header_line + 1
        try:
            for raw in reader:
                if raw == [_END]:
                    return
                last = self.header_line + reader.line_num
                if last > line and not self._quotes_are_paired(line, last):
                    raise csv.Error("a quotation mark is never closed")
                if (cells := _trimmed(raw)) and not _is_comment(cells[0]):
                    yield line, cells
                line = last + 1
        except csv.Error as error:
            raise BadInput(f"{self.path}, line {line}: {error}") from None

    def _quotes_are_paired(self, first: int, last: int) -> bool:
        """Whether a row on several lines is well quoted. Two stray quotes would turn whole rows into one cell."""
        try:
            return len(list(_reader(self.lines[first - 1 : last], self.separator, strict=True))) == 1
        except csv.Error:
            return False


@SharedPatch
def long_cells() -> Callable[[], object]:
    """Lift the `csv` module's process-wide limit on a cell's length. Tables are read under this."""
    return functools.partial(csv.field_size_limit, csv.field_size_limit(_MOST_BYTES))


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size, chunks = os.fstat(file.fileno()).st_size, list[bytes]()
            # A pipe has no size, so it is counted as it is read.
            while size <= _MOST_BYTES and (chunk := file.read(max(size, 1 << 16))):
                chunks.append(chunk)
                size = max(size, sum(map(len, chunks)))
            if size > _MOST_BYTES:
                raise BadInput(f"{path} is larger than 1 GiB; split it")
            return b"".join(chunks)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def decode(path: Path, content: bytes) -> str:
    """The text, with every line ending in a plain newline."""
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadInput(f"{path} is a workbook or an archive; save it as CSV")
    text, _ = decode_text(content)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{path}, line {line}: a NUL byte, so this is damaged or is not text; save it as UTF-8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def find_table(path: Path, text: str, lacks: Lacks) -> Table:
    """Find the header, which is the first line with the required columns, and from it the separator."""
    lines = text.split("\n", 3 * MOST_ROWS)
    if len(lines) > MOST_ROWS:
        _refuse_too_long(path, lines)
    top = [(number, line) for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1) if line.strip()]
    if not top:
        raise BadInput(f"{path} is empty; it needs a header with {', '.join(lacks([]))}")
    plain = [(number, line) for number, line in top if not _is_comment(line)]
    commented = [(number, line.lstrip()[1:]) for number, line in reversed(top) if _is_comment(line)]  # As in NumPy.
    nearest, least = 0, lacks([])
    for candidates, separator in itertools.product((plain, commented), _SEPARATORS):
        for number, line in candidates:
            names = _split(line, separator)
            if not (missing := lacks(names)):
                return Table(path, lines, number, names, separator)
            if len(missing) < len(least):
                nearest, least = number, missing
    if nearest:
        raise BadInput(f"{path}, line {nearest}: the header has no column {', '.join(least)}")
    raise BadInput(f"{path} has no header; put a line with {', '.join(least)} above the rows")


def _refuse_too_long(path: Path, lines: list[str]) -> None:
    rows = sum(1 for line in lines if line.strip() and not _is_comment(line)) - 1
    if rows > MOST_ROWS or "\n" in lines[-1]:
        raise BadInput(f"{path} has more than {MOST_ROWS:,} rows, the limit; split it")


def _split(line: str, separator: str) -> list[str]:
    return _trimmed(next(_reader([line], separator), []))


def _reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _trimmed(raw: list[str]) -> list[str]:
    cells = [cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def _is_not_data(line: str) -> bool:
    return _is_comment(line) or _RULE.fullmatch(line) is not None
