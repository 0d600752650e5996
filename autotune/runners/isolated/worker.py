"""The worker, which runs the in-process runner on copies of the arguments and reports each step before it starts."""

import contextlib
import gc
import logging
import os
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from autotune.base import log
from autotune.core import protocols
from autotune.core.config import Config
from autotune.core.entry import Record
from autotune.core.faults import ContextCorrupted
from autotune.core.protocols import Observer, Stage, step
from autotune.core.results import Trial
from autotune.runners.in_process import InProcessRunner
from autotune.runners.isolated import messages
from autotune.runners.isolated.pickle_code import RemoteImporter
from autotune.runners.isolated.pickling import WorkerUnpickler
from autotune.runners.isolated.tensor_transfer import NoRoom
from autotune.runners.memory_guard import MemoryGuard
from autotune.runners.request import RunRequest
from profiler.device import current_device
from profiler.tensors import memory_of


def serve(connection: socket.socket) -> None:
    """Serve tunings until the worker has been idle for too long."""
    channel, idle_seconds = messages.Channel(connection), None
    log.logger.handlers, log.logger.propagate = [_Forwarder(channel)], False
    protocols.progress_listeners.append(lambda: channel.send(messages.TuningAnother()))
    with contextlib.suppress(EOFError, ConnectionError):
        while select.select([connection], [], [], idle_seconds)[0]:
            idle_seconds = Session(channel).serve()
            gc.collect()
            current_device().release_cached_memory()
            channel.send(messages.Done())


class Session(Observer):
    """One tuning in a worker. Each `Payload` calls one of the public methods below `serve`."""

    def __init__(self, channel: messages.Channel) -> None:
        self._channel, self._unpickler, self._stack = channel, WorkerUnpickler(), contextlib.ExitStack()
        self._receiving = threading.Lock()

    def serve(self) -> float:
        while True:
            with self._receiving:
                if isinstance(request := self._channel.receive(), messages.Close):
                    break
                method, *arguments = ("open", request) if isinstance(request, messages.Open) else self._unpack(request)
            try:
                value = getattr(self, method)(*arguments)
            except ContextCorrupted as fault:
                self._end_with(messages.Corrupted(fault.config.id, str(fault)))
            except Exception as error:
                self._end_with(_described(error, while_unpacking=False))
            _flush_output()
            self._channel.send(messages.Done(value))
        self._stack.close()
        return request.idle_seconds

    def open(self, request: messages.Open) -> None:
        request.environment.apply()
        self._stack.enter_context(RemoteImporter(request.proxied_modules, self._fetch))
        if request.environment.inference:
            self._stack.enter_context(torch.inference_mode())

    def begin(self, request: RunRequest, user_state: Sequence[Callable[[], None] | None]) -> int:
        """Open the runner, and return how many configs it compiles at once."""
        for restore in filter(None, user_state):
            restore()
        self._request, named, copies = request, request.call.named, self._unpickler.copies
        guard = MemoryGuard(named, {name: copies.margins_around(memory_of(value)) for name, value in named.items()})
        self._runner = self._stack.enter_context(InProcessRunner(request, self, guard))
        return self._runner.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> None:
        for trial in self._runner.evaluate(configs, cutoff):
            self._channel.send(messages.Ended(trial.config.id, Record.of(trial)))

    def finalize(self, trials: Sequence[Trial]) -> tuple[list[Record], str | None, bool, tuple[str, ...]]:
        result = self._runner.finalize(trials)
        return [Record.of(trial) for trial in result.trials], result.winner_id, result.no_majority, result.recheck_on

    def read_names(self, config: Config) -> tuple[str, ...] | str:
        """The parameter names of the callable that a factory builds, or the error message if the build fails."""
        try:
            with step(self, config, "compiling"):
                built = self._request.backend.build(config, self._request.call)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return built.parameter_names

    def started(self, config: Config, stage: Stage) -> None:
        self._channel.send(messages.Started(config.id, stage, threading.get_ident()))

    def paused(self, config: Config) -> None:
        self._channel.send(messages.Paused(config.id))

    def _fetch(self, module: str, member: str | None) -> Any:
        with self._receiving:
            self._channel.send(messages.Wanted(module, member))
            return self._unpack(self._channel.receive())

    def _unpack(self, request: messages.Payload) -> Any:
        try:
            if request.blocks:
                self._unpickler.copies.make_room(request.blocks)
                self._channel.send(messages.HasRoom(None))
                self._unpickler.copies.receive(self._channel.socket, request.blocks)
            return self._unpickler.unpack(request.pickled)
        except NoRoom as lack:
            self._end_with(messages.HasRoom(lack.block))
        except Exception as error:
            self._end_with(_described(error, while_unpacking=True))

    def _end_with(self, message: object) -> NoReturn:
        _flush_output()
        self._channel.send(message)
        os._exit(0)  # Compile threads may never return, and nothing here is worth tidying.


class _Forwarder(logging.Handler):
    def __init__(self, channel: messages.Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(messages.Logged(record.levelno, record.getMessage()))


def _described(error: Exception, *, while_unpacking: bool) -> messages.Raised:
    kind, text = type(error), "".join(traceback.format_exception(error))
    message = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    return messages.Raised(kind.__module__, kind.__qualname__, message, text, while_unpacking)


def _flush_output() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
