"""Get a worker to where it can run candidates. Nothing that goes wrong here is a config's doing."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import tenacity

from autotune.config import Config
from autotune.isolation import WorkerError, processes
from autotune.isolation.addresses import arguments_with_addresses
from autotune.isolation.blame import Death
from autotune.isolation.memory import NoRoom, Span
from autotune.isolation.packing import Packer
from autotune.isolation.remote import CannotPack, Remote
from autotune.isolation.surroundings import Surroundings
from autotune.runners.assignment import Assignment
from autotune.runners.watcher import Watcher
from profiler.tensors import memory_of

ATTEMPTS, FIRST_WAIT_SECONDS = 6, 0.25  # The waits double, and come to eight seconds.


class _NotNow(Exception):
    """The worker did not start, or did not get the device."""


class Employer:
    """Supplies the workers of one tuning. `hooks` are those of its configs, which must be able to travel too."""

    def __init__(self, assignment: Assignment, hooks: Any, timeout: float, watcher: Watcher) -> None:
        if tables := arguments_with_addresses(assignment.call.named):
            raise WorkerError(f"the argument {tables[0]} holds addresses, which mean nothing in another process")
        self._device = assignment.backend.device(assignment.call)
        self._device.synchronize()  # An error from earlier work is the caller's, and is raised as such.
        self._device.release_cached_memory()  # To a worker, what torch keeps for later is in use.
        options = dataclasses.replace(assignment.options, buckets={}, prune_configs_by={})  # Applied here only.
        self._assignment = dataclasses.replace(assignment, options=options)
        self._hooks, self._timeout, self._watcher = hooks, timeout, watcher
        self._surroundings = Surroundings.around(self._device)
        self._trusts_imports = False
        self.width = 1

    def hire(self) -> Remote:
        while True:
            try:
                return self._hire_patiently()
            except CannotPack as problem:
                self.send_less(problem)

    def send_less(self, problem: CannotPack, configs: Iterable[Config] = ()) -> None:
        """What cannot be pickled in a module may be made again by importing it. If that was tried, name the cause."""
        if not self._trusts_imports:
            self._trusts_imports = True
            return
        for part, value in (*self._parts(), *((f"the config {config}", config) for config in configs)):
            packer = Packer(trusts_imports=True)
            try:
                packer.pack(value)
            except Exception as error:
                uses = f", since it uses the global {name}" if (name := packer.failed_variable()) else ""
                raise WorkerError(f"{part} cannot be sent to a worker{uses}: {error}") from problem
        raise WorkerError(f"something that the code uses cannot be sent, or loaded there: {problem}") from problem

    def compile_fewer(self) -> bool:
        """Halve the compile threads of later workers, if there are several."""
        options = dataclasses.replace(self._assignment.options, workers=max(self.width // 2, 1))
        self._assignment = dataclasses.replace(self._assignment, options=options)
        return self.width > 1

    def _hire_patiently(self) -> Remote:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_NotNow),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS),
            reraise=True,
        )
        try:
            return retrying(self._hire_once)
        except _NotNow as problem:
            raise WorkerError(f"no worker could be started in {ATTEMPTS} attempts: {problem}") from problem.__cause__

    def _hire_once(self) -> Remote:
        self._watcher.beat()
        remote = self._open()
        try:
            self.width = remote.call("begin", self._assignment, _triton_allocator(), self._hooks)
            return remote
        except BaseException as error:
            remote.kill()
            if isinstance(error, Death):
                raise _NotNow(error.message) from None
            if isinstance(error, NoRoom):
                raise WorkerError(self._lack_of_room(error.block)) from None
            raise

    def _open(self) -> Remote:
        try:
            process = processes.take(purpose=(self._device, self._surroundings.gpu, self._trusts_imports))
        except OSError as error:
            raise _NotNow(str(error)) from error
        remote = Remote(process, Packer(trusts_imports=self._trusts_imports), self._timeout, self._watcher)
        try:
            remote.open(self._surroundings)
            return remote
        except BaseException as error:
            remote.kill()
            if isinstance(error, WorkerError) or not isinstance(error, Exception):
                raise
            if process.is_new:
                raise _NotNow(error.message if isinstance(error, Death) else str(error)) from error.__cause__
        return self._open()  # It had left, having been idle.

    def _lack_of_room(self, block: Span) -> str:
        names = [
            name
            for name, value in self._assignment.call.named.items()
            if any(block.holds(str(tensor.device), tensor.data_ptr()) for tensor in memory_of(value))
        ]
        what = f"the argument {names[0]}" if names else "a tensor that the code refers to"
        size = f"{(block.stop - block.start) / 2**20:.0f} MiB"
        return f"{what} does not fit twice in {block.device} memory: a worker needs a copy of its storage, {size}"

    def _parts(self) -> Iterator[tuple[str, Any]]:
        call, options = self._assignment.call, self._assignment.options
        yield from ((f"the argument {name}", value) for name, value in call.named.items())
        yield "the grid", call.grid
        yield from ((name, getattr(options, name)) for name in ("reference", "manual_check", "do_bench"))
        yield from (("pre_hook", options.pre_hook), ("post_hook", options.post_hook))
        yield "a config's pre_hook", self._hooks
        yield "Triton's allocator", _triton_allocator()
        yield "the kernel", self._assignment.backend


def _triton_allocator() -> Any:
    if "triton" not in sys.modules:
        return None
    from autotune.backends.triton.shipping import Allocator

    return Allocator()
