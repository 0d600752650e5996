"""The backends for `@tilelang.jit`: a factory in its lazy style, and a function of tensors in its eager style."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tilelang
from tilelang.jit import JITImpl

from autotune.backends.factory import FactoryBackend
from autotune.backends.function import FunctionBackend, Opaque
from autotune.core.bytecode import names_in_source
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.protocols import Backend, Identity
from autotune.core.toolchains import Describer, Pickler, Reduction, Toolchain


class _TileLangBackend(FunctionBackend):
    @property
    def original(self) -> Any:
        return self.fn.func.orig_func

    def identity(self, call: Call) -> Identity:
        return Identity(self.device(call).name, f"tilelang {tilelang.__version__}")


class LazyBackend(_TileLangBackend, FactoryBackend):
    def _describe(self, made: Any) -> Opaque:
        program = made.prim_func
        names = [program.buffer_map[p].name if p in program.buffer_map else p.name for p in program.params]
        allocated = {index % len(names) for index in made.out_idx or ()}
        passed = tuple(str(name) for index, name in enumerate(names) if index not in allocated)
        return Opaque(made, made, passed, binary=program.script(), is_function=False)


class EagerBackend(_TileLangBackend):
    def build(self, config: Config, call: Call) -> Opaque:
        # The call would compile on the calling thread. After this, it finds the kernel in TileLang's cache.
        kernel = self.fn.compile(*call.args, **call.kwargs, **config)
        return Opaque(functools.partial(self.fn, **config), kernel, is_function=False)


class TileLangToolchain(Toolchain):
    library = "tilelang"

    def backend_for(self, kernel: Any) -> Backend | None:
        if not isinstance(kernel, JITImpl):
            return None
        return EagerBackend(kernel) if kernel.mode == "eager" or kernel.func.tensor_args else LazyBackend(kernel)

    def fingerprint(self, value: Any, describer: Describer) -> str | None:
        if not isinstance(value, JITImpl):
            return None
        options = [getattr(value, name, None) for name in ("out_idx", "pass_configs", "compile_flags")]
        return describer.describe((value.func.orig_func, str(value.target), value.execution_backend, *options))

    def reduce(self, value: Any, pickler: Pickler) -> Reduction | None:
        """TileLang's objects cannot be pickled, so the worker decorates the original function again."""
        if isinstance(value, JITImpl):
            options = inspect.signature(tilelang.jit).parameters.keys() - {"func"}
            decorator = functools.partial(tilelang.jit, **{name: getattr(value, name) for name in options})
            fn = value.func.orig_func
        elif type(value).__name__ == "Macro" and type(value).__module__.startswith("tilelang."):
            fn, decorator = value.orig_func, tilelang.language.macro
        else:
            return None
        return _decorate, (decorator, fn, pickler.globals_of(fn, sorted(names_in_source(fn))))


def _decorate(decorator: Callable[[Any], Any], fn: Any, its_globals: object) -> Any:
    return decorator(fn)
