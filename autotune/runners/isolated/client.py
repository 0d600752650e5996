"""The caller's side of one tuning in one worker."""

import contextlib
import logging
import pickle
import re
import selectors
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from autotune.base import log
from autotune.base.import_hooks import find_attribute
from autotune.core.config import Config
from autotune.core.faults import WorkerError
from autotune.core.protocols import HEARTBEAT_SECONDS, Observer
from autotune.core.results import Trial
from autotune.runners.isolated import messages, tensor_transfer, worker_pool
from autotune.runners.isolated.environment import WorkerEnv
from autotune.runners.isolated.pickling import WorkerPickler
from autotune.runners.isolated.steps import Steps, WorkerCrash


class CannotPack(Exception):
    """An object cannot be pickled, or its pickle does not load in the worker."""


class WorkerTraceback(Exception):
    """The cause given to an exception that was raised in a worker."""


class WorkerClient:
    """The connection to a worker. After any exception from a method, the worker is dead or must be killed."""

    def __init__(
        self, process: worker_pool.Process, pickler: WorkerPickler, timeout: float, observer: Observer
    ) -> None:
        self._process, self._steps = process, Steps(timeout)
        self._channel, self._pickler, self._observer = messages.Channel(process.socket), pickler, observer
        self._configs: dict[str, Config] = {}
        self._is_alive = True

    def open(self, environment: WorkerEnv) -> None:
        _finish(self._exchange(messages.Open(environment, self._pickler.proxied_modules), {}))

    def call(self, method: str, *arguments: Any, about: Iterable[Config] = ()) -> Any:
        return _finish(self.stream(method, *arguments, about=about))

    def stream(self, method: str, *arguments: Any, about: Iterable[Config]) -> Generator[Trial, None, Any]:
        """Call a method of the worker's session. Yields the trials that end meanwhile, and returns its result."""
        self._configs |= {config.id: config for config in about}
        return (yield from self._exchange(*self._payload((method, *arguments))))

    def close(self) -> None:
        """Have the worker free this tuning's memory, and return the worker to the pool."""
        try:
            _finish(self._exchange(messages.Close(worker_pool.WORKER_IDLE_SECONDS), {}))
        except WorkerCrash:
            return
        self._is_alive = False
        worker_pool.put_back(self._process)

    def kill(self) -> None:
        if self._is_alive:
            self._is_alive = False
            self._process.kill()

    def _payload(self, value: object) -> tuple[messages.Payload, Mapping[tensor_transfer.Span, Any]]:
        try:
            pickled, owners = self._pickler.pack(value)
        except Exception as error:
            raise CannotPack(f"{type(error).__name__}: {error}") from error
        return messages.Payload(pickled, tensor_transfer.blocks_of(owners)), owners

    def _send(self, request: object) -> None:
        with contextlib.suppress(OSError):  # The worker's last message, or its exit status, will say more.
            self._channel.send(request)

    def _exchange(self, request: object, owners: Mapping[tensor_transfer.Span, Any]) -> Generator[Trial, None, Any]:
        self._send(request)
        for message in self._messages():
            match message:
                case messages.Started(id, stage, thread):
                    self._steps.start(self._configs[id], stage, thread)
                    self._observer.started(self._configs[id], stage)
                case messages.Paused(id):
                    self._steps.end(self._configs[id])
                    self._observer.paused(self._configs[id])
                case messages.TuningAnother():
                    self._steps.restart_clocks()
                    self._observer.heartbeat()
                case messages.Ended(id, record):
                    _require_operators(record.message)
                    yield record.trial(self._configs[id])
                case messages.Wanted(module, member):
                    wanted = vars(sys.modules[module])[member] if member else sys.modules[module]
                    request, owners = self._payload(wanted)
                    self._send(request)
                case messages.Logged(level, text) if level >= logging.WARNING:
                    log.warn(text, once=text)  # The next worker would repeat it.
                case messages.Logged(level, text):
                    log.logger.log(level, "%s", text)
                case messages.HasRoom(None):
                    with contextlib.suppress(OSError):
                        tensor_transfer.send(self._channel.socket, dict(owners))
                case messages.HasRoom(tensor_transfer.Span() as block):
                    raise tensor_transfer.NoRoom(block)
                case messages.Corrupted(id, text):
                    self._raise_crash(self._steps.corruption(self._configs[id], text))
                case messages.Raised():
                    raise _raised_here(message) from WorkerTraceback(f"\n{message.traceback}")
                case messages.Done(value):
                    return value

    def _messages(self) -> Iterator[Any]:
        """Yield the worker's messages. Raises `WorkerCrash` if the worker dies or overruns its time."""
        with selectors.DefaultSelector() as sources:
            for source in self._channel.socket, self._process:
                sources.register(source, selectors.EVENT_READ)
            self._steps.heard_at = time.monotonic()
            while True:
                left = self._steps.deadline() - time.monotonic()
                ready = [key.fileobj for key, _ in sources.select(min(max(left, 0), HEARTBEAT_SECONDS))]
                message = None
                with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):  # The worker has died.
                    message = self._channel.receive() if self._channel.socket in ready else None
                if message is not None:
                    self._steps.heard_at = time.monotonic()
                    yield message
                elif ready:
                    self._is_alive = False
                    self._raise_crash(self._steps.crash(self._process.kill()))
                elif time.monotonic() >= self._steps.deadline():
                    self._raise_crash(self._steps.hang())
                else:
                    self._observer.heartbeat()

    def _raise_crash(self, crash: WorkerCrash) -> NoReturn:
        self.kill()
        for id in self._steps.open:
            self._observer.paused(self._configs[id])
        raise crash


def _finish(exchange: Generator[Trial, None, Any]) -> Any:
    try:
        while True:
            next(exchange)
    except StopIteration as end:
        return end.value


def _require_operators(message: str) -> None:
    """Raise if a trial failed on a torch operator that only the worker lacks. The config is not to blame."""
    missing = re.match(r"AttributeError: '_OpNamespace' '(\w+)' object has no attribute '(\w+)'", message)
    if missing and hasattr(getattr(torch.ops, missing[1]), missing[2]):
        raise WorkerError(
            f"the operator torch.ops.{missing[1]}.{missing[2]} is not registered there. In the function that calls it, "
            "import the library that registers it"
        )


def _raised_here(raised: messages.Raised) -> Exception:
    if raised.while_unpacking:
        return CannotPack(f"{raised.name}: {raised.message}")
    with contextlib.suppress(Exception):  # A class that has no name here, or that takes more than a message.
        error = find_attribute(sys.modules.get(raised.module), raised.name)(raised.message)
        if isinstance(error, Exception):
            return error
    return WorkerError(f"{raised.name}: {raised.message}")
