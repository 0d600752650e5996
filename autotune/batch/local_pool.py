"""The pool for one machine, whose worker processes each see one GPU."""

import contextlib
import functools
import math
import os
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from autotune.base import settings
from autotune.base.errors import BadInput
from autotune.base.processes import kill_group, spawn_python
from autotune.batch.messages import Lost, Outcome, Plan, Reply
from autotune.batch.op import Shape

_EXIT_SECONDS = 5.0
_MOST_SIDE_BY_SIDE = 8  # For one device. Each worker has a context there, and its own copy of the arguments.


class Worker:
    """A process that starts at the first request, and again after a crash. Closing or dropping this object ends it."""

    def __init__(self, plan: Plan, gpu: int | None, threads: int) -> None:
        self._plan, self._gpu, self._threads = plan, gpu, threads
        self.connection: Connection | None = None
        self._request: Shape | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._plan, self._gpu, self._threads)  # Dask may copy what it holds.

    def __str__(self) -> str:
        return "the CPU" if self._gpu is None else f"GPU {self._gpu}"

    def send(self, request: Shape | None) -> None:
        if self.connection is not None and self._process.poll() is not None:  # It died idle; no shape is to blame.
            self.close()
        self._request = request
        with contextlib.suppress(ConnectionError):  # `receive` reports the failure.
            (self.connection or self._start()).send(request)

    def receive(self) -> Reply:
        assert self.connection is not None
        reply: Reply
        try:
            reply, is_last = self.connection.recv()
        except (EOFError, OSError):
            self.close()
            reply, is_last = Lost(f"the process {_describe_exit(self._process.returncode)}"), True
        if isinstance(reply, Lost) and self._request is not None:
            reply = Outcome(failure=reply.reason)
        if is_last:
            self.close()
            if isinstance(reply, Outcome) and os.fstat(self._marker).st_size:
                return Outcome(failure=reply.failure or "the GPU's context was lost", can_resume=True)
        return reply

    def disconnect(self) -> None:
        if self.connection is not None:
            self.connection.close()

    def close(self, timeout: float = _EXIT_SECONDS) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            self._end()

    @functools.cached_property
    def _marker(self) -> int:
        """A file by which the process says whether its tuning can be resumed. It can be read after a crash."""
        marker, path = tempfile.mkstemp(prefix="autotune-")
        os.unlink(path)
        weakref.finalize(self, os.close, marker)
        return marker

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        watched, parent_pipe = os.pipe()
        os.ftruncate(self._marker, 0)
        passed = theirs.fileno(), watched, self._marker
        try:
            environment = _environment(self._gpu, self._threads)
            self._process = spawn_python("autotune.batch.worker_main", *passed, env=environment, pass_fds=passed)
        finally:
            theirs.close()
            os.close(watched)
        self.connection, self._end = ours, weakref.finalize(self, _end, self._process, parent_pipe)
        ours.send((self._plan, "cpu" if self._gpu is None else "cuda", self._threads))
        return ours


class LocalPool:
    can_grow = False

    def __init__(self, plan: Plan) -> None:
        self._workers = workers_for(plan)
        self._starting, self._busy = set(self._workers), set(self._workers)
        for worker in self._workers:
            worker.send(None)

    @property
    def is_starting(self) -> bool:
        return bool(self._starting)

    def send(self, worker: Worker, shape: Shape) -> None:
        self._busy.add(worker)
        worker.send(shape)

    def replies(self, timeout: float) -> list[tuple[Hashable, Reply]]:
        ready = wait([worker.connection for worker in self._busy if worker.connection], timeout)
        done = [worker for worker in self._workers if worker.connection in ready]
        self._busy.difference_update(done)
        self._starting.difference_update(done)
        return [(worker, worker.receive()) for worker in done]

    def close(self) -> None:
        for worker in self._workers:
            worker.disconnect()
        for worker in self._workers:
            worker.close(0 if worker in self._busy else _EXIT_SECONDS)


def workers_for(plan: Plan) -> list[Worker]:
    devices = _devices(plan)
    filling = min(max(1, settings.compile_threads() // (len(devices) * plan.usual_configs)), _MOST_SIDE_BY_SIDE)
    slots = share(devices, plan.load_factor or filling)
    return [Worker(plan, gpu, max(1, settings.compile_threads() // len(slots))) for gpu in slots]


def share(devices: Sequence[int | None], load_factor: float) -> list[int | None]:
    """The device of each worker."""
    count = max(1, math.floor(len(devices) * load_factor + 0.5))
    return [devices[slot % len(devices)] for slot in range(count)]


def _devices(plan: Plan) -> Sequence[int | None]:
    count = len(_visible_gpus()) if "cuda" in plan.devices else 0
    if plan.gpus is not None:
        if "cuda" not in plan.devices:
            raise BadInput("this op runs on the CPU; leave out --gpus")
        if absent := [gpu for gpu in plan.gpus if gpu >= count]:
            raise BadInput(f"--gpus names GPU {absent[0]}, and there are {count}, numbered from 0")
        return plan.gpus
    for kind in plan.devices:
        if kind == "cpu" or count:
            return [None] if kind == "cpu" else range(count)
    raise BadInput("this op needs a GPU, and there is none here; --dry-run and the op cpu_gemm need none")


def _visible_gpus() -> list[str]:
    """What the driver calls each GPU that this process may use: a number or a UUID."""
    import torch

    count = torch.cuda.device_count()  # It makes no context.
    listed = next(filter(None, map(os.environ.get, _visibility_variables())), None)
    # Beside ROCR_VISIBLE_DEVICES, torch's count overlooks CUDA_VISIBLE_DEVICES, so it may be the larger.
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def _visibility_variables() -> tuple[str, ...]:
    import torch

    return ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if torch.version.hip else ("CUDA_VISIBLE_DEVICES",)


def _environment(gpu: int | None, threads: int) -> dict[str, str]:
    # Torch's threads spin as they wait for each other. When the cores are busy, that makes each of its many small
    # copies and comparisons last a whole time slice.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    if gpu is None:  # A CPU kernel is timed alone, so it keeps all the threads that it will be deployed with.
        return environment
    own = dict.fromkeys(_visibility_variables(), _visible_gpus()[gpu])
    return {"OMP_NUM_THREADS": str(threads), **environment, **own}


def _end(process: subprocess.Popen[bytes], parent_pipe: int) -> None:
    if process.poll() is None:
        kill_group(process.pid)
    os.close(parent_pipe)
    process.wait()


def _describe_exit(status: int) -> str:
    return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
