"""Finds the state that a function reaches through globals, closures, classes and modules."""

import functools
import random
import sys
import types
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autotune.core.bytecode import changed_names, nested, used_names
from autotune.core.fingerprint import closure_of, is_library, own_package_of

_HOLDERS = list, tuple, deque, dict, types.SimpleNamespace, random.Random
_METHODS = types.MethodType, types.BuiltinMethodType, classmethod, staticmethod
_THREADS = {"Thread", "ThreadPool", "ThreadPoolExecutor"}


@dataclass
class OuterState:
    values: list[Any] = field(default_factory=list)  # The data that the code names.
    variables: list[MutableMapping[str, Any]] = field(default_factory=list)  # The names and attributes that it assigns.
    uses_threads: bool = False  # Torch does not show us their operations.


def outer_state(run: Any, objects: Collection[Any]) -> OuterState:
    """The state of a callable, and of the functions that it names, other than those of libraries.

    `objects` are those that its arguments refer to. It may reach their classes' attributes and methods through them.
    """
    state, pending, seen, own_package = OuterState(), [run], {}, own_package_of(run)
    classes = _own_classes(objects, own_package)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, _METHODS):
            pending += [getattr(value, name, None) for name in ("__func__", "__self__")]
        elif callable(value) and not (isinstance(value, torch.nn.Module) or _is_namespace(type(value), own_package)):
            pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))
            if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__"), own_package):
                named = list(map(_scope(value).get, sorted(used_names(value.__code__))))  # Not a log that it adds to.
                classes |= _own_classes(named, own_package)
                members = [_Members(each, value.__code__) for each in named if _is_namespace(each, own_package)]
                members += filter(None, (_Members(each, value.__code__) for each in classes))
                state.variables.extend([_Variables(value), *members])
                pending += [*named, *(member for each in members for member in each.values())]
                pending += [vars(each).get(name) for each in classes for name in ("__call__", "forward")]
                pending += _random_functions(named, value.__code__)
                state.uses_threads |= any(_THREADS.intersection(code.co_names) for code in nested(value.__code__))
        # A logger, a lock or a thread leads to much of the process, and to no state of a model.
        elif isinstance(value, _HOLDERS) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
            state.values.append(value)
            classes |= _own_classes([value], own_package)
    state.uses_threads |= any(isinstance(each, Executor) for each in (*objects, *seen.values()))
    return state


def _own_classes(values: Iterable[Any], own_package: str) -> dict[type, None]:
    classes = (base for kind in dict.fromkeys(map(type, values)) for base in kind.__mro__)
    return dict.fromkeys(each for each in classes if _is_namespace(each, own_package))


def _random_functions(named: Iterable[Any], code: types.CodeType) -> Iterator[Any]:
    """The functions such as `np.random.rand` that some code calls. Each is a method of a global generator."""
    for module in named:
        if module is np or module is np.random or module is random:
            yield from _Members(np.random if module is np else module, code).values()


def _is_namespace(value: object, own_package: str) -> bool:
    """Whether a value is one of the program's own classes or modules."""
    if isinstance(value, type):
        return not is_library(value.__module__, own_package)
    return type(value) is types.ModuleType and not is_library(value.__name__, own_package)


def _scope(fn: types.FunctionType) -> Mapping[str, Any]:
    return ChainMap(closure_of(fn), fn.__globals__)


class _Names(MutableMapping[str, Any]):
    """Some of the names in a scope."""

    def __init__(self, names: Collection[str], scope: Callable[[], Mapping[str, Any]]) -> None:
        self._names, self._scope = names, scope

    def __iter__(self) -> Iterator[str]:
        return filter(self._scope().__contains__, self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return self._scope()[name]


class _Variables(_Names):
    def __init__(self, fn: types.FunctionType) -> None:
        super().__init__(changed_names(fn.__code__), lambda: _scope(fn))
        self._globals = fn.__globals__
        self._cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))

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


class _Members(_Names):
    """The attributes of a class or a module that some code names."""

    def __init__(self, owner: Any, code: types.CodeType) -> None:
        names = {name for inner in nested(code) for name in inner.co_names if not name.startswith("__")}
        super().__init__(sorted(names), lambda: vars(owner))
        self._owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        if vars(self._owner).get(name, self) is not value:  # An enum refuses even the value that it has.
            setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)
