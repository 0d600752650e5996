"""A lock across processes that a dead or stuck holder cannot keep."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_POLL_SECONDS = 0.25


@contextlib.contextmanager
def lease(path: Path, progress: Callable[[], object], timeout: float) -> Iterator[bool]:
    """Take the lock, or go on without it. Yields False if that is because another holds it.

    The system frees the lock of a holder that dies. One that lives is waited for as long as `progress()`
    keeps changing, and for `timeout` seconds after. That compares no clocks, which differ between hosts.
    """
    import filelock  # Slow to import, and a cache hit has no use for it.

    lock = filelock.FileLock(path)
    seen, deadline, has_locks = progress(), time.monotonic() + timeout, True
    while has_locks and not lock.is_locked and time.monotonic() < deadline:
        try:
            lock.acquire(timeout=min(_POLL_SECONDS, timeout), poll_interval=0.01)
        except filelock.Timeout:
            if (now := progress()) != seen:
                seen, deadline = now, time.monotonic() + timeout
        except (OSError, NotImplementedError):  # A read-only folder, or a file system without locks.
            has_locks = False
    try:
        yield lock.is_locked or not has_locks
    finally:
        with contextlib.suppress(OSError):
            lock.release()
