"""Finds the state that a function reaches through its globals and its closure, and not through an argument."""

import functools
import sys
import types
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from autotune.core.bytecode import changed_names, used_names
from autotune.core.fingerprint import closure_of, is_library, own_package_of

_HOLDERS = list, tuple, deque, dict, types.SimpleNamespace


class OuterState(NamedTuple):
    values: list[Any]  # The data that the code names.
    variables: list[MutableMapping[str, Any]]  # For each function, the globals and closure variables that it assigns.


def outer_state(run: Any) -> OuterState:
    """The state of a callable, and of the functions that it names, other than those of libraries."""
    state, pending, seen, own_package = OuterState([], []), [run], {}, own_package_of(run)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.MethodType):
            pending += [value.__func__, value.__self__]
        elif callable(value) and not isinstance(value, torch.nn.Module):
            pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))
            if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__"), own_package):
                pending += map(_scope(value).get, sorted(used_names(value.__code__)))  # What it only adds to is a log.
                state.variables.append(_Variables(value))
        # A logger, a lock or a thread leads to much of the process, and to no state of a model.
        elif isinstance(value, _HOLDERS) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
            state.values.append(value)
    return state


def _scope(fn: types.FunctionType) -> Mapping[str, Any]:
    return ChainMap(closure_of(fn), fn.__globals__)


class _Variables(MutableMapping[str, Any]):
    def __init__(self, fn: types.FunctionType) -> None:
        self._fn, self._globals, self._names = fn, fn.__globals__, changed_names(fn.__code__)
        self._cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))

    def _values(self) -> dict[str, Any]:
        scope = _scope(self._fn)
        return {name: scope[name] for name in self._names if name in scope}

    def __iter__(self) -> Iterator[str]:
        return iter(self._values())

    def __len__(self) -> int:
        return len(self._values())

    def __getitem__(self, name: str) -> Any:
        return self._values()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]
