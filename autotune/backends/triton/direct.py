"""Launch a binary that Triton has already chosen, without the work that it repeats on every call.

This file knows the launcher's calling convention in Triton 3.6 to 3.9. Other releases take the public path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
from triton import knobs
from triton._C import libtriton
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from autotune.dispatch import SCALARS, Handler, Slot, Source, unpack

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


def supports(jit: Any) -> bool:
    """Whether `jit.run` is the one that this file stands in for."""
    if not (3, 6) <= VERSION <= (3, 9) or not isinstance(jit, JITFunction):
        return False
    is_plain = getattr(jit.run, "__func__", None) is JITFunction.run
    return is_plain and all(p._param.kind is not p._param.VAR_POSITIONAL for p in jit.params)


def binary_terms(
    jit: Any, compiler: Any, slots: Sequence[Slot], source: Source, exact: Sequence[str] = ()
) -> Iterator[str]:
    """Expressions that are equal for two calls only if Triton gives both one binary. `exact` ones are known equal."""
    runtime_parameters = {parameter.name for parameter in jit.params if not parameter.is_constexpr}
    asked = []
    for name, variable, value in slots:
        if name not in jit.arg_names:  # A compiler option.
            yield variable if isinstance(value, SCALARS) else f"repr({variable})"
        elif name not in runtime_parameters:
            yield variable
        elif isinstance(value, torch.Tensor) and compiler.supports_native_tensor_specialization:
            # The backend declares that only these two matter. AMD's does not, and is asked each time.
            yield f"{variable}.dtype"
            yield f"not {variable}.data_ptr() & 15"
        elif type(value) not in (bool, float, type(None)) and not (type(value) is int and variable in exact):
            asked.append(variable)
    specialise, backend = source.constant(libtriton.native_specialize_impl), source.constant(compiler)
    yield from (f"{specialise}({backend}, {variable}, False, True, True)" for variable in asked)


def direct_launch(
    jit: Any,
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    config: Mapping[str, Any],
    public: Handler,
    first: Callable[[Source], str] | None = None,
) -> Handler:
    """A handler for calls like this one. It defers to `public` whenever Triton has more to do than launch."""
    if kernel is None or knobs.runtime.debug or knobs.compilation.instrumentation_mode or _pipeline_hook():
        return public
    source, active = Source(), driver.active
    device = active.get_current_device()
    slots, lines = unpack(args, kwargs, jit.arg_names.__getitem__)
    variables = {slot.name: slot.variable for slot in slots}
    values = {p.name: variables.get(p.name) or source.constant(config.get(p.name, p.default)) for p in jit.params}
    meta = ", ".join(f"{name!r}: {value}" for name, value in values.items())
    where = "grid[0], grid[1] if size > 1 else 1, grid[2] if size > 2 else 1"
    stream = f"{source.constant(active)}.get_current_stream({source.constant(device)})"
    return source.function(  # type: ignore[no-any-return]
        "grid, args, kwargs",
        [
            *([first(source)] if first else []),
            f"if {' or '.join(_reasons_to_defer(jit, device, source))}:",
            f" return {source.constant(public)}(grid, args, kwargs)",
            *lines,
            f"if callable(grid): grid = grid({{{meta}}})",
            "size = len(grid)",
            _launcher_call(kernel, f"{where}, {stream}", "".join(f"{value}, " for value in values.values()), source),
            f"return {source.constant(kernel)}",
        ],
    )


def _pipeline_hook() -> Any:
    return knobs.runtime.add_stages_inspection_hook


def _reasons_to_defer(jit: Any, device: int, source: Source) -> Iterator[str]:
    """All that `JITFunction.run` looks at besides the arguments."""
    runtime, function, chain = source.constant(knobs.runtime), source.constant(jit), source.constant(knobs.HookChain)
    yield f"{runtime}.debug or {runtime}.add_stages_inspection_hook"
    yield f"{source.constant(knobs.compilation)}.instrumentation_mode"
    yield f"{function}.pre_run_hooks or {function}.debug is not {source.constant(jit.debug)}"
    for hook in "launch_enter_hook", "launch_exit_hook":
        yield f"(hook.calls if type(hook := {runtime}.{hook}) is {chain} else hook is not None)"
    # Clearing these is how a program asks Triton to compile again.
    caches = jit.device_caches[device]
    yield f"{function}.device_caches.get({source.constant(device)}) is not {source.constant(caches)}"
    yield f"not {source.constant(caches[0])}"
    for (name, _), (_, scope) in jit.used_global_vals.items():
        yield f"{source.constant(scope)}.get({name!r}) is not {source.constant(scope.get(name))}"


def _launcher_call(kernel: Any, where: str, arguments: str, source: Source) -> str:
    launcher = kernel.run
    start, metadata = f"{where}, {source.constant(kernel.function)}", source.constant(kernel.packed_metadata)
    no_hooks, no_scratch = "None, None, None", "None, None"
    is_cuda = f"{type(launcher).__module__}.{type(launcher).__name__}" == "triton.backends.nvidia.driver.CudaLauncher"
    if not is_cuda or launcher.global_scratch_size or launcher.profile_scratch_size:
        return f"{source.constant(launcher)}({start}, {metadata}, {no_hooks}, {arguments})"
    # With no scratch memory to allocate, NVIDIA's launcher only hands on to its C function.
    start += f", {source.constant(launcher.launch_cooperative_grid)}, {source.constant(launcher.launch_pdl)}"
    launch = source.constant(launcher.launch)
    if VERSION == (3, 6):
        return f"{launch}({start}, {no_scratch}, {metadata}, {no_hooks}, {arguments})"
    layout = f"{source.constant(launcher.arg_annotations)}, {source.constant(launcher.kernel_signature)}"
    return f"{launch}({start}, {metadata}, {no_hooks}, {no_scratch}, {layout}, ({arguments}))"
