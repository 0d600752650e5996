"""A process that has imported torch and has never touched a GPU. Workers are forked from it, which takes
milliseconds where a new interpreter takes seconds."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
import warnings

from autotune.isolation import keeper, worker

_POLL_SECONDS = 0.2


def main(control_fd: int, owner: int, idle_seconds: float, preloads_triton: bool) -> None:
    """Each byte that arrives on the control socket asks for a worker, and brings its channel and its leash."""
    if preloads_triton:
        from autotune.backends.triton.shipping import preload

        preload()
    gc.freeze()  # A collection in a worker would copy every page that it shares with this process.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # BLAS threads, which expect forks.
    control, keepers, busy_at = socket.socket(fileno=os.dup(control_fd)), set[int](), time.monotonic()
    os.close(control_fd)  # It has the number that it had in the owner, which may be too high for select().
    # The socket alone would not tell of the owner's death, if the owner has forked.
    while os.getppid() == owner and time.monotonic() < busy_at + idle_seconds:
        if select.select([control], [], [], _POLL_SECONDS)[0]:
            request, fds, _, _ = socket.recv_fds(control, 1, 2)
            if not request:
                break
            keepers.add(_fork_keeper(control, *fds))
        keepers = {pid for pid in keepers if os.waitpid(pid, os.WNOHANG)[0] == 0}
        busy_at = time.monotonic() if keepers else busy_at
    control.close()
    for pid in keepers:
        os.kill(pid, signal.SIGTERM)
    for pid in keepers:
        os.waitpid(pid, 0)
    os._exit(0)


def _fork_keeper(control: socket.socket, channel: int, leash: int) -> int:
    for fd in channel, leash:
        os.set_inheritable(fd, False)
    sys.stdout and sys.stdout.flush()
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):  # Whatever happens, it must not go on as a second nursery.
            control.close()
            keeper.keep(lambda: worker.serve(socket.socket(fileno=channel)), leash, [channel])
        os._exit(0)
    os.close(channel)
    os.close(leash)
    return pid
