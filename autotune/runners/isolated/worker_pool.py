"""The caller's pool of worker processes, which starts them, keeps them between tunings, and kills them."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from autotune.base.processes import spawn_python
from autotune.core import toolchains
from autotune.core.toolchains import Toolchain

WORKER_IDLE_SECONDS = 10.0  # Only a worker's exit frees the memory of its GPU context.
FORKSERVER_IDLE_SECONDS = 20.0

_KILL_SECONDS = 30.0  # A process inside a GPU driver may take a while to die.
# Variables that are read as a process starts, or as it imports torch or Triton. Others are set for each tuning.
_EARLY_VARIABLES = (
    *("CUDA_", "NVIDIA_", "HIP_", "ROCR_", "HSA_", "GPU_", "TRITON_", "TORCH", "PYTORCH_"),
    *("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_"),
)


@dataclass(frozen=True)
class ExitStatus:
    """How a worker ended. `status` is negative for a signal, and None if it is not known."""

    status: int | None
    stderr: str


class Process:
    """One worker. Its reaper kills it when the control socket is closed."""

    def __init__(self, forkserver: _ForkServer, purpose: Hashable) -> None:
        self.forkserver, self.purpose, self.is_new = forkserver, purpose, True
        (self.socket, channel), (self._control, control_fd) = socket.socketpair(), socket.socketpair()
        _sockets.update((self.socket, self._control))
        with channel, control_fd, contextlib.suppress(OSError):  # A dead fork server shows as a dead worker.
            socket.send_fds(forkserver.control, [b"w"], [channel.fileno(), control_fd.fileno()])

    def fileno(self) -> int:
        """A descriptor that is readable once the worker is dead, even if its child still holds the channel."""
        return self._control.fileno()

    def kill(self) -> ExitStatus:
        """Kill the worker and all its descendants, and wait until they are gone."""
        with self.socket, self._control, contextlib.suppress(OSError, ValueError):
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            self._control.settimeout(_KILL_SECONDS)
            with self._control.makefile("rb") as report:
                return ExitStatus(**json.load(report))
        return ExitStatus(None, self.forkserver.stderr())


class _ForkServer:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        _sockets.add(self.control)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.control.close)
        weakref.finalize(self, self._stderr.close)
        arguments = theirs.fileno(), os.getpid(), FORKSERVER_IDLE_SECONDS, _preloads()
        with theirs:
            module = "autotune.runners.isolated.forkserver"
            self.process = spawn_python(module, *arguments, stderr=self._stderr, pass_fds=[theirs.fileno()])
        self.waiter = threading.Thread(target=self.process.wait, name="autotune-forkserver", daemon=True)
        self.waiter.start()

    def stderr(self) -> str:
        self.waiter.join(0.5)
        size = os.fstat(self._stderr.fileno()).st_size
        return os.pread(self._stderr.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")


_lock = threading.Lock()
_forkservers: dict[Hashable, _ForkServer] = {}
_idle: list[Process] = []
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def take(purpose: Hashable) -> Process:
    """An idle worker that has served this purpose, or a new one. Either may turn out to be dead."""
    early = sorted(item for item in os.environ.items() if item[0].startswith(_EARLY_VARIABLES))
    key = sys.executable, *_preloads(), *early
    with _lock:
        for dead in [key for key, forkserver in _forkservers.items() if not forkserver.waiter.is_alive()]:
            del _forkservers[dead]
        forkserver = _forkservers[key] = _forkservers.get(key) or _ForkServer()
        for process in reversed(_idle):
            if process.forkserver is forkserver and process.purpose == purpose:
                _idle.remove(process)
                return process
        return Process(forkserver, purpose)


def put_back(process: Process) -> None:
    process.is_new = False
    with _lock:
        _idle.append(process)
        outdated = [idle for idle in _idle if idle.forkserver is not process.forkserver]
        _idle[:] = [idle for idle in _idle if idle.forkserver is process.forkserver]
    for idle in outdated:
        idle.kill()


@atexit.register
def stop_all() -> None:
    """Kill every worker and fork server, and wait until they are gone."""
    with _lock:
        forkservers, idle = list(_forkservers.values()), list(_idle)
        _forkservers.clear()
        _idle.clear()
    for process in idle:
        process.kill()
    for forkserver in forkservers:
        with contextlib.suppress(OSError):
            forkserver.control.shutdown(socket.SHUT_RDWR)
        forkserver.waiter.join(_KILL_SECONDS)


def _preloads() -> list[str]:
    """The compiler libraries that the fork server imports. Importing any other might touch a GPU."""
    return [each.library for each in toolchains.loaded() if type(each).preload is not Toolchain.preload]


def _forget_inherited() -> None:
    """A forked child, such as a data loader's, must neither use its parent's workers nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    for inherited in list(_sockets):
        inherited.close()
    _forkservers.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_inherited)
