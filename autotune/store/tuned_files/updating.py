"""Updates a tuned file that others may be using: under a lock, and by renaming, so that it is always complete."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from autotune.base import log
from autotune.base.errors import BadInput
from autotune.base.files import atomic_write, draft_prefix, file_lock
from autotune.store.tuned_files import csv_reader, formats


def require_writable(path: Path) -> None:
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise BadInput(f"cannot write {path}: it is not a plain file")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder of {path}: {error.strerror}") from None
    if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise BadInput(f"cannot write {path}: permission denied")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock for changing `path`. It is a file beside `path`, which exists only while it is held."""
    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(file_lock(lock))
        except OSError as error:
            log.warn(f"cannot lock {path} ({error.strerror}), so let only one program write to it", once=lock)
        held.callback(lock.unlink, missing_ok=True)
        yield


def present_bytes(path: Path) -> bytes:
    return csv_reader.read_bytes(path) if path.exists() else b""


def to_update(path: Path, content: bytes, kind: Literal["tuned file", "profile"] = "tuned file") -> formats.Contents:
    """Parse a file that is about to be rewritten. An unreadable row would be lost, so it raises `BadInput`."""
    try:
        contents = formats.parse(path, csv_reader.decode(path, content))
        contents.require_whole(path)
    except BadInput as error:
        raise BadInput(f"will not write over {path}, which cannot be read as a {kind}: {error}") from None
    found = "profile" if {"status", "message"} <= set(contents.columns) else "tuned file"
    if contents.rows and found != kind:
        raise BadInput(f"{path} is a {found}, not a {kind}; name another file")
    return contents


def replace(path: Path, content: bytes) -> None:
    """Replace a file's content. The caller holds `locked(path)`."""
    real = path.resolve()
    for stray in real.parent.glob(f"{glob.escape(draft_prefix(real))}????????.tmp"):  # From a writer that was killed.
        stray.unlink(missing_ok=True)
    atomic_write(real, content, durable=True)
