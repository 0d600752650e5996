"""Reads and writes tuned files as CSV, TSV or JSON. Reading goes by a file's content, and writing by its suffix."""

import contextlib
import csv
import functools
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

from autotune.base.errors import BadInput
from autotune.core.fingerprint import Json
from autotune.store.tuned_files import csv_reader
from autotune.store.tuned_files.csv_reader import MOST_ROWS
from autotune.store.tuned_files.rows import COLUMNS, FORMAT, OWN_COLUMNS, REQUIRED, Row, composed

_AROUND_JSON = re.compile(r"^[ \t]*(?:(//.*)|```\w*[ \t]*)$", re.MULTILINE)  # A comment, or a Markdown fence.
_JSON_START = re.compile(r'\s*(?:(?://|```).*\n\s*)*(\[\s*[{\]]|\{\s*["}])')
_NUMERIC = ("format", "num_cu", "config_id", "us", "tflops", "gbps", "error", "metric")
_POINT_IN_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_GAP = re.compile(r"[\s,]*")


@dataclass
class Contents:
    columns: list[str] = field(default_factory=lambda: list(COLUMNS))
    rows: list[tuple[int, Row]] = field(default_factory=list)  # Each with its line.
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # The other lines, each with the reason.
    comments: list[str] = field(default_factory=list)

    def add(self, line: int, row: Row) -> None:
        for column in _NUMERIC:  # As text. If `1,250` is a time, it is read as 1.25. It never chooses a config.
            numbers = numbers_in(text) if isinstance(text := row.get(column), str) else []
            if len(numbers) == 1 or (numbers and column != "config_id"):
                row[column] = min(numbers, key=abs)
        if problem := _problem_with(row):
            self.unreadable.append((line, problem))
            return
        if names := row.get("parameters"):
            row["parameters"] = list(map(composed, names))
        self.rows.append((line, row))

    def require_whole(self, path: Path) -> None:
        if self.unreadable:
            line, reason = self.unreadable[0]
            raise BadInput(f"{path}, line {line}: {reason}")


def require_suffix(path: Path, suffixes: Sequence[str] = (".csv", ".tsv", ".json")) -> None:
    if path.suffix.lower() not in suffixes:
        raise BadInput(f"{path} must end in {' or '.join(suffixes)}, which decides its format")


def is_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def lacks(names: Sequence[str]) -> list[str]:
    present = {name.lower() for name in names}
    return [column for column in REQUIRED if column not in present]


def parse(path: Path, text: str) -> Contents:
    if not text.strip():
        return Contents()
    return _parse_json(path, text) if is_json(text) else _parse_table(path, text)


def render_row(path: Path, columns: Sequence[str], row: Row) -> str:
    if path.suffix.lower() == ".json":
        return json.dumps({name: row[name] for name in columns if row.get(name) is not None})
    text, separator = io.StringIO(), "\t" if path.suffix.lower() == ".tsv" else ","
    csv.writer(text, delimiter=separator, lineterminator="").writerow(map(to_cell, map(row.get, columns)))
    return text.getvalue()


def render(path: Path, columns: Sequence[str], rows: Iterable[str], comments: Sequence[str] = ()) -> bytes:
    """A whole file, from the results of `render_row`."""
    if path.suffix.lower() == ".json":
        return "\n".join(
            [*(line for line in comments if line.startswith("//")), "[", ",\n".join(rows), "]", ""]
        ).encode()
    remarks = [line if line.startswith("#") else f"# {line}" for line in comments]
    return "\n".join([*remarks, render_row(path, columns, {name: name for name in columns}), *rows, ""]).encode()


def widened(columns: Sequence[str], rows: Iterable[Row]) -> list[str]:
    """The columns, plus the rows' new columns. Each new column goes before the column that follows it in its row."""
    merged = list(columns)
    for names in dict.fromkeys(map(tuple, rows)):
        at = len(merged)
        for name in reversed(names):
            if name in merged:
                at = merged.index(name)
            else:
                merged.insert(at, name)
    return merged


def _problem_with(row: Row) -> str | None:
    version, parameters = row.get("format"), row.get("parameters") or []
    if is_number(version) and version > FORMAT:
        return f"it has format {version}, and this release reads up to {FORMAT}"
    if missing := [column for column in REQUIRED if row.get(column) is None]:
        return f"it has no {', '.join(missing)}"
    if version != FORMAT:
        return f"there is no format {version!r:.40}"
    if not isinstance(row["signature"], dict):
        return "its signature is not a JSON object"
    if not (isinstance(parameters, list) and all(isinstance(name, str) for name in parameters)):
        return "its parameters are not a JSON list of names"
    return None


