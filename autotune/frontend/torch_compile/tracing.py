"""Turns a traced launch of a tuned kernel into the inlined winner, or into a call of our operator."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import autotune as tritons_autotune

from autotune.backends.triton.interception import Redirect
from autotune.core.call import Call, is_descriptor
from autotune.core.config import Config
from autotune.frontend.torch_compile import custom_op
from autotune.frontend.torch_compile.custom_op import READ, SIZES, WRITTEN, LaunchSite, Operand, tabulate
from autotune.frontend.torch_compile.inlining import aliases_of, sample_of, winner_to_inline
from autotune.frontend.torch_compile.tracers import DynamoTracer, Tracer
from autotune.runners.compile_pool import CompilePool

_ANY_GRID = (1,)


def trace_launch(
    hopifier: Any, variable: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tx: Any, *, may_inline: bool
) -> Any:
    tracer, kernel = (Tracer if tx is None else DynamoTracer)(hopifier, variable, tx), variable.kernel
    parameters = () if kernel.tuner.spec.backend.interpreted else kernel.tuner.spec.backend.jit.params
    constexprs = {parameter.name for parameter in parameters if parameter.is_constexpr}

    def settled(name: str, traced: Any) -> Any:
        stays_symbolic = name not in constexprs and isinstance(tracer.example(traced), torch.SymInt)
        return traced if stays_symbolic else tracer.pinned(traced)

    args = [settled(kernel._parameters.name_at(position), traced) for position, traced in enumerate(args)]
    kwargs = {name: settled(name, traced) for name, traced in kwargs.items()}
    examples = tuple(map(tracer.example, args)), {name: tracer.example(traced) for name, traced in kwargs.items()}
    with _disable_current_modes():
        symbolic = kernel._call(_ANY_GRID, *examples)
        sample = symbolic.map(sample_of)
        winner = winner_to_inline(kernel, symbolic, sample) if may_inline else None
    if winner is None:
        return _defer(tracer, args, kwargs, symbolic, sample)
    alone = tritons_autotune([copy.deepcopy(winner)], key=[])(kernel.fn)
    replaced = copy.copy(variable)
    hopifier.init_variable(replaced, alone, None, variable.grid)
    return hopifier.call_triton_kernel(replaced, args, kwargs, tx)


def _defer(tracer: Tracer, args: Sequence[Any], kwargs: Mapping[str, Any], symbolic: Call, sample: Call) -> Any:
    kernel = tracer.variable.kernel
    with _disable_current_modes():
        allowed = _allowed(kernel, sample)
        writes = _writes(kernel, allowed or kernel.tuner.config_set, sample)
        writes = {*writes, *aliases_of(writes, symbolic.named)}  # The aliases would otherwise keep old values.
    operands: tuple[list[Any], ...] = [], [], []
    read_only: set[str] = set()

    def record(traced: Any, name: str = "") -> Any:
        example, block_shape = tracer.example(traced), None
        if is_descriptor(example):
            traced, block_shape = tracer.tensor_of(traced), tuple(example.block_shape)
        elif not isinstance(example, (torch.Tensor, torch.SymInt)):
            return example
        group = SIZES if isinstance(example, torch.SymInt) else WRITTEN if name in writes else READ
        if group == READ:
            read_only.add(name)
        operands[group].append(traced)
        return Operand(group, len(operands[group]) - 1, block_shape)

    positional = dict(zip(kernel.arg_names, args, strict=False))
    arguments = {**kernel._parameters.defaults, **positional, **kwargs}
    configs = itertools.chain(
        kernel.tuner.config_set, allowed if kernel.tuner.config_set.pruning else (), _imposed(kernel, sample)
    )
    site = LaunchSite(
        kernel,
        [record(traced, name) for name, traced in positional.items()],
        {name: record(traced, name) for name, traced in kwargs.items()},
        tabulate(tracer, arguments, configs, kernel.tuner.spec.backend.heuristics, record),
        frozenset(read_only),
    )
    return tracer.emit(custom_op.launch, custom_op.register(site), *operands)


def _imposed(kernel: Any, sample: Call) -> list[Config]:
    """The configs that the program has pinned, or given to `override`."""
    overriding = _allowed(kernel.run.kernel, sample) if isinstance(kernel.run, Redirect) else []
    return [*map(kernel.tuner.config_set.read, kernel.pins().values()), *overriding]


def _allowed(kernel: Any, sample: Call) -> list[Config]:
    """The configs allowed for a sample call, or none if a filter needs real tensors."""
    try:
        return list(kernel.tuner.config_set.allowed(sample))
    except Exception:
        return []


def _writes(kernel: Any, configs: Iterable[Config], sample: Call) -> Collection[str]:
    """The arguments that the graph must expect to change, from the IR of a few configs. Tuning reuses those builds."""
    backend, options, known = kernel.tuner.spec.backend, kernel.tuner.spec.options, []
    backend.identity(sample)  # Creates the device's caches, which the threads would race to do.
    with CompilePool(backend.device(sample), options.workers) as pool:
        for build in [pool.submit(backend.build, config, sample) for config in _varied(configs, kernel.arg_names)]:
            with contextlib.suppress(Exception):  # Tuning will report it.
                known.append(build.result().writes)
    if not known or None in known:
        return sample.named.keys()
    return {*options.restore_value, *options.reset_to_zero, *(options.outputs or ())}.union(*known)


def _varied(configs: Iterable[Config], parameters: Collection[str]) -> Iterator[Config]:
    """A few configs that together give each parameter each of its values."""
    seen: set[object] = set()
    for config in configs:
        settings = {None, *((name, repr(value)) for name, value in config.items() if name in parameters)}
        if not settings <= seen:
            seen |= settings
            yield config
