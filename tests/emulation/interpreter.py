"""Triton's interpreter, made to run a kernel of a process that also compiles, on memory that it may not overstep."""

import ast
import dataclasses
import functools
import itertools
import threading
import time
import types

import numpy as np
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic
from triton.runtime.jit import JITCallable, JITFunction

from tests.emulation import driver, libdevice, narrow_floats

# Interpreting replaces parts of `triton.language` for the whole process, so the compiler's front end has to wait.
_language = threading.RLock()
_functions = {}


class IllegalAccess(Exception):
    pass


def install():
    ASTSource.make_ir = _locked(ASTSource.make_ir)
    JITCallable.cache_key = property(_locked(JITCallable.cache_key.fget))
    precisions = "tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"  # The compiler's. All are computed as ieee.
    interpreter_builder.options = dataclasses.replace(
        interpreter_builder.options, allowed_dot_input_precisions=precisions, sanitize_overflow=False
    )
    narrow_floats.install()


def run(kernel, grid, device, make_arguments):
    """Run every program of the grid."""
    with _language, np.errstate(all="ignore"):
        scope = triton_interpreter._LangPatchScope()
        try:
            for replacement in _language_replacements():
                scope.set_attr(*replacement)
            scope.set_attr(triton_interpreter, "_interpreter", _CheckedMemory(device))
            function, arguments = _as_python(kernel), make_arguments()
            interpreter_builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                interpreter_builder.set_grid_idx(*index)
                function(*arguments)
        finally:
            scope.restore()


def _locked(function):
    @functools.wraps(function)
    def locked(*args, **kwargs):
        with _language:
            return function(*args, **kwargs)

    return locked


@functools.cache
def _language_replacements():
    """Each (owner, name, value) to set. Triton would take milliseconds to find its own again at every launch."""
    scope = triton_interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    replacements = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return [
        *replacements,
        *libdevice.replacements(),
        (JITFunction, "__call__", lambda kernel, *args, **kwargs: _as_python(kernel)(*args, **kwargs)),
        (tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item())),  # Triton 3.6's fails under NumPy 2.4.
        (tl.extra.cuda, "globaltimer", _host_nanoseconds),
    ]


def _host_nanoseconds():
    return tl.tensor(TensorHandle(np.array([time.monotonic_ns()]), tl.int64), tl.int64)


def _as_python(kernel):
    """The function that the interpreter runs. It is made from the source that was compiled, which may have no file."""
    key = id(kernel), kernel.src
    if key not in _functions:
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(kernel.src)))
        scope = {name: _with_semantic(value) for name, value in kernel.get_capture_scope().items()}
        scope["interpreter_semantic"] = interpreter_semantic
        exec(compile(tree, f"<{kernel.__name__}>", "exec"), scope, defined := {})
        _functions[key] = *defined.values(), kernel  # Holding the kernel keeps its id from being reused.
    return _functions[key][0]


def _with_semantic(value):
    """A built-in that a module has under a name of its own, as in `exp = tl.exp`, is not among those replaced."""
    if isinstance(value, types.FunctionType) and value.__module__.endswith(".libdevice"):
        return libdevice.interpreted(value.__name__)
    is_builtin = isinstance(value, types.FunctionType) and tl.core.is_builtin(value)
    return functools.partial(value, _semantic=interpreter_semantic) if is_builtin else value


class _Rewriter(triton_interpreter.ASTTransformer):
    def visit_For(self, node):
        """In the compiler a loop's index is a tensor. An assignment makes it one here."""
        if isinstance(node.target, ast.Name) and "static_range" not in ast.unparse(node.iter):
            node.body[:0] = ast.parse(f"{node.target.id} = {node.target.id}").body
        return self.generic_visit(node)


class _CheckedMemory:
    """The interpreter's loads, stores and atomics, which would otherwise reach any address of the process."""

    _unchecked = triton_interpreter._interpreter

    def __init__(self, device):
        self._device = device

    def load(self, addresses, mask, *rest):
        return self._unchecked.load(self._check(addresses, mask), mask, *rest)

    def store(self, addresses, values, mask):
        return self._unchecked.store(self._check(addresses, mask), values, mask)

    def atomic_rmw(self, operation, addresses, values, mask, *rest):
        return self._unchecked.atomic_rmw(operation, self._check(addresses, mask), values, mask, *rest)

    def atomic_cas(self, addresses, *rest):
        return self._unchecked.atomic_cas(self._check(addresses, True), *rest)

    def _check(self, addresses, mask):
        used = addresses[np.broadcast_to(mask, addresses.shape).astype(bool, copy=False)]
        if not driver.can_access(self._device, used.ctypes.data, used.size):
            raise IllegalAccess
        return addresses
