"""The hashes that the first release stored for code with docstrings, beside today's, which leave docstrings out.

A pair is known once this process has hashed that code. So hash a kernel's functions before reading what it stored.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_Stored = TypeVar("_Stored")

_HASH = re.compile(r"\b[0-9a-f]{16}\b")
_current: dict[str, str] = {}
_former: dict[str, str] = {}


def pair(current: str, former: str) -> str:
    """Note that two hashes stand for the same code. Returns the current one."""
    if current != former:
        _current[former], _former[current] = current, former
    return current


def as_current(stored: _Stored) -> _Stored:
    """A JSON value with today's hashes in place of former ones."""
    return _replaced(stored, _current) if _current else stored


def has_former(text: bytes) -> bool:
    """A quick test, for what is read by the thousand."""
    return any(former.encode() in text for former in list(_current))


def as_former(value: _Stored) -> _Stored:
    return _replaced(value, _former) if _former else value


def _replaced(value: Any, hashes: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _HASH.sub(lambda found: hashes.get(found[0], found[0]), value)
    if isinstance(value, list):
        return [_replaced(item, hashes) for item in value]
    if isinstance(value, Mapping):
        return {name: _replaced(item, hashes) for name, item in value.items()}
    return value
