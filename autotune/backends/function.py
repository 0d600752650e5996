"""The backend for plain functions: a config is keyword arguments, and there is nothing to compile."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.protocols import CompiledCallable, Identity, Kind
from profiler.device import Device, device_of
from profiler.tensors import arrays_in


@dataclass(frozen=True, eq=False)
class Opaque:
    """A compiled config that is just a callable. It has no IR to analyse, so it may read and write any argument."""

    run: Callable[..., Any]
    kernel: Any = None
    parameter_names: tuple[str, ...] = ()
    binary: Hashable = None  # Equal for configs that compile to the same code, if that is known.
    is_function: bool = True

    reads = writes = None
    allocates, writes_indirectly = True, False

    def load(self) -> None:
        pass

    def launch_key(self, call: Call) -> Hashable:
        return self.binary or id(self.run)

    def launch(self, call: Call) -> Any:
        return self.run(*call.args, **call.kwargs)


@dataclass(frozen=True)
class FunctionBackend:
    fn: Any
    kind: ClassVar[Kind] = "function"

    @property
    def original(self) -> Any:
        return self.fn

    def device(self, call: Call) -> Device:
        return device_of(arrays_in(call.named))

    def identity(self, call: Call) -> Identity:
        return Identity(self.device(call).name, f"torch {torch.__version__}")

    def build(self, config: Config, call: Call) -> CompiledCallable:
        return Opaque(functools.partial(self.fn, **config))
