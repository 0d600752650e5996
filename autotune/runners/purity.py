"""Recognises a function that has nowhere to keep what it computes, other than its arrays and its result."""

import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from autotune.core import toolchains
from autotune.core.bytecode import changed_names, global_names, has_while_loop, imports
from autotune.core.fingerprint import closure_of

_CONSTANTS = type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device, torch.Size
_ARRAYS = torch.Tensor, torch.nn.Parameter, np.ndarray
_MATHEMATICS = "math", "numpy", "torch", "triton"
_EFFECTS = {"__import__", "eval", "exec", "globals", "open", "print", "setattr", "vars"}  # Among the builtins.


def is_pure(run: Any, arguments: Iterable[Any]) -> bool:
    """Whether a call leads only to its arrays, to constants, to mathematics and to functions of the same kind.

    A `while` loop rules it out too, since it might never end on other data.
    """
    pending, seen = [run, *(each for each in _flat(arguments) if type(each) not in _ARRAYS)], set()
    while pending:
        if isinstance(value := pending.pop(), functools.partial):
            pending += _flat([value.func, *value.args, *value.keywords.values()])
        elif _is_stateless(value) or id(value) in seen:
            continue
        elif isinstance(value, types.FunctionType) and not _has_effects(value.__code__):
            seen.add(id(value))
            named = map(value.__globals__.get, global_names(value.__code__))
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
            pending += _flat([*named, *closure_of(value).values(), *defaults])
        else:
            return False
    return True


def _flat(values: Iterable[Any]) -> list[Any]:
    """The values, with tuples unpacked. A list or a dict could keep something."""
    return [each for value in values for each in (_flat(value) if type(value) is tuple else [value])]


def _is_stateless(value: Any) -> bool:
    if type(value) in _CONSTANTS or isinstance(value, (np.number, np.dtype, np.ufunc)):
        return True
    if isinstance(value, types.ModuleType):
        return _is_mathematics(value.__name__)
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)):
        defined_in = getattr(value, "__globals__", {}).get("__name__", value.__module__)  # A wrapper has two modules.
        return _is_mathematics(value.__module__) and _is_mathematics(defined_in)
    return toolchains.is_device_function(value)


def _is_mathematics(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _MATHEMATICS


def _has_effects(code: types.CodeType) -> bool:
    return bool(changed_names(code) or _EFFECTS & {*global_names(code)} or any(imports(code)) or has_while_loop(code))
