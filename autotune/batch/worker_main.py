"""The main function of a process that tunes shapes."""

import contextlib
import os
from multiprocessing.connection import Connection

from autotune.base.processes import die_with_parent


def main(channel: int, parent_pipe: int, marker: int) -> None:
    for descriptor in channel, parent_pipe, marker:
        os.set_inheritable(descriptor, False)
    die_with_parent(parent_pipe)
    from autotune.batch.worker import serve  # This takes seconds, in which the parent may die.

    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(channel), marker)
