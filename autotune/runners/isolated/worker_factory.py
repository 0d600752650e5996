"""Starts a worker, and sends it the kernel and its arguments. No failure here is blamed on a config."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import tenacity

from autotune.core import toolchains
from autotune.core.config import Config
from autotune.core.faults import WorkerError
from autotune.core.protocols import Observer
from autotune.runners.addresses import arguments_with_addresses
from autotune.runners.isolated import worker_pool
from autotune.runners.isolated.client import CannotPack, WorkerClient
from autotune.runners.isolated.environment import WorkerEnv
from autotune.runners.isolated.pickling import WorkerPickler
from autotune.runners.isolated.steps import WorkerCrash
from autotune.runners.isolated.tensor_transfer import NoRoom, Span
from autotune.runners.request import RunRequest
from profiler.tensors import memory_of

ATTEMPTS, FIRST_WAIT_SECONDS = 6, 0.25  # The waits double, and come to eight seconds.


class _SpawnFailed(Exception):
    """The worker did not start, or did not get the device."""


class WorkerFactory:
    """Supplies the workers of one tuning."""

    def __init__(self, request: RunRequest, timeout: float, observer: Observer) -> None:
        if tables := arguments_with_addresses(request.call.named):
            raise WorkerError(f"the argument {tables[0]} holds addresses, which mean nothing in another process")
        self._device = request.backend.device(request.call)
        self._device.synchronize()  # An error from earlier work is the caller's, and is raised as such.
        self._device.release_cached_memory()  # A worker cannot use the memory that torch has cached here.
        options = dataclasses.replace(request.options, buckets={}, prune_configs_by={})  # Applied here only.
        self._request = dataclasses.replace(request, options=options)
        self._timeout, self._observer = timeout, observer
        self._environment = WorkerEnv.capture(self._device, request.worker_variables)
        self._user_state = [toolchain.capture_user_state(_can_send) for toolchain in toolchains.loaded()]
        self._trusts_imports = False
        self.width = 1

    def spawn(self) -> WorkerClient:
        while True:
            try:
                return self._spawn_with_retries()
            except CannotPack as problem:
                self.fall_back_to_imports(problem)

    def fall_back_to_imports(self, problem: CannotPack, configs: Iterable[Config] = ()) -> None:
        """Have later workers import the user's modules, which cannot be pickled. If that has failed too, raise."""
        if not self._trusts_imports:
            self._trusts_imports = True
            return
        for part, value in (*self._parts(), *((f"the config {config}", config) for config in configs)):
            pickler = WorkerPickler(trusts_imports=True)
            try:
                pickler.pack(value)
            except Exception as error:
                uses = f", since it uses the global {name}" if (name := pickler.failed_variable()) else ""
                raise WorkerError(f"{part} cannot be sent to a worker{uses}: {error}") from problem
        raise WorkerError(f"something that the code uses cannot be sent, or loaded there: {problem}") from problem

    def halve_compile_threads(self) -> bool:
        """Halve the compile threads of later workers. Returns False if there was only one thread."""
        options = dataclasses.replace(self._request.options, workers=max(self.width // 2, 1))
        self._request = dataclasses.replace(self._request, options=options)
        return self.width > 1

    def _spawn_with_retries(self) -> WorkerClient:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_SpawnFailed),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS),
            reraise=True,
        )
        try:
            return retrying(self._spawn_once)
        except _SpawnFailed as problem:
            raise WorkerError(f"no worker could be started in {ATTEMPTS} attempts: {problem}") from problem.__cause__

    def _spawn_once(self) -> WorkerClient:
        self._observer.heartbeat()
        client = self._open()
        try:
            self.width = client.call("begin", self._request, self._user_state)
            return client
        except BaseException as error:
            client.kill()
            if isinstance(error, WorkerCrash):
                raise _SpawnFailed(error.message) from None
            if isinstance(error, NoRoom):
                raise WorkerError(self._lack_of_room(error.block)) from None
            raise

    def _open(self) -> WorkerClient:
        try:
            process = worker_pool.take(purpose=(self._device, self._environment.gpu, self._trusts_imports))
        except OSError as error:
            raise _SpawnFailed(str(error)) from error
        pickler = WorkerPickler(trusts_imports=self._trusts_imports)
        client = WorkerClient(process, pickler, self._timeout, self._observer)
        try:
            client.open(self._environment)
            return client
        except BaseException as error:
            client.kill()
            if isinstance(error, WorkerError) or not isinstance(error, Exception):
                raise
            if process.is_new:
                raise _SpawnFailed(error.message if isinstance(error, WorkerCrash) else str(error)) from error.__cause__
        return self._open()  # The pooled worker had exited while idle.

    def _lack_of_room(self, block: Span) -> str:
        memory = ((name, tensor) for name, value in self._request.call.named.items() for tensor in memory_of(value))
        names = [name for name, tensor in memory if block.holds(str(tensor.device), tensor.data_ptr())]
        what = f"the argument {names[0]}" if names else "a tensor that the code refers to"
        size = f"{(block.stop - block.start) / 2**20:.0f} MiB"
        return f"{what} does not fit twice in {block.device} memory: a worker needs a copy of its storage, {size}"

    def _parts(self) -> Iterator[tuple[str, Any]]:
        call, options = self._request.call, self._request.options
        yield from ((f"the argument {name}", value) for name, value in call.named.items())
        yield "the grid", call.grid
        for name in "reference", "manual_check", "do_bench", "pre_hook", "post_hook":
            yield name, getattr(options, name)
        yield "a config's pre_hook", self._request.hooks
        yield "the kernel", self._request.backend


def _can_send(value: object) -> bool:
    try:
        WorkerPickler(trusts_imports=True).pack(value)
    except Exception:
        return False
    return True
