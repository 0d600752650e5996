"""The messages between a caller and its worker, and the socket that carries them.

Requests are `Open`, then any number of `Payload`s, each holding a call of the worker's `Session`, then `Close`.
The worker answers each with any number of notices and then one `Done` or `Raised`, unless it dies.
"""

import pickle
import socket
import threading
from typing import Any, NamedTuple

from autotune.core.entry import Record
from autotune.core.protocols import Stage
from autotune.runners.isolated.environment import WorkerEnv
from autotune.runners.isolated.tensor_transfer import Span, receive_into


class Open(NamedTuple):
    environment: WorkerEnv
    proxied_modules: frozenset[str]


class Payload(NamedTuple):
    """A pickle. The bytes of its `blocks` follow once the worker has answered `HasRoom`."""

    pickled: bytes
    blocks: list[Span]


class Close(NamedTuple):
    idle_seconds: float


class HasRoom(NamedTuple):
    missing: Span | None


class Wanted(NamedTuple):
    """A request for one of the caller's modules, or for a member of the module. The answer is a `Payload`."""

    module: str
    member: str | None


class TuningAnother(NamedTuple):
    """A notice that the open steps are waiting for a nested kernel, whose tuning is making progress."""


class Started(NamedTuple):
    config: str
    stage: Stage
    thread: int


class Paused(NamedTuple):
    config: str


class Ended(NamedTuple):
    config: str
    record: Record


class Logged(NamedTuple):
    level: int
    message: str


class Corrupted(NamedTuple):
    """The worker's last message: this config has corrupted the context or the memory."""

    config: str
    message: str


class Done(NamedTuple):
    value: Any = None


class Raised(NamedTuple):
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
        receive_into(self.socket, memoryview(size := bytearray(8)))
        receive_into(self.socket, memoryview(content := bytearray(int.from_bytes(size, "little"))))
        return pickle.loads(content)
