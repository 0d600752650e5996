"""Decides whether torch may launch the winner from its own generated code, using data-free samples of the arguments."""

import copy
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table

from autotune.base import log, settings
from autotune.core.call import Call, is_descriptor
from autotune.core.hollow import Hollow
from autotune.tuning.policy import default_policy

_KEPT_BY_INDUCTOR = {"num_warps", "num_stages"}
_USUAL = {"num_ctas": 1}  # And None for any other option.


def winner_to_inline(kernel: Any, traced: Call, sample: Call) -> Any:
    """The winner as a `triton.Config`, if it holds for every call of this graph and torch would launch it as we do."""
    if settings.recording():  # A launch that torch makes itself could not be counted.
        return None
    if "run" in vars(kernel) or not all(_is_static(kernel, name, value) for name, value in traced.named.items()):
        return None
    try:
        selection, built = kernel._resolve(sample, policy := default_policy(), may_measure=False)
        # A fallback of the mode "cached" or "off" must not stay in the graph after the mode ends.
        is_lasting = selection.cacheable and not selection.recheck_on
        is_final = is_lasting and (selection.report.source != "fallback" or policy.measures)
        is_launchable = is_final and _is_plain(built, sample) and _torch_can_run_its_heuristics(built, sample)
        if is_launchable and _torch_keeps_its_writes(built, traced, sample):
            return kernel._announce(selection, built, sample)
    except Exception as error:  # If the real arguments are at fault too, the launch will raise it.
        log.logger.debug("%s: no winner while tracing: %s", kernel.base_fn.__name__, error)
    return None


def _is_static(kernel: Any, name: str, value: Any) -> bool:
    """Whether all that the choice of config needs from this argument is the same in every call of the graph."""
    key_builder, is_tensor = kernel.tuner.key_builder, isinstance(value, torch.Tensor)
    if is_descriptor(value) or (is_tensor and key_builder.watches(name)):  # No guard holds its alignment.
        return False
    # torch needs a heuristic's value to be a constant.
    matters = kernel.tuner.spec.backend.heuristics or key_builder.depends_on_size_of(name, is_tensor=is_tensor)
    return not (matters and is_symbolic(value))


def _is_plain(built: Any, sample: Call) -> bool:
    """Whether torch can do this launch. It refuses hooks, wrappers and tuples, and drops defaults and options."""
    backend, parameters = built.backend, built.backend.jit.arg_names
    computed, keywords = {name for name, _ in backend.heuristics}, {**sample.kwargs, **built.config}
    options = {name for name, value in keywords.items() if name not in parameters and value != _USUAL.get(name)}
    return (
        backend.target is backend.jit
        and not built.config.pre_hook
        and not any(isinstance(value, tuple) for value in sample.named.values())
        and options <= _KEPT_BY_INDUCTOR
        and computed.issubset(parameters)
        and {*keywords, *computed}.issuperset(parameters[len(sample.args) :])
    )


def _torch_can_run_its_heuristics(built: Any, sample: Call) -> bool:
    """Whether the heuristics work on what torch gives them, which has no options, addresses or data."""
    parameters, blind = built.backend.jit.arg_names, sample.map(without_address)
    keywords = {name: value for name, value in {**blind.kwargs, **built.config}.items() if name in parameters}
    try:
        built.backend.complete(blind.grid, blind.args, keywords)
    except Exception:
        return False
    return True


def _torch_keeps_its_writes(built: Any, traced: Call, sample: Call) -> bool:
    """Whether torch sees each write. It may copy arguments apart from their aliases, and misses descriptor atomics."""
    if built.writes is None or aliases_of(built.writes, traced.named):
        return False
    jit, table = built.backend.jit, kernel_side_table
    keywords = built.backend.complete(sample.grid, sample.args, {**sample.kwargs, **built.config})
    arguments = {name: value for name, value in {**sample.named, **keywords}.items() if name in jit.arg_names}
    seen = get_mutated_tensors(table.add_kernel(jit), table.add_constant_args({}), arguments, {})
    return set(seen).issuperset(built.writes)


_GUESSED_SIZE = 1024  # For a size that depends on data.


class _Unaddressed(Hollow):
    def data_ptr(self) -> NoReturn:
        raise RuntimeError("a traced tensor has no address")


def without_address(sample: Any) -> Any:
    """A sample whose `data_ptr` raises. An ordinary sample's address is 0, so that the compiler sees it as aligned."""
    if not isinstance(sample, Hollow):
        return sample
    return _Unaddressed.like(sample, sample.place, 0)


def is_symbolic(value: Any) -> bool:
    tensor = value.base if is_descriptor(value) else value
    sizes = (*tensor.shape, *tensor.stride()) if isinstance(tensor, torch.Tensor) else (value,)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def aliases_of(names: Collection[str], arguments: Mapping[str, Any]) -> set[str]:
    """The arguments that torch knows to be views of the same base as an argument in `names`.

    Other arguments that share memory are left out: torch would copy each, and write one copy back over another.
    """
    values = {name: value.base if is_descriptor(value) else value for name, value in arguments.items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    bases = {name: tensor if tensor._base is None else tensor._base for name, tensor in tensors.items()}
    return {other for name, other in itertools.permutations(bases, 2) if name in names and bases[name] is bases[other]}


def sample_of(value: Any) -> Any:
    """A data-free stand-in for a traced argument, with the sizes of the current call. Reading it adds no guard."""
    if isinstance(value, torch.SymInt):
        return _GUESSED_SIZE if value.node.hint is None else int(value.node.hint)
    if isinstance(value, torch.Tensor):
        shape, strides = [sample_of(size) for size in value.shape], [sample_of(step) for step in value.stride()]
        return Hollow.like(torch.empty_strided(shape, strides, dtype=value.dtype, device="meta"), value.device, 0)
    if is_descriptor(value):
        value, base = copy.copy(value), sample_of(value.base)
        value.base, value.shape, value.strides = base, base.shape, base.stride()
    return value
