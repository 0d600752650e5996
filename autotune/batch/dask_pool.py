"""The pool for a Dask cluster. Each Dask worker is a machine, which runs the same processes as a local run."""

import contextlib
import queue
import time
from collections.abc import Hashable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autotune.base.errors import BadInput
from autotune.batch.local_pool import Worker, workers_for
from autotune.batch.messages import Lost, Plan, Reply
from autotune.batch.op import Shape

_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 30


class _WorkerId(NamedTuple):
    address: str
    number: int

    def __str__(self) -> str:
        return self.address


@dataclass
class _Machine:
    # A future of the machine's workers. Dask drops it when this client disconnects or dies, which ends the workers.
    workers: Any
    slots: int = 1
    starting: set[int] = field(default_factory=lambda: {0})
    tasks: dict[int, Any] = field(default_factory=dict)


class DaskPool:
    can_grow = True

    def __init__(self, plan: Plan, address: str) -> None:
        self._plan, self._client = plan, _connect(address)
        self._machines: dict[str, _Machine] = {}
        self._known: set[str] = set()
        self._finished: queue.SimpleQueue[tuple[_WorkerId, Any]] = queue.SimpleQueue()
        self._next_poll = 0.0

    @property
    def is_starting(self) -> bool:
        return any(machine.starting for machine in self._machines.values())

    def send(self, worker: _WorkerId, shape: Shape | None) -> None:
        if machine := self._machines.get(worker.address):
            task = self._submit(worker.address, _ask, machine.workers, worker.number, shape)
            machine.tasks[worker.number] = task
            task.add_done_callback(lambda task: self._finished.put((worker, task)))

    def replies(self, timeout: float) -> list[tuple[Hashable, Reply]]:
        if time.monotonic() >= self._next_poll and (lost := self._poll_members()):
            return lost
        try:
            slot, task = self._finished.get(timeout=timeout)
        except queue.Empty:
            return []
        machine = self._machines.get(slot.address)
        if machine is None or machine.tasks.get(slot.number) is not task:  # The machine was already reported lost.
            return []
        try:
            slots, reply = machine.tasks.pop(slot.number).result(timeout=_TIMEOUT_SECONDS)
        except (Exception, CancelledError) as error:
            return self._drop(slot.address, str(error) or type(error).__name__)
        machine.starting.discard(slot.number)
        for number in range(machine.slots, slots):
            machine.starting.add(number)
            self.send(_WorkerId(slot.address, number), None)
        machine.slots = slots
        return [(slot, reply)]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._client.close()

    def _poll_members(self) -> list[tuple[Hashable, Reply]]:
        try:
            present = set(self._client.nthreads())
        except Exception as error:
            raise ConnectionError(f"lost the scheduler ({error}); the same command goes on from here") from None
        self._next_poll = time.monotonic() + _POLL_SECONDS
        for address in present - self._known:
            self._machines[address] = _Machine(self._submit(address, workers_for, self._plan))
            self.send(_WorkerId(address, 0), None)
        self._known = present
        gone = self._machines.keys() - present
        return [reply for address in gone for reply in self._drop(address, "it has left the cluster")]

    def _drop(self, address: str, reason: str) -> list[tuple[Hashable, Reply]]:
        machine = self._machines.pop(address)
        self._client.cancel([machine.workers, *machine.tasks.values()])
        return [(_WorkerId(address, number), Lost(reason)) for number in range(machine.slots)]

    def _submit(self, address: str, *call: Any) -> Any:
        return self._client.submit(*call, workers=[address], allow_other_workers=False, pure=False)


def _ask(workers: list[Worker], number: int, request: Shape | None) -> tuple[int, Reply]:
    from distributed import secede

    secede()  # This thread only waits, so a machine may have more workers than Dask has threads.
    workers[number].send(request)
    return len(workers), workers[number].receive()


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise BadInput('--scheduler needs Dask: pip install "jit-autotune[cluster]"') from None
    # Given no address, Dask would start a cluster of its own. And inproc:// is private to one process.
    if not address.strip() or address.strip().startswith("inproc:"):
        raise BadInput(f"--scheduler takes an address, such as tcp://host:8786; got {address!r}")
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"cannot reach a Dask scheduler at {address}: {error}") from None
