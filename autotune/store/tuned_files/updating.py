"""Changing a file that others may be reading or changing: under a lock, and by rename, so that it is always whole."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from autotune.base import log
from autotune.store.tuned_files import csv_reader, formats
from autotune.store.tuned_files.csv_reader import BadInput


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
    """The lock is a file beside `path`, there only while it is held. The system frees it if its holder dies."""
    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    while True:
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                log.warn(f"cannot lock {path} ({error.strerror}), so let only one program write to it", once=lock)
            if _is_still(lock, file.fileno()):  # If not, the last holder removed it while this process waited.
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def present_bytes(path: Path) -> bytes:
    return csv_reader.read_bytes(path) if path.exists() else b""


def to_update(path: Path, content: bytes, kind: Literal["tuned file", "profile"] = "tuned file") -> formats.Contents:
    """The contents of a file that is about to be written again. What cannot be read would be lost, so is an error."""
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
    """Call it under the lock."""
    real = path.resolve()
    for stray in real.parent.glob(f".{glob.escape(real.name)}.????????.tmp"):  # From a writer that was killed.
        stray.unlink(missing_ok=True)
    draft = real.with_name(f".{real.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave a night's work as an empty file.
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _is_still(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
