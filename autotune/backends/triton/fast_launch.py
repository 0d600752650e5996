"""Launches a binary that Triton has already chosen, without the work that Triton repeats on every call.

This module knows the launcher's calling convention in Triton 3.6 to 3.9. Other releases take the public path.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
from triton import knobs
from triton._C import libtriton
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from autotune.backends.triton.interception import has_tritons_run
from autotune.core.codegen import SCALARS, CodeBuilder, Handler, Slot, unpack

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


def supports(jit: Any) -> bool:
    """Whether `jit.run` is Triton's own method, in a release that this module knows."""
    if not (3, 6) <= VERSION <= (3, 9) or not isinstance(jit, JITFunction):
        return False
    return has_tritons_run(jit) and all(p._param.kind is not p._param.VAR_POSITIONAL for p in jit.params)


def binary_guards(
    jit: Any, compiler: Any, slots: Sequence[Slot], code: CodeBuilder, exact: Collection[str] = ()
) -> Iterator[str]:
    """Expressions that are equal for two calls only if both get one binary. `exact` lists the existing guards."""
    runtime_parameters = {parameter.name for parameter in jit.params if not parameter.is_constexpr}
    for name, variable, value in slots:
        if name not in jit.arg_names:  # A compiler option.
            yield variable if isinstance(value, SCALARS) else f"repr({variable})"
        elif name not in runtime_parameters:
            yield variable
        elif type(value) is int and (variable in exact or not code.varied):
            yield variable  # Finer than Triton's rule, and quicker for as long as there are few values.
        elif isinstance(value, torch.Tensor) and compiler.supports_native_tensor_specialization:
            # This backend specialises only on dtype and alignment. AMD's has more rules, and is asked each time.
            yield f"{variable}.dtype"
            yield f"not {variable}.data_ptr() & 15"
        elif type(value) not in (bool, float, type(None)):
            specialise = code.constant(libtriton.native_specialize_impl)
            yield f"{specialise}({code.constant(compiler)}, {variable}, False, True, True)"


def direct_launch(
    jit: Any,
    kernel: Any,
    call: tuple[Sequence[Any], Mapping[str, Any]],
    config: Mapping[str, Any],
    public: Handler,
    exact: Collection[str],
    first: Callable[[CodeBuilder], Sequence[str]] = lambda code: (),
) -> Handler:
    """A handler for calls like `call`. It defers to `public` whenever Triton has more to do than launch."""
    runtime = knobs.runtime
    if not supports(jit):  # Its `run` has been replaced since.
        return public
    if kernel is None or runtime.debug or runtime.add_stages_inspection_hook or knobs.compilation.instrumentation_mode:
        return public
    code, active = CodeBuilder(), driver.active
    device = active.get_current_device()
    slots, lines = unpack(*call, jit.arg_names.__getitem__)
    slots = [slot for slot in slots if slot.name not in config]  # A config replaces the call's own values.
    variables = {slot.name: slot.variable for slot in slots}
    fixed = {p.name: config.get(p.name, p.default) for p in jit.params}
    arguments = "".join(f"{variables.get(name) or code.constant(value)}, " for name, value in fixed.items())

    # Copying a dict and filling in what varies is several times quicker than building one.
    constant = {slot.name for slot in slots if slot.variable in exact and type(slot.value) is int}
    fixed |= {slot.name: slot.value for slot in slots if slot.name in constant and slot.name in fixed}
    fills = [f" meta[{name!r}] = {variables[name]}" for name in fixed if name in variables and name not in constant]
    where = "grid[0], grid[1] if size > 1 else 1, grid[2] if size > 2 else 1"
    stream = f"{code.constant(active)}.get_current_stream({code.constant(device)})"
    body = [
        *first(code),
        f"if {' or '.join(_reasons_to_defer(jit, device, code))}:",
        f" return {code.constant(public)}(grid, args, kwargs)",
        *lines,
        "if callable(grid):",
        f" meta = {code.constant(fixed)}.copy()",
        *fills,
        " grid = grid(meta)",
        "size = len(grid)",
        _launcher_call(kernel, f"{where}, {stream}", arguments, code),
        f"return {code.constant(kernel)}",
    ]
    handler: Handler = code.function("grid, args, kwargs", body)
    return handler


def _reasons_to_defer(jit: Any, device: int, code: CodeBuilder) -> Iterator[str]:
    """Expressions that are true if anything but the arguments has changed what `JITFunction.run` would do."""
    runtime, function = code.constant(knobs.runtime), code.constant(jit)
    yield f"{runtime}.debug or {runtime}.add_stages_inspection_hook"
    yield f"{code.constant(knobs.compilation)}.instrumentation_mode"
    yield f"{function}.run != {code.constant(jit.run)}"
    yield f"{function}.pre_run_hooks or {function}.debug is not {code.constant(jit.debug)}"
    for name in "launch_enter_hook", "launch_exit_hook":  # Each is a chain of hooks, unless it was replaced.
        chain = getattr(type(knobs.runtime), name)
        idle = code.constant(None if getattr(knobs.runtime, name) is None else chain)
        yield f"{runtime}.{name} is not {idle} or {code.constant(chain)}.calls"
    # Clearing these is how a program asks Triton to compile again.
    caches = jit.device_caches[device]
    yield f"{function}.device_caches.get({code.constant(device)}) is not {code.constant(caches)}"
    yield f"not {code.constant(caches[0])}"
    for (name, _), (_, scope) in jit.used_global_vals.items():
        yield f"{code.constant(scope)}.get({name!r}) is not {code.constant(scope.get(name))}"


def _launcher_call(kernel: Any, where: str, arguments: str, code: CodeBuilder) -> str:
    launcher = kernel.run
    start, metadata = f"{where}, {code.constant(kernel.function)}", code.constant(kernel.packed_metadata)
    no_hooks, no_scratch = "None, None, None", "None, None"
    is_cuda = f"{type(launcher).__module__}.{type(launcher).__name__}" == "triton.backends.nvidia.driver.CudaLauncher"
    if not is_cuda or launcher.global_scratch_size or launcher.profile_scratch_size:
        return f"{code.constant(launcher)}({start}, {metadata}, {no_hooks}, {arguments})"
    # With no scratch memory to allocate, NVIDIA's launcher only hands on to its C function.
    start += f", {code.constant(launcher.launch_cooperative_grid)}, {code.constant(launcher.launch_pdl)}"
    launch = code.constant(launcher.launch)
    if VERSION == (3, 6):
        return f"{launch}({start}, {no_scratch}, {metadata}, {no_hooks}, {arguments})"
    layout = f"{code.constant(launcher.arg_annotations)}, {code.constant(launcher.kernel_signature)}"
    return f"{launch}({start}, {metadata}, {no_hooks}, {no_scratch}, {layout}, ({arguments}))"
