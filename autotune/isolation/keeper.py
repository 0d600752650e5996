"""The parent of one worker. It runs none of the user's code, so it can always end the worker and say how that went."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import os
import resource
import select
import signal
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

_STDERR_BYTES = 64 << 10
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def keep(work: Callable[[], None], leash: int, workers_fds: Iterable[int]) -> None:
    """Run `work` in a child until it ends, the leash is dropped or our own parent dies.

    Then kill all that it has started, and write its exit status and the end of its stderr to the leash.
    """
    parent, (stderr, stderr_end) = os.getppid(), os.pipe()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (child := os.fork()) == 0:
        os.close(leash)
        os.close(stderr)
        _become_worker(work, stderr_end)
    for fd in (*workers_fds, stderr_end):
        os.close(fd)

    signals, signals_end = os.pipe()
    os.set_blocking(signals_end, False)
    os.set_blocking(stderr, False)
    signal.set_wakeup_fd(signals_end)
    for number in signal.SIGCHLD, signal.SIGTERM:
        signal.signal(number, lambda *details: None)

    tail, sources = b"", [leash, signals, stderr]
    while os.getppid() == parent and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        ready = select.select(sources, [], [], _POLL_SECONDS)[0]
        if leash in ready or (signals in ready and signal.SIGTERM in os.read(signals, 64)):
            break
        if stderr in ready:
            if not (output := os.read(stderr, _STDERR_BYTES)):
                sources.remove(stderr)
            tail = (tail + output)[-_STDERR_BYTES:]
    status = _kill_family(child)
    with contextlib.suppress(BlockingIOError):
        tail = (tail + os.read(stderr, _STDERR_BYTES))[-_STDERR_BYTES:]
    with open(leash, "w") as report:
        json.dump({"status": status, "stderr": tail.decode(errors="replace")}, report)


def _become_worker(work: Callable[[], None], stderr: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file of a GPU process takes minutes.
        os.dup2(stderr, 2)
        faulthandler.enable(2)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _kill_family(child: int) -> int:
    """Those that have left the child's process group become our children as their parents die."""
    for kill in os.killpg, os.kill:
        with contextlib.suppress(OSError):
            kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for orphan in _children():
                    with contextlib.suppress(OSError):
                        os.kill(orphan, signal.SIGKILL)
                select.select([], [], [], 0.005)
    return status


def _children() -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.parent.name))
    return children


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(AttributeError):  # Not Linux.
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
