"""Tables that a long-running program cannot grow without limit."""

import threading
from typing import TypeVar

LIMIT = 4096

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_lock = threading.Lock()


def remember(table: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    """Add an item to a plain dict, which is the fastest to read. A full dict first drops its oldest item."""
    with _lock:
        if key not in table and len(table) >= LIMIT:
            del table[next(iter(table))]
        table[key] = value