@csv_reader.long_cells
def _parse_table(path: Path, text: str) -> Contents:
    table = csv_reader.find_table(path, text, lacks)
    columns = _headings(path, table.header_line, table.header)
    contents = Contents(list(filter(None, columns)), comments=table.comments)
    read = _from_semicolon_cell if table.separator == ";" else from_cell
    for line, cells in table.rows():
        if not cells[0].isdecimal() and not lacks(cells):  # Files that were joined end to end.
            columns = _headings(path, line, cells)
            contents.columns = widened(contents.columns, [dict.fromkeys(filter(None, columns))])
        elif len(cells) > len(columns):
            contents.unreadable.append((line, f"it has {len(cells)} cells, and the header has {len(columns)}"))
        else:
            contents.add(line, {name: read(cell) for name, cell in zip(columns, cells) if cell and name})  # noqa: B905
    return contents


def _from_semicolon_cell(cell: str) -> Json:
    """The value of a cell. Where semicolons separate, `1.000` may be a thousand, so it stays text."""
    return cell if _POINT_IN_THOUSANDS.fullmatch(cell) else from_cell(cell)


def _headings(path: Path, line: int, cells: Sequence[str]) -> list[str]:
    columns = [_column(str(from_cell(name) if name.startswith(("'", '"')) else name)) for name in cells]
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise BadInput(f"{path}, line {line}: there are two columns named {twice[0]}")
    return columns


def _parse_json(path: Path, text: str) -> Contents:
    contents = Contents(comments=list(filter(None, _AROUND_JSON.findall(text))))
    for line, item in _items(path, _AROUND_JSON.sub("", text)):
        if isinstance(item, dict):
            contents.add(line, {_column(name): value for name, value in item.items()})
        else:
            contents.unreadable.append((line, "it is not an object"))
    contents.columns = widened(COLUMNS, (row for _, row in contents.rows))
    return contents


def _items(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """The items of a JSON array, each with its line."""
    start = len(text) - len(text.lstrip())
    if text[start] != "[":
        raise BadInput(f"{path} is not a tuned file: as JSON, that is a list of rows")
    decoder, at, line, counted = json.JSONDecoder(), start + 1, 1, 0
    for _ in range(MOST_ROWS + 1):
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text.startswith("]", at):
            if text[at + 1 :].strip():
                raise BadInput(f"{path}, line {line}: more text follows the list of rows")
            return
        try:
            item, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {line}: this is not JSON ({error})") from None
        yield line, item
    raise BadInput(f"{path} has more than {MOST_ROWS:,} rows, the limit; split it")


def _column(name: str) -> str:
    plain = name.lower().replace(" ", "_")
    return plain if plain in OWN_COLUMNS else composed(name)


_TEXT_MARK = "'"  # What spreadsheets themselves use to say that text follows.
_SPECIAL_STARTS = (*"=+-@\uff1d\uff0b\uff0d\uff20", *'#"[{', _TEXT_MARK)
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# A sign, digits that may be in groups, a fraction and an exponent: for a decimal point, and for a decimal comma.
_SPELLINGS = [
    re.compile(rf"([-+]?)(\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:{mark}(\d*))?(e[-+]?\d+)?", re.I)
    for group, mark in [(", _'\u2019", r"\."), (". _'\u2019", ",")]
]
_BOOLEANS = {"true": True, "false": False}


def is_number(value: object) -> TypeGuard[float]:
    """Whether a value is an int or a float, and not a bool."""
    return type(value) in (int, float)


def numbers_in(text: str) -> list[float]:
    """The numbers that a text can mean, with a decimal point or a decimal comma. `4,096` can mean two."""
    plain = text if re.search("[²³¹⁰-₉]", text) else unicodedata.normalize("NFKC", text)
    numbers = []
    for spelling in _SPELLINGS:
        if (found := spelling.fullmatch(plain.strip().replace("\N{MINUS SIGN}", "-"))) and (found[2] or found[3]):
            sign, whole, fraction, exponent = found.groups("")
            digits = re.sub(r"\D", "", whole) or "0"
            numbers.append(from_cell(f"{sign.strip('+')}{digits}{fraction and '.'}{fraction}{exponent}"))
    return list(filter(is_number, dict.fromkeys(numbers)))


def to_cell(value: Json) -> str:
    if isinstance(value, str):
        return _text_cell(value)
    if is_number(value):
        return repr(value)
    return "" if value is None else json.dumps(value, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def from_cell(cell: str) -> Json:
    """The value of a cell. Equal cells may share one object, so it must not be changed."""
    if cell.startswith(_TEXT_MARK):
        return cell[1:]
    with contextlib.suppress(ValueError, RecursionError):
        if cell.startswith(('"', "[", "{")):
            return json.loads(cell)
        if number := _NUMBER.fullmatch(cell):
            return float(cell) if any(number.groups()) else int(cell)
    return _BOOLEANS.get(cell.lower(), cell or None)


@functools.lru_cache(maxsize=4096)
def _text_cell(text: str) -> str:
    if not text.isprintable() or text != text.strip():
        return json.dumps(text)  # So a row is always one line, and a reader may strip its cells.
    return _TEXT_MARK + text if text.startswith(_SPECIAL_STARTS) or from_cell(text) != text else text
