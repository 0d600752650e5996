"""The interfaces between the tuning loop and the backends, runners and searches, which do not import each other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.results import Trial

if TYPE_CHECKING:
    from profiler.device import Device


@dataclass(frozen=True)
class Identity:
    """Where a measurement holds, apart from the code and the arguments."""

    device: str
    compiler: str


class Backend(Protocol):
    """One kernel. It never launches."""

    @property
    def fn(self) -> Any:
        """The decorated object, whose fingerprint is the code's identity."""

    def device(self, call: Call) -> Device: ...

    def identity(self, call: Call) -> Identity: ...

    def build(self, config: Config, call: Call) -> Compiled:
        """Compile one config. It may run in any thread, and does not touch the arguments' data."""


class Compiled(Protocol):
    """One built config. It holds no argument, and all of it is used on the calling thread."""

    @property
    def writes(self) -> frozenset[str] | None:
        """The arguments that a launch may write, or None if that could be any."""

    @property
    def reads(self) -> frozenset[str] | None:
        """The arguments that a launch may read, or None if that is not known."""

    def load(self) -> None:
        """Put it on the device. Raises if it does not fit there."""

    def name(self, call: Call) -> Call:
        """The call with its arguments as this candidate names them."""

    def launch_key(self, call: Call) -> Hashable:
        """Equal for candidates that launch the same binary in the same way."""

    def launch(self, call: Call) -> Any:
        """Run it, without the config's hook. Returns its result, if it has one."""


def hook_arguments(config: Config, call: Call) -> dict[str, Any]:
    """The dict that Triton hands to hooks."""
    launch = {} if call.grid is None else {"grid": call.grid, "warmup": False}
    return {**call.named, **launch, **config}


Stage = Literal["compiling", "loading", "running", "timing"]
HEARTBEAT_SECONDS = 1.0

# Told of any tuning's progress. A worker listens, since a tuning inside it is that of a kernel that its own calls.
progress_listeners: list[Callable[[], None]] = []


class Observer(Protocol):
    """Any thread may call it. A config is in one step at a time."""

    def started(self, config: Config, stage: Stage) -> None: ...

    def paused(self, config: Config) -> None: ...

    def heartbeat(self) -> None:
        """The runner is waiting, and is not stuck."""


class NullObserver:
    def started(self, config: Config, stage: Stage) -> None:
        pass

    def paused(self, config: Config) -> None:
        pass

    def heartbeat(self) -> None:
        pass


@contextlib.contextmanager
def step(observer: Observer, config: Config, stage: Stage) -> Iterator[None]:
    """Ctrl-C leaves the step open: it may be the user's answer to a hang."""
    observer.started(config, stage)
    try:
        yield
    except Exception:
        observer.paused(config)
        raise
    observer.paused(config)


class Runner(Protocol):
    @property
    def width(self) -> int:
        """How many configs it can compile at once."""

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        """One trial for each config, as each ends. A config that cannot beat `cutoff` µs may be timed roughly."""

    def finalize(self, trials: Sequence[Trial]) -> list[Trial]:
        """The same trials, final: time the best again, recheck and vote. This may overturn an `ok`.

        Some may have been made by another runner, in a process that is gone.
        """


class Search(Protocol):
    """Built from the configs and a test of which are allowed, which it applies only to those it would propose."""

    def ask(self, count: int) -> list[Config]:
        """Configs never proposed before: `count`, or more if feedback cannot change them. Empty when done."""

    def tell(self, trial: Trial) -> None:
        """How a proposed config fared."""
