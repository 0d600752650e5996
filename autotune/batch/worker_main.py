"""The main function of a process that tunes shapes."""

from __future__ import annotations

import contextlib
import os
from multiprocessing.connection import Connection

from autotune.base.processes import die_with_parent


def main(channel: int, parent_pipe: int) -> None:
    for descriptor in channel, parent_pipe:
        os.set_inheritable(descriptor, False)
    die_with_parent(parent_pipe)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(channel))


def _serve(connection: Connection) -> None:
    """A request is a shape, or None to ask for the site. A reply comes with whether it is this process's last."""
    from autotune.base.errors import BadInput
    from autotune.batch.loading import describe
    from autotune.batch.messages import Lost
    from autotune.batch.worker import ShapeTuner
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
