"""Tables that a long-running program cannot grow without limit."""

from typing import TypeVar

from autotune.base import forks

LIMIT = 4096

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_lock = forks.lock()


def remember(table: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    """Add an item to a plain dict, which is the fastest to read. A full dict first drops its oldest item."""
    with _lock:
        if key not in table and len(table) >= LIMIT:
            del table[next(iter(table))]
        table[key] = value
