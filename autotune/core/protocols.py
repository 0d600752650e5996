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

# How a kernel is called: as `kernel(x)`, as `kernel(size)(x)`, or as `kernel[grid](x)`.
Kind = Literal["function", "factory", "triton"]
Stage = Literal["compiling", "loading", "running", "timing"]
HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Identity:
    """The device and the compiler that a measurement is valid for."""

    device: str
    compiler: str


class Backend(Protocol):
    """Compiles the configs of one kernel. A worker makes its own, as `type(backend)(backend.fn)`."""

    @property
    def kind(self) -> Kind: ...

    @property
    def fn(self) -> Any:
        """The decorated object. Its fingerprint identifies the kernel's code."""

    @property
    def original(self) -> Callable[..., Any]:
        """The Python function that gives the kernel its name and its parameters."""

    def device(self, call: Call) -> Device: ...

    def identity(self, call: Call) -> Identity: ...

    def build(self, config: Config, call: Call) -> Compiled:
        """Compile one config. This may run in any thread, and must not touch the arguments' data."""


class Compiled(Protocol):
    """One compiled config. It holds no reference to an argument, and is used only on the calling thread.

    It may also have `resources`: a dict of `Trial`'s `registers`, `spills` and `shared_bytes`. So may a build's error.
    """

    @property
    def kernel(self) -> Any:
        """The compiler's own object, for `profiler.inspect`, or None."""

    @property
    def reads(self) -> frozenset[str] | None:
        """The arguments that a launch may read, or None if that is not known."""

    @property
    def writes(self) -> frozenset[str] | None:
        """The arguments that a launch may write, or None if that is not known."""

    @property
    def is_function(self) -> bool:
        """Whether a launch runs the user's host code, which may write anywhere, and not just a compiled kernel."""

    @property
    def writes_indirectly(self) -> bool:
        """Whether the compiled kernel is known to write through an address that is not an argument."""

    @property
    def allocates(self) -> bool:
        """Whether a launch may make new tensors. Checked runs fill those with NaN first."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The names that a factory's callable has for its positional arguments. Empty for other kinds."""

    def load(self) -> None:
        """Load the binary on the current device. Raises if it does not fit."""

    def launch_key(self, call: Call) -> Hashable:
        """A value that is equal for configs that launch the same binary in the same way."""

    def launch(self, call: Call) -> Any:
        """Run the kernel, without the config's hook, and return its result."""


class CompiledCallable(Compiled, Protocol):
    """What a backend of the kind "function" or "factory" builds."""

    @property
    def run(self) -> Callable[..., Any]:
        """The callable for warm calls. It gets the arguments of any call that has the same signature."""


class Search(Protocol):
    """Proposes configs. It tests whether a config is allowed only when it is about to propose that config."""

    def ask(self, count: int) -> list[Config]:
        """Configs that were not proposed before: `count`, or more if results cannot change them. Empty at the end."""

    def tell(self, trial: Trial) -> None:
        """Take the result of a proposed config."""


@dataclass(frozen=True)
class RunResult:
    """The final trials of a tuning."""

    trials: list[Trial]
    winner_id: str | None  # That of the fastest config with the status "ok", or of a baseline that stays.
    no_majority: bool = False  # The configs voted on the right output, and no majority agreed.
    recheck_on: tuple[str, ...] = ()  # The arguments whose placeholder values kept the check from failing.
    compiled: Compiled | None = None  # The winner, if it was built in this process.

    @property
    def winner(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.config.id == self.winner_id), None)


class Runner(Protocol):
    """Compiles, checks and times configs."""

    @property
    def width(self) -> int:
        """How many configs can be compiled at once."""

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        """Yield one trial for each config, as each ends. A config that cannot beat `cutoff` µs may be timed roughly."""

    def finalize(self, trials: Sequence[Trial]) -> RunResult:
        """Time the best trials again, check them again and hold the vote, any of which may overturn an "ok".

        The trials keep their order. Some may come from another runner, in a process that has ended.
        """


class Observer:
    """Is told what a runner is doing, so that a crash or a hang can be blamed on a config. This base ignores it all.

    Any thread may call these methods. A config is in one step at a time.
    """

    def started(self, config: Config, stage: Stage) -> None:
        """A step of this config has begun."""

    def paused(self, config: Config) -> None:
        """That step has ended."""

    def heartbeat(self) -> None:
        """The runner is waiting for something, and is not stuck."""


# Called whenever any tuning makes progress. A timeout must not count the time that a kernel spends tuning another.
progress_listeners: list[Callable[[], None]] = []


@contextlib.contextmanager
def step(observer: Observer, config: Config, stage: Stage) -> Iterator[None]:
    """Report one step. Ctrl-C leaves the step open, since it may be the user's answer to a hang."""
    observer.started(config, stage)
    try:
        yield
    except Exception:
        observer.paused(config)
        raise
    observer.paused(config)
