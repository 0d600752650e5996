"""Files that other processes may be using: replacing one in a single step, and locking one."""

import contextlib
import errno
import fcntl
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from autotune.base import forks

_POLL_SECONDS = 0.01


class LockHeld(OSError):
    """Another holder has the lock. Any other `OSError` from locking means that no lock can be had there."""


def atomic_write(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace a file by renaming a draft over it. If `durable`, the content also survives a power cut."""
    # Not mkstemp: its files ignore the umask, so other users of a shared folder could not read them.
    draft = path.with_name(f"{draft_prefix(path)}{os.urandom(4).hex()}.tmp")
    try:
        draft.write_bytes(content)
        if durable:
            sync(draft)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def draft_prefix(path: Path) -> str:
    return f".{os.fsdecode(os.fsencode(path.name)[:240])}."  # A whole name has at most 255 bytes.


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_open_file(file: BinaryIO, *, shared: bool = False, wait: bool = False) -> None:
    """Lock a file until it is closed. The system frees the lock of a holder that dies, and a child never has it."""
    forks.in_child(file, _detach)
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise LockHeld(f"{file.name} is locked") from None


@contextlib.contextmanager
def file_lock(
    path: Path | str, *, shared: bool = False, timeout: float = math.inf, mode: int = 0o666
) -> Iterator[None]:
    """Hold the lock on a file that exists only to be locked. The holder may delete the file."""
    deadline = time.monotonic() + timeout
    while True:
        with forks.postponed:  # A child that shared the open file would also share a lock that is taken later.
            file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, mode))  # noqa: SIM115
            forks.in_child(file, _detach)
        with file:
            try:
                lock_open_file(file, shared=shared, wait=math.isinf(timeout))
            except LockHeld:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)
                continue
            if _is_still_at(path, file):  # If not, the last holder deleted it while this process waited.
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if native code has forked.
                return


def _detach(file: BinaryIO) -> None:
    """Point a child's copy of a file at nothing, so that it can neither keep nor release its parent's lock."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "r+b") as nothing:  # The file may be closed.
        os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def _is_still_at(path: Path | str, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
