"""A kernel with its data and right answer (`Subject`), and one list of configs to tune it over (`Case`)."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Config = dict[str, Any]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """`grid`, `expected`, `reduce` and `holds` name the kernel arguments that they want.

    All but `expected` may also name config parameters. `reduce` and `holds` get the return value as `result`.
    """

    name: str
    kernel: Any
    arguments: Callable[[], Arguments]
    outputs: tuple[str, ...] = ()  # The arguments that hold the answer. None do if the kernel returns it.
    grid: Callable[..., tuple[int, ...]] | None = None  # For a Triton kernel.
    expected: Callable[..., Any] | None = None  # The right answer: a tensor, or a tuple in the order of `outputs`.
    reduce: Callable[..., Any] | None = None  # The final answer, from outputs whose layout depends on the config.
    holds: Callable[..., bool] | None = None  # In place of `expected`, where many answers are right.
    scratch: tuple[str, ...] = ()  # Arguments that may be left with any values.
    in_place: bool = False  # The outputs are updated, so the oracle judges the change.
    factory: tuple[Any, ...] | None = None  # For a factory, its arguments.

    def honest(self, right: list[Config], *, warm: bool = False) -> Case:
        return Case(self.name, self, right, [], warm=warm)

    def bug(self, bug: str, kind: str, right: list[Config], wrong: list[Config], *, warm: bool = False) -> Case:
        return Case(f"{self.name}:{bug}", self, right, wrong, bug, kind, warm)


@dataclass(frozen=True)
class Case:
    name: str
    subject: Subject
    right: list[Config]
    wrong: list[Config]
    bug: str = ""
    kind: str = ""
    warm: bool = False  # The outputs start as the answer of an earlier call on the same inputs.
    seed: int = 0

    def arguments(self) -> Arguments:
        """New tensors, with the same values each time."""
        torch.manual_seed(self.seed)
        arguments, kernel = self.subject.arguments(), self.subject.kernel
        if "BUG" in inspect.signature(kernel.fn if self.subject.grid else kernel).parameters:
            arguments["BUG"] = self.bug
        return arguments

    def launch(self, arguments: Arguments, config: Config) -> Any:
        """Run one config, without the tuner."""
        subject = self.subject
        if subject.grid:
            subject.kernel[call_by_name(subject.grid, arguments | config)](**arguments, **config)
            return None
        if subject.factory:
            return subject.kernel(*subject.factory, **config)(**arguments)
        return subject.kernel(**arguments, **config)


def configs(names: str, *rows: Any) -> list[Config]:
    """`configs("M N", (1, 2), (3, 4))` is `[{"M": 1, "N": 2}, {"M": 3, "N": 4}]`. One name needs no tuples."""
    return [dict(zip(names.split(), row if isinstance(row, tuple) else (row,), strict=True)) for row in rows]


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in inspect.signature(function).parameters})


def with_floats_as(dtype: torch.dtype, values: Mapping[str, Any]) -> Arguments:
    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return {name: cast(value) for name, value in values.items()}


def garbage(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """What `torch.empty` may give, but repeatable: random bits, which include NaN and huge values."""
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
