"""Reads a file of shapes. An ambiguous cell is an error, never a guess."""

import dataclasses
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from autotune.base import log
from autotune.base.errors import BadInput, suggestion
from autotune.batch.loading import describe
from autotune.batch.op import (
    Column,
    Op,
    Shape,
    columns_of,
    kernels_of,
    named,
    names_of,
    parts_of,
    plain,
    show,
    spellings,
    with_batch,
)
from autotune.store.tuned_files import csv_reader, formats
from autotune.store.tuned_files.csv_reader import Table
from autotune.store.tuned_files.formats import to_cell
from autotune.store.tuned_files.rows import shapes_of

_LARGEST_SIZE = 2**63 - 1
_WHOLE = re.compile(r"[-+]?(\d{1,30}|\d{1,3}([ _']\d{3}){1,9})([.,]0+)?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3}){0,8}", re.ASCII)
_POWER = re.compile(r"\d(?:\.(\d{1,30}))?[eE]\+?(\d\d?)", re.ASCII)
_REMARK = re.compile(r"(?<=[\d\s])#|^#(?=\s|$)")
_THOUSANDS = re.compile(r"0\d\d", re.ASCII)
_SYNONYMS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "double"), "float64"),
    "bf16": "bfloat16",
    **dict.fromkeys(("true", "yes"), "1"),
    **dict.fromkeys(("false", "no"), "0"),
}

Cells = tuple[int, Sequence[tuple[str, str]]]  # A line, and for each of the op's columns its heading and its cell.


@dataclasses.dataclass(frozen=True)
class ShapeFile:
    """What a shape file holds."""

    shapes: list[Shape]  # The distinct shapes, in the file's order.
    defaults: list[str]  # Each default that a row took, as `dtype=float16`, or `dtype=float16 in 2 of 5 rows`.


class _Header:
    """The positions of the op's columns in a table."""

    def __init__(self, path: Path, line: int, cells: Sequence[str], columns: Sequence[Column]) -> None:
        self._path, self._names = path, _headings(cells)
        self._places = [self._place(line, column) for column in columns]
        ignored = [place for place in range(len(self._names)) if place not in self._places]
        self.unknown = [self._names[place] for place in ignored if self._names[place]]
        self.absent = [column.name for column, place in zip(columns, self._places, strict=True) if place is None]
        # Taking `layer #4` for a remark would hide the cells to its right.
        self._free_text = [place for place in ignored if place < max(filter(None, self._places), default=0)]

    def pick(self, line: int, row: Sequence[str]) -> list[tuple[str, str]]:
        cells, width = _without_remark(row, exempt=self._free_text), len(self._names)
        if len(cells) > width:
            raise BadInput(
                f"{self._path}, line {line}, column {width + 1}: the row has {len(cells)} cells, and the header "
                f"{width}. Name every column, and write numbers with no separator between thousands"
            )
        cells += [""] * (width - len(cells))
        return [("", "") if place is None else (self._names[place], cells[place]) for place in self._places]

    def _place(self, line: int, column: Column) -> int | None:
        found = [place for place, name in enumerate(self._names) if plain(name) in spellings(column)]
        if len(found) > 1:
            both = " and ".join(f"{place + 1} ({self._names[place]})" for place in found)
            raise BadInput(f"{self._path}, line {line}: columns {both} would both be {column.name}; remove one")
        return found[0] if found else None


def read_shapes(path: Path, op: Op) -> list[Shape]:
    """The distinct shapes, in the file's order."""
    return read_file(path, op).shapes


@csv_reader.long_cells
def read_file(path: Path, op: Op, settings: Iterable[tuple[str, str]] = ()) -> ShapeFile:
    """`settings` has the heading and the cell of each `--set`, which gives a value that the rows lack."""
    given = _given(op, settings)
    columns = [dataclasses.replace(column, default=given.get(column.name, column.default)) for column in columns_of(op)]
    text = csv_reader.decode(path, csv_reader.read_bytes(path))
    if formats.is_json(text):
        return _shapes(path, op, given, _tuned_cells(path, text, op, columns), ",")
    # The header is that of a tuned file, or has the op's columns.
    table = csv_reader.find_table(path, text, lambda names: _lacks(columns, names) if formats.lacks(names) else [])
    rows = _table_cells(table, op, columns) if formats.lacks(table.header) else _tuned_cells(path, text, op, columns)
    return _shapes(path, op, given, rows, table.separator)


