"""A tuned file as CSV, TSV or JSON. It is read by its content, and written as its name says."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.tuned_files import tables
from autotune.tuned_files.cells import from_cell, to_cell
from autotune.tuned_files.rows import COLUMNS, FORMAT, OWN_COLUMNS, REQUIRED, Row
from autotune.tuned_files.tables import MOST_ROWS, BadInput

_JSON_START = re.compile(r'\s*(\[\s*[{\]]|\{\s*["}])')
_NUMERIC = ("format", "num_cu", "config_id", "us", "tflops", "gbps", "error", "metric")
_GAP = re.compile(r"[\s,]*")


@dataclass
class Contents:
    columns: list[str] = field(default_factory=lambda: list(COLUMNS))
    rows: list[tuple[int, Row]] = field(default_factory=list)  # Each with its line.
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # The other lines, each with the reason.
    comments: list[str] = field(default_factory=list)

    def add(self, line: int, row: Row) -> None:
        for column in _NUMERIC:  # As text, perhaps with a decimal comma.
            if isinstance(text := row.get(column), str) and type(n := from_cell(text.replace(",", "."))) in (
                int,
                float,
            ):
                row[column] = n
        version = row.get("format")
        if type(version) in (int, float) and version > FORMAT:  # type: ignore[operator]
            self.unreadable.append((line, f"it has format {version}, and this release reads up to {FORMAT}"))
        elif missing := [column for column in REQUIRED if row.get(column) is None]:
            self.unreadable.append((line, f"it has no {', '.join(missing)}"))
        elif version != FORMAT:
            self.unreadable.append((line, f"there is no format {version!r:.40}"))
        elif not isinstance(row["signature"], dict):
            self.unreadable.append((line, "its signature is not a JSON object"))
        elif not all(isinstance(name, str) for name in _as_list(row.get("parameters"))):
            self.unreadable.append((line, "its parameters are not a JSON list of names"))
        else:
            self.rows.append((line, row))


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
    text = io.StringIO()
    csv.writer(text, delimiter=separator_for(path), lineterminator="").writerow(map(to_cell, map(row.get, columns)))
    return text.getvalue()


def render(path: Path, columns: Sequence[str], rows: Iterable[str], comments: Sequence[str] = ()) -> bytes:
    """A whole file, from the results of `render_row`."""
    if path.suffix.lower() == ".json":
        return "\n".join(["[", ",\n".join(rows), "]", ""]).encode()
    remarks = [line if line.startswith("#") else f"# {line}" for line in comments]
    return "\n".join([*remarks, render_row(path, columns, {name: name for name in columns}), *rows, ""]).encode()


def separator_for(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def widened(columns: Sequence[str], rows: Iterable[Row]) -> list[str]:
    """The columns, with each that the rows add put before its successor in its row."""
    merged = list(columns)
    for names in dict.fromkeys(map(tuple, rows)):
        at = len(merged)
        for name in reversed(names):
            if name in merged:
                at = merged.index(name)
            else:
                merged.insert(at, name)
    return merged


def _parse_table(path: Path, text: str) -> Contents:
    table = tables.find_table(path, text, lacks)
    columns = [_column(str(from_cell(name) if name.startswith(("'", '"')) else name)) for name in table.header]
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise BadInput(f"{path}, line {table.header_line}: there are two columns named {twice[0]}")
    contents = Contents([name for name in columns if name], comments=table.comments)
    for line, cells in table.rows():
        if cells == table.header:  # Files that were joined end to end.
            continue
        if len(cells) > len(columns):
            contents.unreadable.append((line, f"it has {len(cells)} cells, and the header has {len(columns)}"))
        else:
            contents.add(line, {name: from_cell(cell) for name, cell in zip(columns, cells) if cell and name})  # noqa: B905
    return contents


def _parse_json(path: Path, text: str) -> Contents:
    contents = Contents()
    for line, item in _items(path, text):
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


def _as_list(value: object) -> list[object]:
    return [] if value is None else value if isinstance(value, list) else [None]


def _column(name: str) -> str:
    plain = name.lower().replace(" ", "_")
    return plain if plain in OWN_COLUMNS else name
