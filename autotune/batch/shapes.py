"""Reading a file of shapes. A cell that could be read in two ways is an error, never a guess."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from autotune import log
from autotune.batch.loading import describe
from autotune.batch.op import Column, Op, Shape, columns_of, kernels_of, named, names_of, plain, show, spellings
from autotune.tuned_files import formats, tables
from autotune.tuned_files.cells import to_cell
from autotune.tuned_files.rows import shapes_of
from autotune.tuned_files.tables import BadInput, Table

_LARGEST_SIZE = 2**63 - 1
_WHOLE = re.compile(r"[-+]?(\d{1,30}|\d{1,3}([ _']\d{3}){1,9})([.,]0+)?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3}){0,8}", re.ASCII)
_POWER = re.compile(r"\d(?:\.(\d{1,30}))?[eE]\+?(\d\d?)", re.ASCII)
_SYNONYMS = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "true": "1",
    "yes": "1",
    "false": "0",
    "no": "0",
}

Cells = tuple[int, Sequence[tuple[str, str]]]  # A line, and for each of the op's columns its heading and its cell.


def read_shapes(path: Path, op: Op) -> list[Shape]:
    """The distinct shapes, in the file's order."""
    text, columns = tables.decode(path, tables.read_bytes(path)), columns_of(op)
    if formats.is_json(text):
        return _shapes(path, op, _tuned_cells(path, text, op), ",")
    # The header is that of a tuned file, or has the op's columns.
    table = tables.find_table(path, text, lambda names: _lacks(columns, names) if formats.lacks(names) else [])
    rows = _table_cells(table, op) if formats.lacks(table.header) else _tuned_cells(path, text, op)
    return _shapes(path, op, rows, table.separator)


def _shapes(path: Path, op: Op, rows: Iterator[Cells], separator: str) -> list[Shape]:
    readers = [_reader(column, separator) for column in columns_of(op)]
    shapes: dict[Shape, None] = {}
    for line, cells in rows:
        values = []
        for read, (heading, cell) in zip(readers, cells, strict=True):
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
    return list(shapes)


def _table_cells(table: Table, op: Op) -> Iterator[Cells]:
    columns = columns_of(op)
    _refuse_rows_above(table)
    header = _without_remark(table.header)
    places = _places(table.path, table.header_line, header, columns)
    unknown = dict.fromkeys(name for place, name in enumerate(header) if name and place not in places)
    absent = [column.name for column, place in zip(columns, places, strict=True) if place is None]
    for line, cells in table.rows():
        cells = _without_remark(cells)
        if not any(cell[:1].isdigit() for cell in cells) and not _lacks(columns, cells):  # Files joined end to end.
            header, places = cells, _places(table.path, line, cells, columns)
            unknown |= dict.fromkeys(name for place, name in enumerate(header) if name and place not in places)
            continue
        if len(cells) > len(header):
            raise BadInput(
                f"{table.path}, line {line}, column {len(header) + 1}: the row has {len(cells)} cells, and the header "
                f"{len(header)}. Name every column, and write numbers with no separator between thousands"
            )
        cells += [""] * (len(header) - len(cells))
        yield line, [("", "") if place is None else (header[place], cells[place]) for place in places]
    if unknown:
        names = ", ".join(name if name.isprintable() else ascii(name) for name in unknown)
        taking = f". Their rows are tuned with {_defaults(columns, absent)}" if absent else ""
        log.warn(f"{table.path}: {op.name} does not know these columns, and ignores them: {names}{taking}")


def _tuned_cells(path: Path, text: str, op: Op) -> Iterator[Cells]:
    contents, columns = formats.parse(path, text), columns_of(op)
    contents.require_whole(path)
    kernels = {kernel._tuner.subject.name for kernel in kernels_of(op)}
    ours = [(line, row) for line, row in contents.rows if row.get("op") == op.name]
    ours += [(line, row) for line, row in contents.rows if row.get("op") is None and str(row["kernel"]) in kernels]
    if contents.rows and not ours:
        raise BadInput(f"{path} is a tuned file with no row for {op.name}")
    names, absent = names_of(op), set[str]()
    for line, row in ours:
        for shape in shapes_of(row, names):
            values = dict(zip(names, shape, strict=True))
            absent.update(name for name, value in values.items() if value is None)
            yield line, [(name, value if isinstance(value, str) else to_cell(value)) for name, value in values.items()]
    if absent:  # An exported row has only what is in the signature.
        log.warn(f"{path}: some rows do not give the whole shape, and are tuned with {_defaults(columns, absent)}")


def _defaults(columns: Sequence[Column], names: Collection[str]) -> str:
    return ", ".join(f"{column.name}={column.default}" for column in columns if column.name in names)


def _lacks(columns: Sequence[Column], names: Sequence[str]) -> list[str]:
    present = set(map(plain, _without_remark(list(names))))
    absent = [column for column in columns if present.isdisjoint(spellings(column))]
    required = [column.name for column in absent if column.default is None]
    return required or [column.name for column in absent if len(absent) == len(columns)]


def _places(path: Path, line: int, header: Sequence[str], columns: Sequence[Column]) -> list[int | None]:
    places = []
    for column in columns:
        found = [place for place, name in enumerate(header) if plain(name) in spellings(column)]
        if len(found) > 1:
            both = " and ".join(f"{place + 1} ({header[place]})" for place in found)
            raise BadInput(f"{path}, line {line}: columns {both} would both be {column.name}; remove one")
        places.append(found[0] if found else None)
    return places


def _refuse_rows_above(table: Table) -> None:
    for line, text in enumerate(table.lines[: table.header_line - 1], 1):
        cells = [cell.strip() for cell in text.split(table.separator) if cell.strip()]
        if len(cells) == len(table.header) and 2 * sum(map(str.isdecimal, cells)) > len(cells):
            raise BadInput(f"{table.path}, line {line}: a row above the header, which is on line {table.header_line}")


def _without_remark(cells: list[str]) -> list[str]:
    """`64, 64, 64  # the first layer, twice`."""
    for place, cell in enumerate(cells):
        if "#" in cell and (remark := re.search(r"(?<=[\d\s])#|^#(?=\s|$)" if place else r"(?<=[\d\s])#", cell)):
            before = cell[: remark.start()].strip()
            return [*cells[:place], *[before] * bool(before)]
    return cells


def _reader(column: Column, separator: str) -> Callable[[str], Any]:
    choices = {_meaning(str(choice)): choice for choice in column.choices}

    @functools.lru_cache(maxsize=4096)
    def read(cell: str) -> Any:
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
