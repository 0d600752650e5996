"""What is in a cache folder. The folder may be the user's own, and other processes may be changing it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.cache.entry import DamagedEntry, Entry, NewerFormat
from autotune.cache.files import read_entry

_FOLDER = re.compile(r"\w{0,80}-[0-9a-f]{16}", re.ASCII)
_ENTRY = re.compile(r"[0-9a-f]{16}\.json")


def entries(root: Path) -> Iterator[tuple[Path, Entry]]:
    """Every entry that can be read, in the order of their paths."""
    for folder in kernel_folders(root):
        for path in children(folder):
            if is_named_as_entry(path):
                with contextlib.suppress(DamagedEntry, NewerFormat, OSError):
                    if entry := read_in_place(path):
                        yield path, entry


def kernel_folders(root: Path) -> list[Path]:
    return [path for path in children(root) if _FOLDER.fullmatch(path.name)]


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def is_named_as_entry(path: Path) -> bool:
    return _ENTRY.fullmatch(path.name) is not None


def read_in_place(path: Path) -> Entry | None:
    """The entry in a file, which must be where a lookup would find it. None if there is no such file."""
    if not path.is_file():  # Opening a pipe would hang.
        return None
    entry = read_entry(path)
    if entry and (path.stem != entry.key.id or not path.parent.name.endswith(f"-{entry.key.code}")):
        raise DamagedEntry("it is for another kernel, device or signature than its name says")
    return entry
