"""Finds the declared value that a parameter's cell stands for, however a person or a program has spelled it."""

from collections.abc import Iterable

from autotune.core.fingerprint import Json
from autotune.store.tuned_files.formats import from_cell, numbers_in
from autotune.store.tuned_files.rows import composed


def matches(cell: Json, declared: Iterable[Json]) -> list[Json]:
    """The declared values that a cell may stand for: the very same value, or else those equal, or else those alike."""
    distinct = {repr(value): value for value in declared}
    if repr(cell) in distinct:
        return [cell]
    equal = [value for value in distinct.values() if value == cell]
    return equal or [value for value in distinct.values() if _alike(cell, value)]


def _alike(cell: Json, value: Json) -> bool:
    readings = _readings(cell)
    if isinstance(value, list):
        lists = (each for each in readings if isinstance(each, list) and len(each) == len(value))
        return any(all(map(_alike, each, value)) for each in lists)
    # A spreadsheet saves the text "64" as a number. But one text is never taken for another that has its value.
    is_text_as_value = isinstance(value, str) and not isinstance(cell, str)
    return any(each in readings for each in (_readings(value) if is_text_as_value else _readings(value)[:1]))


def _readings(cell: Json) -> list[Json]:
    """The cell itself, and then whatever else its text can mean."""
    if not isinstance(cell, str):
        return [cell]
    return [composed(cell).casefold(), *(numbers_in(cell) or [from_cell(composed(cell).strip())])]
