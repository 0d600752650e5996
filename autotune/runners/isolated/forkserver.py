"""The fork server, which has imported torch and never touches a GPU. A fork takes milliseconds, and an import seconds.

For each worker it forks a reaper, which forks the worker, and later kills whatever the worker has started.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from autotune.base.processes import kill_group
from autotune.core import toolchains
from autotune.runners.isolated import worker

_POLL_SECONDS = 0.2


def main(control_fd: int, owner: int, idle_seconds: float, preloads: list[str]) -> None:
    """Serve requests for workers. Each is one byte on the control socket, with the worker's two sockets attached."""
    for library in preloads:
        importlib.import_module(library)
    for toolchain in toolchains.loaded():
        toolchain.preload()
    gc.freeze()  # A collection in a worker would copy every page that it shares with this process.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # BLAS threads, which expect forks.
    control, reapers, busy_at = socket.socket(fileno=os.dup(control_fd)), set[int](), time.monotonic()
    os.close(control_fd)  # Its number comes from the owner, and may be too high for select().
    # The socket alone would not tell of the owner's death, if the owner has forked.
    while os.getppid() == owner and time.monotonic() < busy_at + idle_seconds:
        if select.select([control], [], [], _POLL_SECONDS)[0]:
            request, fds, _, _ = socket.recv_fds(control, 1, 2)
            if not request:
                break
            reapers.add(_fork_reaper(control, *fds))
        reapers = {pid for pid in reapers if os.waitpid(pid, os.WNOHANG)[0] == 0}
        busy_at = time.monotonic() if reapers else busy_at
    control.close()
    for pid in reapers:
        os.kill(pid, signal.SIGTERM)
    for pid in reapers:
        os.waitpid(pid, 0)
    os._exit(0)


def _fork_reaper(control: socket.socket, channel: int, control_fd: int) -> int:
    for fd in channel, control_fd:
        os.set_inheritable(fd, False)
    sys.stdout and sys.stdout.flush()
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):  # The child must never go on as a second fork server.
            control.close()
            run_reaper(lambda: worker.serve(socket.socket(fileno=channel)), control_fd, [channel])
        os._exit(0)
    os.close(channel)
    os.close(control_fd)
    return pid


_STDERR_BYTES = 64 << 10
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def run_reaper(work: Callable[[], None], control_fd: int, workers_fds: Iterable[int]) -> None:
    """Run `work` in a child until the child ends, `control_fd` is closed, or the fork server dies.

    Then kill all of the child's descendants, and write its exit status and the end of its stderr to `control_fd`.
    """
    parent, (stderr, stderr_end) = os.getppid(), os.pipe()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (child := os.fork()) == 0:
        os.close(control_fd)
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

    tail, sources = b"", [control_fd, signals, stderr]
    while os.getppid() == parent and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        ready = select.select(sources, [], [], _POLL_SECONDS)[0]
        if control_fd in ready or (signals in ready and signal.SIGTERM in os.read(signals, 64)):
            break
        if stderr in ready:
            if not (output := os.read(stderr, _STDERR_BYTES)):
                sources.remove(stderr)
            tail = (tail + output)[-_STDERR_BYTES:]
    status = _kill_tree(child)
    with contextlib.suppress(BlockingIOError):
        tail = (tail + os.read(stderr, _STDERR_BYTES))[-_STDERR_BYTES:]
    with open(control_fd, "w") as report:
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


def _kill_tree(child: int) -> int:
    """Kill a child and its descendants, and return its status. Any that left its group are adopted, then killed."""
    kill_group(child)
    os.kill(child, signal.SIGKILL)  # It may not have made its group yet. Until it is waited for, it exists.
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
