"""`@tilelang.jit`: a factory in its lazy style, and a function of tensors in its eager style."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tilelang

from autotune.backends.factory import Built, FactoryBackend, TunedFactory
from autotune.backends.function import FunctionBackend, Opaque, TunedFunction
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.options import Options
from autotune.core.protocols import Identity
from autotune.runners.isolated.pickle_code import Reduction, names_in_source

if TYPE_CHECKING:
    from autotune.runners.isolated.pickling import WorkerPickler


def tune_tilelang(jit: Any, configs: object, options: Options) -> TunedFactory | TunedFunction:
    if jit.mode == "eager" or jit.func.tensor_args:
        return TunedFunction(EagerBackend(jit), configs, options, jit.func.orig_func)
    return TunedFactory(LazyBackend(jit), configs, options, jit.func.orig_func)


class LazyBackend(FactoryBackend):
    def identity(self, call: Call) -> Identity:
        return _with_tilelang(super().identity(call))

    def _describe(self, made: Callable[..., Any]) -> Built:
        kernel: Any = made
        program = kernel.prim_func
        names = [program.buffer_map[p].name if p in program.buffer_map else p.name for p in program.params]
        allocated = {index % len(names) for index in kernel.out_idx or ()}
        passed = tuple(str(name) for index, name in enumerate(names) if index not in allocated)
        return Built(kernel, passed, binary=program.script())


class EagerBackend(FunctionBackend):
    def identity(self, call: Call) -> Identity:
        return _with_tilelang(super().identity(call))

    def build(self, config: Config, call: Call) -> Opaque:
        jit: Any = self.fn
        # The call would compile on the calling thread; after this it finds the kernel in TileLang's cache.
        compiled = jit.compile(*call.args, **call.kwargs, **config)
        return Opaque(functools.partial(jit, **config), compiled=compiled)


def reduce_tilelang(value: Any, pickler: WorkerPickler) -> Reduction | None:
    """A worker decorates the original function again: what TileLang has made of it has no pickle."""
    kind = type(value).__name__
    if kind not in ("JITImpl", "Macro"):
        return None
    fn = value.func.orig_func if kind == "JITImpl" else value.orig_func
    variables = pickler.functions.variables(fn, sorted(names_in_source(fn)))
    if kind == "Macro":
        return _decorate, (tilelang.language.macro, fn, variables)
    options = inspect.signature(tilelang.jit).parameters.keys() - {"func"}
    return _decorate, (functools.partial(tilelang.jit, **{n: getattr(value, n) for n in options}), fn, variables)


def _decorate(decorator: Callable[[Any], Any], fn: Any, variables: object) -> Any:
    return decorator(fn)


def _with_tilelang(identity: Identity) -> Identity:
    return dataclasses.replace(identity, compiler=f"tilelang {tilelang.__version__}")
