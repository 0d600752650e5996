"""The messages between a caller and its worker, and the socket that carries them.

Requests are `Open`, then any number of `Payload`s, each holding a call of the worker's `Session`, then `Close`.
The worker answers each with any number of notices and then one `Done` or `Raised`, unless it dies.
"""

import pickle
import socket
import threading
from dataclasses import dataclass
from typing import Any

from autotune.core.entry import Record
from autotune.core.protocols import Stage
from autotune.runners.isolated.environment import WorkerEnv
from autotune.runners.isolated.tensor_transfer import Span, receive_into


@dataclass(frozen=True)
class Open:
    environment: WorkerEnv
    proxied_modules: frozenset[str]


@dataclass(frozen=True)
class Payload:
    """A pickle. The bytes of its `blocks` follow once the worker has answered `HasRoom`."""

    pickled: bytes
    blocks: list[Span]


@dataclass(frozen=True)
class Close:
    idle_seconds: float


@dataclass(frozen=True)
class HasRoom:
    missing: Span | None


@dataclass(frozen=True)
class Wanted:
    """A request for one of the caller's modules, or for a member of the module. The answer is a `Payload`."""

    module: str
    member: str | None


@dataclass(frozen=True)
class TuningAnother:
    """A notice that the open steps are waiting for a nested kernel, whose tuning is making progress."""


@dataclass(frozen=True)
class Started:
    config: str
    stage: Stage
    thread: int


@dataclass(frozen=True)
class Paused:
    config: str


@dataclass(frozen=True)
class Ended:
    config: str
    record: Record


@dataclass(frozen=True)
class Logged:
    level: int
    message: str


@dataclass(frozen=True)
class Corrupted:
    """The worker's last message: this config has corrupted the context or the memory."""

    config: str
    message: str


@dataclass(frozen=True)
class Done:
    value: Any = None


@dataclass(frozen=True)
class Raised:
    """An exception, by name. Pickling its class by value would overwrite the caller's original class."""

    module: str
    name: str
    message: str
    traceback: str
    while_unpacking: bool


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self.socket.sendall(len(content).to_bytes(8, "little") + content)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, size: int) -> bytearray:
        receive_into(self.socket, memoryview(content := bytearray(size)))
        return content
