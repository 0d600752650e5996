"""The caller's handles on its workers: start one, keep it for the next tuning, and see it dead."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

WORKER_IDLE_SECONDS = 10.0  # Only its end gives back the memory of a GPU context.
NURSERY_IDLE_SECONDS = 20.0

_KILL_SECONDS = 30.0  # A process inside a GPU driver may take a while to die.
# Variables that are read as a process starts, or as it imports torch or Triton. Others are set for each tuning.
_EARLY_VARIABLES = (
    *("CUDA_", "NVIDIA_", "HIP_", "ROCR_", "HSA_", "GPU_", "TRITON_", "TORCH", "PYTORCH_"),
    *("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_"),
)
_BOOT = """import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from autotune.runners.isolated.forkserver import main
main(*arguments)"""


@dataclass(frozen=True)
class Ending:
    """`status` is negative for a signal, and None if it is not known."""

    status: int | None
    stderr: str


class Process:
    """One worker. It lives no longer than its leash is held."""

    def __init__(self, nursery: _Nursery, purpose: Hashable) -> None:
        self.nursery, self.purpose, self.is_new = nursery, purpose, True
        (self.socket, channel), (self._leash, leash) = socket.socketpair(), socket.socketpair()
        _sockets.update((self.socket, self._leash))
        with channel, leash, contextlib.suppress(OSError):  # A dead nursery shows as a dead worker.
            socket.send_fds(nursery.control, [b"w"], [channel.fileno(), leash.fileno()])

    def fileno(self) -> int:
        """Readable once the worker is dead, even if a child of its own still holds the channel."""
        return self._leash.fileno()

    def kill(self) -> Ending:
        """Returns when it is gone, with all that it started."""
        with self.socket, self._leash, contextlib.suppress(OSError, ValueError):
            with contextlib.suppress(OSError):
                self._leash.shutdown(socket.SHUT_WR)
            self._leash.settimeout(_KILL_SECONDS)
            with self._leash.makefile("rb") as report:
                return Ending(**json.load(report))
        return Ending(None, self.nursery.stderr())


class _Nursery:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        _sockets.add(self.control)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, self.control, self._stderr)
        arguments = theirs.fileno(), os.getpid(), NURSERY_IDLE_SECONDS, "triton" in sys.modules
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps([list(map(str, sys.path)), arguments])],
                stdin=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, who decides what becomes of the workers.
            )
        self.reaper = threading.Thread(target=self.process.wait, name="autotune-nursery", daemon=True)
        self.reaper.start()

    def stderr(self) -> str:
        self.reaper.join(0.5)
        size = os.fstat(self._stderr.fileno()).st_size
        return os.pread(self._stderr.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")


_lock = threading.Lock()
_nurseries: dict[Hashable, _Nursery] = {}
_idle: list[Process] = []
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def take(purpose: Hashable) -> Process:
    """An idle worker that has served this purpose, or a new one. Either may turn out to be dead."""
    early = sorted(item for item in os.environ.items() if item[0].startswith(_EARLY_VARIABLES))
    key = sys.executable, "triton" in sys.modules, *early
    with _lock:
        for dead in [key for key, nursery in _nurseries.items() if not nursery.reaper.is_alive()]:
            del _nurseries[dead]
        nursery = _nurseries[key] = _nurseries.get(key) or _Nursery()
        for process in reversed(_idle):
            if process.nursery is nursery and process.purpose == purpose:
                _idle.remove(process)
                return process
        return Process(nursery, purpose)


def put_back(process: Process) -> None:
    process.is_new = False
    with _lock:
        _idle.append(process)
        outdated = [idle for idle in _idle if idle.nursery is not process.nursery]
        _idle[:] = [idle for idle in _idle if idle.nursery is process.nursery]
    for idle in outdated:
        idle.kill()


@atexit.register
def stop_all() -> None:
    """End every worker now, and wait for that."""
    with _lock:
        nurseries, idle = list(_nurseries.values()), list(_idle)
        _nurseries.clear()
        _idle.clear()
    for process in idle:
        process.kill()
    for nursery in nurseries:
        with contextlib.suppress(OSError):
            nursery.control.shutdown(socket.SHUT_RDWR)
        nursery.reaper.join(_KILL_SECONDS)


def _close(*resources: contextlib.AbstractContextManager[object]) -> None:
    for resource in resources:
        resource.__exit__(None, None, None)


def _disown() -> None:
    """A forked child, such as a data loader's, must neither use its parent's workers nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    for inherited in list(_sockets):
        inherited.close()
    _nurseries.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown)
