"""The main function of a process that tunes shapes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
from multiprocessing.connection import Connection


def main(channel: int, parent_pipe: int) -> None:
    for descriptor in channel, parent_pipe:
        os.set_inheritable(descriptor, False)
    _die_with(parent_pipe)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(channel))


def _serve(connection: Connection) -> None:
    """A request is a shape, or None to ask for the site. A reply comes with whether it is this process's last."""
    from autotune.batch.loading import describe
    from autotune.batch.messages import Lost
    from autotune.batch.worker import ShapeTuner
    from autotune.store.tuned_files.csv_reader import BadInput
    from autotune.tuning.policy import supervising

    plan, device, threads = connection.recv()
    try:
        tuner = ShapeTuner(plan, device, threads)
    except Exception as error:
        connection.recv()
        connection.send((Lost(str(error) if isinstance(error, BadInput) else describe(error)), True))
        return
    with supervising(retune=plan.retune, **tuner.changes) as resolutions:
        while True:
            shape = connection.recv()
            reply = tuner.group if shape is None else tuner.tune(shape, resolutions)
            try:
                tuner.release_memory()
            except RuntimeError:
                connection.send((reply, True))
                return
            connection.send((reply, False))


def _die_with(parent_pipe: int) -> None:
    """Have the kernel kill this process group when the pipe's other end closes, which it does however its owner dies.

    A watching thread could be kept from the GIL, and PR_SET_PDEATHSIG follows the parent's thread, not its process.
    """
    fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(parent_pipe)
    if poll.poll(0):  # It had closed already.
        os._exit(1)
