"""The batch worker, which tunes one shape after another in a process that has one device."""

import contextlib
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from autotune.base.errors import BadInput
from autotune.batch.loading import describe
from autotune.batch.messages import Lost
from autotune.batch.recorded import RecordedKernels
from autotune.batch.replay import ReplayTuner
from autotune.batch.tuner import ShapeTuner
from autotune.tuning.policy import supervising
from profiler.device import Gpu, device_at


def serve(connection: Connection, marker: int) -> None:
    """Answer each shape with its `Outcome`, and None with the `DeviceGroup`. Each reply says whether it is the last.

    The file `marker` is not empty while a tuning is under way that a new process could finish.
    """

    @contextlib.contextmanager
    def restartable() -> Iterator[None]:
        os.ftruncate(marker, (depth := os.fstat(marker).st_size) + 1)
        yield
        os.ftruncate(marker, depth)

    plan, kind, threads = connection.recv()
    try:
        tuner: Any = (ReplayTuner if isinstance(plan.source, RecordedKernels) else ShapeTuner)(plan, kind, threads)
        device = device_at(kind)
        device.synchronize()  # This makes the context, which fails if another process has the GPU to itself.
    except Exception as error:
        connection.recv()
        connection.send((Lost(str(error) if isinstance(error, BadInput) else describe(error)), True))
        return
    is_exclusive = isinstance(device, Gpu) and device.is_exclusive  # No worker could share the GPU with this process.
    with supervising(retune=plan.retune, restartable=restartable if is_exclusive else None, **tuner.changes) as seen:
        while True:
            os.ftruncate(marker, 0)
            shape = connection.recv()
            reply = tuner.group if shape is None else tuner.tune(shape, seen)
            try:
                device.synchronize()
                device.release_cached_memory()
            except RuntimeError:  # An error has corrupted the context.
                connection.send((reply, True))
                return
            connection.send((reply, False))
