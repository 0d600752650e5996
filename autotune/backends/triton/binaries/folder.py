"""The files of a folder of binaries: an index, and files that are named after their content."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.base.errors import BadInput
from autotune.base.files import atomic_write

FORMAT = 1
INDEX, FILES = "binaries.json", "files"
_STORED_NAME = re.compile(r"[0-9a-f]{32}\.\w+")


@dataclass(frozen=True)
class Item:
    """What Triton's cache holds under one key."""

    key: str
    files: Mapping[str, str]  # From Triton's name for a file to a path; in the index, to a name in `FILES`.
    kernel: str = ""  # Empty unless the files are a kernel's binary.
    facts: Mapping[str, str] | None = None  # All that the binary was compiled for.


class Damaged(Exception):
    """A file is missing, or is not what was written."""


class Binaries:
    """Reads a folder, and never writes to it. Raises `BadInput` if the index cannot be used."""

    def __init__(self, folder: Path) -> None:
        self.folder, index = folder, folder / INDEX
        if not index.is_file():
            raise BadInput(f"{folder} has no {INDEX}; write it with autotune precompile")
        try:
            stored = json.loads(index.read_bytes())
            if (format := stored["format"]) == FORMAT:
                self.items = {item.key: item for item in map(_item, stored["items"])}
        except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
            raise BadInput(f"{index} is damaged ({type(error).__name__}: {error})") from None
        if format != FORMAT:
            raise BadInput(f"{index} has format {format!r:.20}, and this release reads format {FORMAT}")

    def paths(self, item: Item) -> dict[str, str]:
        """Where an item's files are now. Raises `Damaged`."""
        paths = {name: self.folder / FILES / stored for name, stored in item.files.items()}
        for path in paths.values():
            try:
                content = path.read_bytes()
            except OSError as error:
                raise Damaged(f"{path} cannot be read ({error.strerror})") from None
            if _name_of(content, path.name) != path.name:
                raise Damaged(f"{path} is damaged")
        return {name: str(path) for name, path in paths.items()}


def require_replaceable(folder: Path) -> None:
    """Refuse, before anything is built, a folder that cannot be written or that holds the user's files."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise BadInput(f"{nearest} is a file, and -o names a folder")
    if not os.access(nearest, os.W_OK):
        raise BadInput(f"{nearest} cannot be written to")
    names = (path.name for path in (folder.iterdir() if folder.exists() else ()))
    others = sorted(name for name in names if name not in (INDEX, FILES) and not name.startswith("."))
    if others and not (folder / INDEX).exists():
        raise BadInput(f"{folder} holds other files, such as {others[0]}; name a new folder")


def write(folder: Path, items: Iterable[Item]) -> int:
    """Make the folder hold these items and no others. Returns the size of their files."""
    (files := folder / FILES).mkdir(parents=True, exist_ok=True)
    sizes: dict[str, int] = {}

    def keep(name: str, path: str) -> str:
        if (stored := _name_of(content := Path(path).read_bytes(), name)) not in sizes:
            atomic_write(files / stored, content)
            sizes[stored] = len(content)
        return stored

    listed = [
        vars(item) | {"files": {name: keep(name, path) for name, path in item.files.items()}}
        for item in sorted(items, key=lambda item: (item.kernel, item.key))
    ]
    atomic_write(folder / INDEX, json.dumps({"format": FORMAT, "items": listed}, indent=1).encode())
    for path in files.iterdir():
        if path.name not in sizes and _STORED_NAME.fullmatch(path.name):
            path.unlink()
    return sum(sizes.values())


def _name_of(content: bytes, name: str) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + Path(name).suffix  # Triton tells a stage by its suffix.


def _item(stored: Mapping[str, object]) -> Item:
    item = Item(**stored)  # type: ignore[arg-type]
    texts = item.key, item.kernel, *(item.facts or {}).values()
    if not all(isinstance(text, str) for text in texts) or not all(map(_STORED_NAME.fullmatch, item.files.values())):
        raise ValueError(f"the item {item.key!r:.60} is not valid")
    return item