def _given(op: Op, settings: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The values of `--set`, by column."""
    given: dict[str, Any] = {}
    for heading, cell in settings:
        option = f"--set {heading}={cell}"
        column = next((column for column in columns_of(op) if plain(heading) in spellings(column)), None)
        if column is None:
            hint = " ".join(_hints(op, [heading])) or suggestion(heading, names_of(op))
            raise BadInput(f"{option}: {op.name} has no column {heading!r}. {hint}")
        try:
            value = _reader(column, ",")(cell)
        except ValueError as error:
            raise BadInput(f"{option}: {error}") from None
        if given.setdefault(column.name, value) != value:
            raise BadInput(f"{option}: {column.name} is already set to {given[column.name]}")
    return given


def _shapes(path: Path, op: Op, given: Mapping[str, Any], rows: Iterator[Cells], separator: str) -> ShapeFile:
    columns = columns_of(op)
    readers = [_reader(column, separator, given.get(column.name)) for column in columns]
    shapes: dict[Shape, None] = {}
    empty: Counter[str] = Counter()
    count = 0
    for line, cells in rows:
        values, count = [], count + 1
        for column, read, (heading, cell) in zip(columns, readers, cells, strict=True):
            if not cell:
                empty[column.name] += 1
            try:
                values.append(read(cell))
            except ValueError as error:
                raise BadInput(f"{path}, line {line}, column {heading}: {error}") from None
        try:
            op.validate(named(op, shape := tuple(values)))
        except ValueError as error:
            raise BadInput(f"{path}, line {line}: {error} ({show(op, shape)})") from None
        except Exception as error:
            raise BadInput(f"{path}, line {line}: {op.name}.validate raised {describe(error)}") from None
        shapes[shape] = None
    taken = [(column, empty[column.name]) for column in columns if empty[column.name] and column.name not in given]
    defaults = [f"{c.name}={c.default}" + (f" in {n} of {count} rows" if n < count else "") for c, n in taken]
    return ShapeFile(list(shapes), defaults)


def _table_cells(table: Table, op: Op, columns: Sequence[Column]) -> Iterator[Cells]:
    table.refuse_rows_above(width=sum(column.default is None for column in columns))
    headers = [_Header(table.path, table.header_line, table.header, columns)]
    for line, cells in table.rows():
        if any(cell[:1].isdigit() for cell in cells) or _lacks(columns, cells):
            yield line, headers[-1].pick(line, cells)
        else:  # Files that were joined end to end.
            headers.append(_Header(table.path, line, cells, columns))
    if unknown := dict.fromkeys(name for header in headers for name in header.unknown):
        names = ", ".join(name if name.isprintable() else ascii(name) for name in unknown)
        defaults = _defaults(columns, {name for header in headers for name in header.absent})
        taking = f". Their rows are tuned with {defaults}" if defaults else ""
        warning = f"{table.path}: {op.name} does not know these columns, and ignores them: {names}{taking}"
        log.warn(". ".join([warning, *_hints(op, unknown)]))


def _hints(op: Op, headings: Iterable[str]) -> list[str]:
    present = set(map(plain, headings))
    return [hint for heading, hint in op.column_hints.items() if plain(heading) in present]


def _tuned_cells(path: Path, text: str, op: Op, columns: Sequence[Column]) -> Iterator[Cells]:
    contents = formats.parse(path, text)
    contents.require_whole(path)
    kernels = {kernel.tuner.spec.name for part in parts_of(op) for kernel in kernels_of(part)}
    ours = [(line, row) for line, row in contents.rows if row.get("op") == op.name]
    ours += [(line, row) for line, row in contents.rows if row.get("op") is None and str(row["kernel"]) in kernels]
    if contents.rows and not ours:
        raise BadInput(f"{path} is a tuned file with no row for {op.name}")
    names, absent = names_of(op), set[str]()
    for line, row in ours:
        for shape in shapes_of(row, names):
            values = dict(zip(names, shape, strict=True))
            absent.update(name for name, value in zip(names, with_batch(op, shape), strict=True) if value is None)
            yield line, [(name, value if isinstance(value, str) else to_cell(value)) for name, value in values.items()]
    if absent:  # An exported row has only what is in the signature.
        log.warn(f"{path}: some rows do not give the whole shape, and are tuned with {_defaults(columns, absent)}")


def _defaults(columns: Sequence[Column], names: Collection[str]) -> str:
    return ", ".join(f"{column.name}={column.default}" for column in columns if column.name in names)


def _lacks(columns: Sequence[Column], names: Sequence[str]) -> list[str]:
    present = set(map(plain, _headings(names)))
    absent = [column for column in columns if present.isdisjoint(spellings(column))]
    required = [column.name for column in absent if column.default is None]
    return required or [column.name for column in absent if len(absent) == len(columns)]


def _headings(cells: Sequence[str]) -> list[str]:
    return _without_remark(cells, exempt=[place for place, cell in enumerate(cells) if cell.endswith("#")])


def _without_remark(cells: Sequence[str], exempt: Collection[int]) -> list[str]:
    """The cells without a trailing comment, as in `64, 64  # layer 1`. In `exempt` positions, a # is only text."""
    for place, cell in enumerate(cells):
        if "#" in cell and place not in exempt and (remark := _REMARK.search(cell)):
            before = cell[: remark.start()].strip()
            return [*cells[:place], before] if before else list(cells[:place])
    return list(cells)


def _reader(column: Column, separator: str, given: Any = None) -> Callable[[str], Any]:
    """Reads a column's cells. A value that is `given` fills the empty cells, and the others must agree with it."""
    choices = {_meaning(str(choice)): choice for choice in column.choices}

    @functools.lru_cache(maxsize=4096)
    def read(cell: str) -> Any:
        if given is None:
            return parse(cell)
        if cell and parse(cell) != given:
            raise ValueError(f"the file has {cell}, and --set has {given}; --set only gives what the file lacks")
        return given

    def parse(cell: str) -> Any:
        if not cell:
            if column.default is None:
                raise ValueError("the cell is empty")
            return column.default
        if not choices:
            return _size(cell, column.least, separator)
        if _meaning(cell) not in choices:
            raise ValueError(f"{cell!r:.60} is not supported; use {', '.join(map(str, column.choices))}")
        return choices[_meaning(cell)]

    return read


def _size(cell: str, least: int, separator: str) -> int:
    text = unicodedata.normalize("NFKC", cell) if not re.search("[²³¹⁰-₉]", cell) else cell
    if separator in ", " and _THOUSANDS.fullmatch(text):
        raise ValueError(f"{cell!r} looks like the end of a number such as 4{separator}096; write that as 4096")
    if grouped := _GROUPED.fullmatch(text):
        # A comma is the decimal mark where semicolons separate, and may be where tabs do.
        if not grouped[2] and (grouped[1] == "." or separator != ","):
            raise ValueError(f"{cell!r} is ambiguous; if it means {text.replace(grouped[1], '')}, write that")
        size = int(text.replace(grouped[1], ""))
    elif whole := _WHOLE.fullmatch(text):
        size = int(re.sub("[ _']", "", text.removesuffix(whole[3] or "")))
    elif (power := _POWER.fullmatch(text)) and Decimal(text) == (size := int(Decimal(text))):
        if 0 < len(power[1] or "") < int(power[2]):  # A spreadsheet saves 12288 as 1.23E+04 if it shows it so.
            raise ValueError(f"{cell!r} may have been rounded; if it means {size}, write that")
    else:
        raise ValueError(f"{cell!r:.60} is not a whole number")
    if not least <= size <= _LARGEST_SIZE:
        raise ValueError(f"{cell} is too large" if size > least else f"{cell} is less than {least}")
    return size


def _meaning(choice: str) -> str:
    text = re.sub(r"^(torch|tl|np|numpy)\.|\.0$", "", unicodedata.normalize("NFKC", choice).lower())
    return _SYNONYMS.get(text, text)
