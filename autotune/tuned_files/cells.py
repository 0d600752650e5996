"""A value as the text of a cell, and back. Whatever is written reads back unchanged, and is never a formula."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from typing import TypeGuard

from autotune.fingerprint import Json

_TEXT_MARK = "'"  # What spreadsheets themselves use to say that text follows.
_SPECIAL_STARTS = (*"=+-@\uff1d\uff0b\uff0d\uff20", *'#"[{', _TEXT_MARK)
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}


def is_number(value: object) -> TypeGuard[float]:
    """A bool is not one."""
    return type(value) in (int, float)


def to_cell(value: Json) -> str:
    if isinstance(value, str):
        return _text_cell(value)
    if is_number(value):
        return repr(value)
    return "" if value is None else json.dumps(value, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def from_cell(cell: str) -> Json:
    """Equal cells may give the same object, so do not change one."""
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
