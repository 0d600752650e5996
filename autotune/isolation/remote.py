"""One tuning in one worker, as the caller sees it."""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
import selectors
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from autotune import log
from autotune.config import Config
from autotune.isolation import WorkerError, memory, processes
from autotune.isolation.blame import Death, Steps
from autotune.isolation.channel import (
    Accused,
    Channel,
    Close,
    Done,
    Ended,
    HasRoom,
    Logged,
    Open,
    Parcel,
    Paused,
    Raised,
    Started,
)
from autotune.isolation.packing import Packer
from autotune.isolation.surroundings import Surroundings
from autotune.results import Trial
from autotune.runners.watcher import BEAT_SECONDS, Watcher


class CannotPack(Exception):
    """Something has no pickle, or its pickle does not load in the worker."""


class NoRoom(Exception):
    def __init__(self, block: memory.Span) -> None:
        self.block = block


class WorkerTraceback(Exception):
    """The cause given to an exception that was raised in a worker."""


class Remote:
    """Any exception from a method means that the worker is dead, or has to be killed."""

    def __init__(self, process: processes.Process, packer: Packer, timeout: float, watcher: Watcher) -> None:
        self.process, self.steps = process, Steps(timeout)
        self._channel, self._packer, self._watcher = Channel(process.socket), packer, watcher
        self._configs: dict[str, Config] = {}
        self._is_alive = True

    def open(self, surroundings: Surroundings) -> None:
        _finish(self._exchange(Open(surroundings), {}))

    def call(self, method: str, *arguments: Any, about: Iterable[Config] = ()) -> Any:
        return _finish(self.stream(method, *arguments, about=about))

    def stream(self, method: str, *arguments: Any, about: Iterable[Config]) -> Generator[Trial, None, Any]:
        """Call a method of the worker's session. Yields the trials that end meanwhile, and returns its result."""
        self._configs |= {config.id: config for config in about}
        try:
            pickled, owners = self._packer.pack((method, *arguments))
        except Exception as error:
            raise CannotPack(f"{type(error).__name__}: {error}") from error
        return (yield from self._exchange(Parcel(pickled, memory.blocks_of(owners)), owners))

    def config(self, id: str) -> Config:
        return self._configs[id]

    def close(self) -> None:
        """Leave the worker for the next tuning, once it has let go of this one's memory."""
        try:
            _finish(self._exchange(Close(processes.WORKER_IDLE_SECONDS), {}))
        except Death:
            return
        self._is_alive = False
        processes.put_back(self.process)

    def kill(self) -> None:
        if self._is_alive:
            self._is_alive = False
            self.process.kill()

    def _exchange(self, request: object, owners: Mapping[memory.Span, Any]) -> Generator[Trial, None, Any]:
        with contextlib.suppress(OSError):  # The worker's last words, or its exit status, will say more.
            self._channel.send(request)
        for message in self._messages():
            match message:
                case Started(id, stage):
                    self.steps.start(message)
                    self._watcher.started(self._configs[id], stage)
                case Paused(id):
                    self.steps.open.pop(id, None)
                    self._watcher.paused(self._configs[id])
                case Ended(id, record):
                    yield record.trial(self._configs[id])
                case Logged(level, text) if level >= logging.WARNING:
                    log.warn(text, once=text)  # The next worker would repeat it.
                case Logged(level, text):
                    log.logger.log(level, "%s", text)
                case HasRoom(None):
                    with contextlib.suppress(OSError):
                        memory.send(self._channel.socket, dict(owners))
                case HasRoom(memory.Span() as block):
                    raise NoRoom(block)
                case Accused(id, text):
                    self._die(Death([id], text))
                case Raised():
                    raise _raised_here(message) from WorkerTraceback(f"\n{message.traceback}")
                case Done(value):
                    return value

    def _messages(self) -> Iterator[Any]:
        """They end only in `Death`."""
        with selectors.DefaultSelector() as sources:
            for source in self._channel.socket, self.process:
                sources.register(source, selectors.EVENT_READ)
            self.steps.heard_at = time.monotonic()
            while True:
                left = self.steps.deadline() - time.monotonic()
                ready = [key.fileobj for key, _ in sources.select(min(max(left, 0), BEAT_SECONDS))]
                if self._channel.socket in ready and (message := self._receive()) is not None:
                    self.steps.heard_at = time.monotonic()
                    yield message
                elif ready:
                    self._is_alive = False
                    self._die(self.steps.crash(self.process.kill()))
                elif time.monotonic() >= self.steps.deadline():
                    self._die(self.steps.hang())
                else:
                    self._watcher.beat()

    def _receive(self) -> Any:
        try:
            return self._channel.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            return None

    def _die(self, death: Death) -> NoReturn:
        self.kill()
        for id in self.steps.open:
            self._watcher.paused(self._configs[id])
        raise death


def _finish(exchange: Generator[Trial, None, Any]) -> Any:
    try:
        while True:
            next(exchange)
    except StopIteration as end:
        return end.value


def _raised_here(raised: Raised) -> Exception:
    if raised.while_unpacking:
        return CannotPack(f"{raised.name}: {raised.message}")
    with contextlib.suppress(Exception):  # A class that has no name here, or that takes more than a message.
        error = functools.reduce(getattr, raised.name.split("."), sys.modules[raised.module])(raised.message)  # type: ignore[operator]
        if isinstance(error, Exception):
            return error
    return WorkerError(f"{raised.name}: {raised.message}")
