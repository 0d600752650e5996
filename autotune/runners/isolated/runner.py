"""The runner that survives its candidates: they compile and run in a worker, which is replaced when it dies."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tenacity

from autotune.core.config import Config
from autotune.core.faults import WorkerError, let_go
from autotune.core.protocols import Watcher
from autotune.core.results import Trial
from autotune.runners.isolated import worker_pool
from autotune.runners.isolated.client import CannotPack, Remote
from autotune.runners.isolated.environment import Surroundings
from autotune.runners.isolated.pickling import Packer
from autotune.runners.isolated.tensor_transfer import NoRoom, Span, arguments_with_addresses
from autotune.runners.isolated.triage import Death, Inquiry
from autotune.runners.request import Assignment
from profiler.tensors import memory_of


class IsolatedRunner:
    """Use it in a `with` block."""

    def __init__(self, assignment: Assignment, hooks: Any, timeout: float, watcher: Watcher) -> None:
        self._employer = Employer(assignment, hooks, timeout, watcher)
        self._inquiry = Inquiry(self._employer)
        self._remote: Remote | None = None
        self._interrupted: set[str] = set()  # They ran in a worker that died before it had timed them.
        self.is_split = False

    def __enter__(self) -> IsolatedRunner:
        self._worker()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        try:
            if self._remote is not None and error is None:
                self._remote.close()
        finally:
            self._dismiss()
            vars(self).clear()  # The arguments go now, even if a traceback keeps the runner.

    @property
    def width(self) -> int:
        return self._employer.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        waiting, verdicts = {config.id: config for config in configs}, self._inquiry.verdicts
        while waiting:
            # Those that are known to run go last, so that the next crash does not undo them again.
            batch = sorted(waiting.values(), key=lambda config: config.id in self._interrupted)
            with self._surviving(batch):
                for trial in self._worker().stream("evaluate", batch, cutoff, about=batch):
                    del waiting[trial.config.id]
                    yield trial
            for id in waiting.keys() & verdicts.keys():
                del waiting[id]
                yield verdicts[id]

    def settle(self, trials: Sequence[Trial]) -> list[Trial]:
        configs = [trial.config for trial in trials]
        while True:
            trials = [self._inquiry.verdicts.get(trial.config.id, trial) for trial in trials]
            with self._surviving(configs):
                records, self.is_split = self._worker().call("settle", trials, about=configs)
                return [record.trial(config) for record, config in zip(records, configs, strict=True)]

    def read_names(self, config: Config) -> tuple[str, ...]:
        """The parameters of the callable that a factory builds. Raises `RuntimeError` if it builds none."""
        while config.id not in self._inquiry.verdicts:
            with self._surviving([config]):
                if isinstance(names := self._worker().call("read_names", config, about=[config]), tuple):
                    return names
                raise RuntimeError(names)
        raise RuntimeError(self._inquiry.verdicts[config.id].message)

    def _worker(self) -> Remote:
        self._remote = self._remote or self._employer.hire()
        return self._remote

    def _dismiss(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            remote.kill()

    @contextlib.contextmanager
    def _surviving(self, configs: Sequence[Config]) -> Iterator[None]:
        try:
            try:
                yield
            except Death as death:
                let_go(death)
                self._dismiss()
                self._interrupted.update(config.id for config in death.ran)
                self._inquiry.hold(death)
        except CannotPack as problem:
            self._dismiss()
            self._employer.send_less(problem, configs)
        except NoRoom:
            raise WorkerError("a tensor that the code refers to does not fit twice in memory") from None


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
            process = worker_pool.take(purpose=(self._device, self._surroundings.gpu, self._trusts_imports))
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
    from autotune.backends.triton.toolchain import Allocator

    return Allocator()
