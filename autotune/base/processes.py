"""Starting a child process, and making sure that it ends."""

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import threading
from typing import Any

_BOOT = """import importlib, json, sys
sys.path[:], module, arguments = json.loads(sys.argv[1])
importlib.import_module(module).main(*arguments)"""

exiting = threading.Event()  # Set as the program ends, for background threads to stop at.


def spawn(command: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Start a child in a session of its own: it has no terminal, gets no Ctrl-C, and can be killed as a group."""
    return subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, **options}, start_new_session=True)


def spawn_python(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Call a module's `main` in a new interpreter with this one's search path. A fork would inherit a GPU context."""
    return spawn([sys.executable, "-c", _BOOT, json.dumps([list(map(str, sys.path)), module, arguments])], **options)


def kill_group(group: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # All have gone, or the rest are another user's.
        os.killpg(group, number)


def die_with_parent(parent_pipe: int) -> None:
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
