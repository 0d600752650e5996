"""Processes that share a device check side by side, and take turns to be timed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def turn(lock_file: str | None, *, alone: bool) -> Iterator[None]:
    if lock_file is None:
        yield
        return
    import fcntl

    file = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if the kernel has forked.
        os.close(file)
