"""Builds the generated functions of the warm path."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

SCALARS = (int, float, str, type(None))


# Takes a Triton launch's grid (None for other kernels), the positional arguments and the keyword arguments.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Slot(NamedTuple):
    """One argument: its parameter's name, its variable in the generated code, and the value that was seen."""

    name: str
    variable: str
    value: Any


class CodeBuilder:
    """Generated code under construction. Values enter it as closure variables, and never as text."""

    def __init__(self, *, varied: bool = False) -> None:
        self.varied = varied  # Calls of this form have many values, so guards should be as coarse as they can be.
        self._constants: list[Any] = []

    def constant(self, value: object) -> str:
        for position, known in enumerate(self._constants):
            if known is value:
                return f"c{position}"
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def function(self, parameters: str, body: Iterable[str]) -> Any:
        names = ", ".join(f"c{position}" for position in range(len(self._constants)))
        lines = [f"def bind({names}):", f" def generated({parameters}):", *(f"  {line}" for line in body)]
        return _compile("\n".join([*lines, " return generated"]))(*self._constants)


GuardExprs = Callable[[Sequence[Slot], CodeBuilder], Iterable[str]]


@functools.lru_cache(maxsize=1024)
def _compile(text: str) -> Any:
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, "<autotune dispatch>", "exec"), namespace)
    return namespace["bind"]


def unpack(
    args: Sequence[Any], kwargs: Mapping[str, Any], name_at: Callable[[int], str]
) -> tuple[list[Slot], list[str]]:
    """The slots of a call, and the lines that fill their variables from `args` and `kwargs`."""
    named = [*((name_at(position), value) for position, value in enumerate(args)), *kwargs.items()]
    slots = [Slot(name, f"v{position}", value) for position, (name, value) in enumerate(named)]
    lines = [f"[{', '.join(slot.variable for slot in slots[: len(args)])}] = args"]
    return slots, lines + [f"{slot.variable} = kwargs[{slot.name!r}]" for slot in slots[len(args) :]]
