"""What "compile" and "launch" mean for each kind of kernel."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from autotune.call import Call
from autotune.config import Config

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

    def build(self, config: Config, call: Call) -> Candidate:
        """Compile one config. It may run in any thread, and does not touch the arguments' data."""


class Candidate(Protocol):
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
