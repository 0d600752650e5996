"""A kernel's inputs: running a config on altered copies of them, and whether they let a check fail at all."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autotune.core.call import copy_descriptor, is_descriptor
from autotune.core.faults import ConfigFailed
from autotune.runners.checks.outputs import Outputs
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.poison import can_poison
from profiler.probes import Probe, ProbeFailed, Results, is_data
from profiler.tensors import (
    arrays_in,
    bits,
    blocks,
    holds_arrays,
    is_constant,
    leaves_in,
    map_arrays,
    memory_of,
    objects_in,
    same_bits,
    shares_memory,
    span,
    to_host,
)
from profiler.tolerance import is_blank

_MOST_PROBED, _LARGEST_STORAGE_BYTES, _PROBING_SECONDS = 4, 1 << 30, 60.0
_MARGIN_BYTES = 4 << 20  # A missing mask that is harmless in the caller's memory must not crash after our copy.
_MOST_MOVED = 32  # Each is copied, with its margin.
_MOST_LENGTHS = 256  # An integer tensor of more elements is not taken for a list of lengths.


class Inputs:
    """The arguments that a config may read. `read_outputs(loaded, result)` gives the outputs of a launch."""

    def __init__(
        self,
        launcher: TrialLauncher,
        outputs: Outputs,
        loaded: LoadedConfig,
        read_outputs: Callable[[LoadedConfig, Any], Results],
    ) -> None:
        self._launcher, self._outputs, self._loaded, self._read_outputs = launcher, outputs, loaded, read_outputs
        named, reads = loaded.call.named, loaded.compiled.reads
        written = [named[name] for name in outputs.written]
        self._copies: dict[str, _Copy] = {}
        self._fills_margins = False
        self._seconds = 0.0
        read = [name for name in named if reads is None or name in reads]
        self._members = {label: (name, array) for name in read for label, array in _labelled(name, named[name]).items()}
        memory = {label: memory_of(array) for label, (_, array) in self._members.items()}
        self.tensors = {label: views[0] for label, views in memory.items() if len(views) == 1}
        self._empty = [name for name, value in named.items() if isinstance(value, torch.Tensor) and not value.numel()]
        unwritten = {name for name in read if not shares_memory(named[name], written)}
        self.read_only = {label: view for label, view in self.tensors.items() if self._members[label][0] in unwritten}

    @functools.cached_property
    def lengths(self) -> set[int]:
        """The integers in the call, also in small tensors."""
        return self._integers(_MOST_LENGTHS)

    @functools.cached_property
    def dimensions(self) -> set[int]:
        return {size for view in memory_of(self._loaded.call.named) for size in view.shape}

    @property
    def sizes(self) -> set[int]:
        """The integer arguments, also as tensors of one element, and the tensors' dimensions."""
        return {size for size in self._integers(1) | self.dimensions if size > 1}

    def _integers(self, most: int) -> set[int]:
        """Those among the arguments, and in tensors of at most this many elements."""
        tensors = (tensor for tensor in self.read_only.values() if tensor.dtype in (torch.int32, torch.int64))
        values = leaves_in([self._loaded.call.named, *(each.tolist() for each in tensors if each.numel() <= most)])
        return {value for value in values if type(value) is int}

    def _alterable(self, configs: Sequence[LoadedConfig]) -> Iterator[tuple[str, torch.Tensor]]:
        """The inputs that may be altered, largest first, with their values."""
        if not self._launcher.offloader.on_host and all(loaded.is_contained for loaded in configs):
            data = [name for name, tensor in self.tensors.items() if is_data(tensor)]
            yield from self._originals(data)
            is_all_integers = self.read_only.keys().isdisjoint(data) and not any(self._originals(data))
            if is_all_integers and all(map(_checks_its_indices, configs)):
                yield from self._originals(n for n, each in self.read_only.items() if each.numel() > _MOST_LENGTHS)

    def _originals(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        names = [name for name in names if self._is_replaceable(name) and can_poison(self.tensors[name])]
        for name in sorted(names, key=lambda name: -self.tensors[name].numel()):
            if (values := self._original(name)) is not None:
                yield name, values

    def probes(self, configs: Sequence[LoadedConfig]) -> list[Probe]:
        return [Probe(*each) for each in itertools.islice(self._alterable(configs), _MOST_PROBED)]

    def movable(self, configs: Sequence[LoadedConfig]) -> dict[str, torch.Tensor]:
        """The inputs that may be reordered. Masks may be too, if no other integers could be positions within them."""
        alterable = dict(self._alterable(configs)) if len(self.tensors) <= _MOST_MOVED else {}
        integers = {n: each for n, each in self.tensors.items() if not (is_data(each) or n in self._outputs.poisoner)}
        masks = (n in self.read_only and self._is_replaceable(n) and _is_mask(each) for n, each in integers.items())
        return alterable | integers if alterable and all(masks) else alterable

    @contextlib.contextmanager
    def filling_margins(self) -> Iterator[None]:
        """In the `with` block, each input's greatest value follows its copy in memory."""
        self._fills_margins = True
        try:
            yield
        finally:
            self._fills_margins = False
            for each in self._copies.values():
                each.restore_margin()

    def run(self, loaded: LoadedConfig, values: Results) -> Results:
        """Launch a config with other values for some inputs. A read-only input is replaced, and never written."""
        if not values:
            return self._read_outputs(loaded, self._launcher.run(loaded, self._outputs.poisoner.apply))
        if self._seconds > _PROBING_SECONDS:
            raise ProbeFailed
        in_place, started = values.keys() - self.read_only, time.monotonic()
        self._copies |= {name: _Copy(self.tensors[name]) for name in values.keys() - in_place - self._copies.keys()}
        copies = {id(self._members[name][1]): self._copies[name].view for name in values.keys() - in_place}
        call = loaded.call.map(functools.partial(_with_copies, copies))

        def prepare() -> None:  # After the snapshot is restored, which covers the copies too if there is a hook.
            self._outputs.poisoner.apply()
            for name, each in values.items():
                (self.tensors[name] if name in in_place else self._copies[name].view).copy_(each)
                if self._fills_margins and name not in in_place:
                    self._copies[name].margin.fill_(Probe(name, each).range[1])

        try:
            result = self._launcher.run(dataclasses.replace(loaded, call=call), prepare)
        except ConfigFailed:
            raise ProbeFailed from None
        results = dict(self._read_outputs(loaded, result))
        self._seconds += time.monotonic() - started
        for name in in_place & results.keys():  # An element that was left alone does not depend on itself.
            results[name] = (out := bits(results[name])).where(out != bits(values[name]), 0).view(values[name].dtype)
        return results

    def why_no_check(self, winner: LoadedConfig, outputs: Collection[torch.Tensor]) -> str | None:
        """Why a wrong config could have given the winner's outputs on these inputs, or None."""
        has_no_values = all(map(is_blank, outputs))
        is_uniform = all(is_constant(out) and out.numel() > 1 for out in outputs)
        self._launcher.reset(winner)
        data = {name: tensor for name, tensor in (self.read_only or self.tensors).items() if is_data(tensor)}
        blank = [name for name, tensor in data.items() if is_blank(self._launcher.offloader.beside_copies(tensor))]
        if not outputs and self._empty:
            return f"{self._empty[0]} is empty"
        if has_no_values and outputs and holds_arrays(objects_in(list(winner.call.named.values()))):
            return "the outputs hold only zeros or NaN"
        for name, tensor in self.read_only.items() if outputs and all(map(_repeats_a_row, outputs)) else ():
            if not is_data(tensor) and tensor.numel() > 1 and _holds_placeholder(tensor):  # A mask, or token ids.
                return f"{name} holds only one value, and all rows of each output are the same"
        if not blank or not (self.read_only or (is_uniform and self._reads(winner, blank[0]))):
            return None
        # The first input is the activations, unless it is broadcast like a bias. Zeros in a bias are no matter.
        first, rank = next(iter(data)), min((out.squeeze().ndim for out in outputs), default=0)
        is_main = blank[0] == first and data[first].squeeze().ndim >= rank
        if is_main or len(blank) == len(data) or self._hides_any(winner, data, if_unknown=blank[0] == first):
            return f"{blank[0]} holds only zeros or NaN"
        return None

    def _hides_any(self, loaded: LoadedConfig, names: Collection[str], *, if_unknown: bool) -> bool:
        """Whether the outputs do not depend on one of these inputs, as when it is multiplied by zeros."""
        with contextlib.suppress(ProbeFailed):
            if probes := [probe for probe in self.probes([loaded]) if probe.name in names]:
                return not all(probe.is_used_by(functools.partial(self.run, loaded)) for probe in probes)
        return if_unknown

    def _reads(self, loaded: LoadedConfig, name: str) -> bool:
        """Whether a config is seen to read an argument that it also writes, and that holds zeros."""
        if loaded.compiled.reads is not None or not loaded.is_contained:
            return loaded.compiled.reads is not None
        plain = {label: result.clone() for label, result in self.run(loaded, {}).items()}
        with contextlib.suppress(ConfigFailed):
            results = self._read_outputs(loaded, self._launcher.run(loaded, lambda: self.tensors[name].fill_(1)))
            return not all(label in results and same_bits(results[label], plain[label]) for label in plain)
        return True

    def placeholders(self) -> tuple[str, ...]:
        """The inputs whose values look like those of a warm-up call."""
        self._launcher.reset(self._loaded)
        named = with_members(self._loaded.call.named)
        floats = [name for name, tensor in self.tensors.items() if tensor.is_floating_point()]
        names = [
            *(self.read_only or floats),
            *self._empty,
            *(name for name, value in named.items() if type(value) is int),
        ]
        return tuple(name for name in names if is_placeholder(named[name]))

    def _is_replaceable(self, name: str) -> bool:
        tensor, call, (argument, value) = self.tensors[name], self._loaded.call, self._members[name]
        if name not in self.read_only:
            output = self._output_tensors.get(name)
            return output is not None and shares_memory(output, tensor) and name not in self._outputs.poisoner
        twin = _like(value, tensor)  # Its view in torch may be of its bytes, or be flipped.
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter, np.ndarray) and value.dtype == twin.dtype
        is_plain &= getattr(value, "strides", None) == getattr(twin, "strides", None)
        is_passed = (call.factory is None or argument not in call.factory.named) and self._is_reachable(name)
        return is_plain and is_passed and tensor.untyped_storage().nbytes() <= _LARGEST_STORAGE_BYTES

    def _is_reachable(self, name: str) -> bool:
        """Whether we can build the argument again with another tensor in this one's place."""
        argument, array = self._members[name]
        rebuilt = self._loaded.call.map(functools.partial(_with_copies, {id(array): self.tensors[name][...]}))
        return not any(each is array for each in arrays_in(rebuilt.named[argument]))

    @functools.cached_property
    def _output_tensors(self) -> dict[str, torch.Tensor]:
        return self._outputs.tensors(self._loaded, self._outputs.names(self._loaded))

    def _original(self, name: str) -> torch.Tensor | None:
        """An input's values, if they span a range."""
        tensor = self.tensors[name]
        values = tensor if name in self.read_only else self._launcher.snapshot.original(tensor)
        return values if values is not None and Probe(name, values).has_range() else None


class _Copy:
    """A copy of an input's whole storage, since a kernel may read outside the view. Zeros follow it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        padded = whole.new_zeros(len(whole) + _MARGIN_BYTES // whole.itemsize)
        padded[: len(whole)] = whole
        end = span(tensor)[1] // whole.itemsize
        self.view = padded.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self.margin, self._after = padded[end:], whole[end:]

    def restore_margin(self) -> None:
        self.margin.zero_()[: len(self._after)] = self._after


def with_members(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments. One that holds several arrays also gives each of them, as `name[0]` and so on."""
    named: dict[str, Any] = {}
    for name, value in arguments.items():
        named |= _labelled(name, value) | {name: value}
    return named


def _labelled(name: str, value: Any) -> dict[str, Any]:
    """The arrays in an argument."""
    arrays = list(arrays_in(value))
    return {f"{name}[{index}]" if len(arrays) > 1 else name: array for index, array in enumerate(arrays)}


def is_placeholder(value: Any) -> bool:
    """Whether an argument is blank, or all one float, or all one integer of 0 or less, as in a warm-up."""
    if type(value) is int:
        return value <= 0
    return all(map(_holds_placeholder, memory_of(value)))


def is_time_to_look(call_number: int) -> bool:
    """Looking at a tensor waits for the device. So it is done on the first 16 calls, and then 8 times a doubling."""
    return 16 * (call_number & -call_number) > call_number


def _holds_placeholder(tensor: torch.Tensor) -> bool:
    if is_constant(tensor):
        return tensor.is_floating_point() or float(tensor[(0,) * tensor.ndim].item()) <= 0
    # On the host, since the device may be full. Real data shows in the first elements.
    return all(is_blank(to_host(part)) for part in (tensor[next(blocks(tensor.shape, 4096))], tensor))


def _repeats_a_row(tensor: torch.Tensor) -> bool:
    tensor = tensor.squeeze()
    first_row = tensor[(0,) * max(1, tensor.ndim - 1)] if tensor.numel() > 1 else None
    return first_row is not None and same_bits(tensor, first_row.expand(tensor.shape))


def _checks_its_indices(loaded: LoadedConfig) -> bool:
    """Whether a bad index would raise an error, as it does in NumPy and in torch's operators for the CPU."""
    is_eager = loaded.compiled.is_function and not (loaded.launches_kernels or loaded.uses_torch_compile)
    may_use_gpu = torch.cuda.is_initialized() or not all(view.is_cpu for view in memory_of(loaded.call.named))
    return is_eager and not may_use_gpu


def _is_mask(tensor: torch.Tensor) -> bool:
    return can_poison(tensor) and torch.equal(values := tensor.double(), values.square())


def _like(array: Any, tensor: torch.Tensor) -> Any:
    return tensor.numpy() if isinstance(array, np.ndarray) else tensor


def _with_copies(copies: Mapping[int, torch.Tensor], argument: Any) -> Any:
    """An argument with other tensors in place of those that have these ids."""
    if not any(id(array) in copies for array in arrays_in(argument)):
        return argument
    replace = functools.partial(map_arrays, lambda each: _like(each, copies[id(each)]) if id(each) in copies else each)
    if is_descriptor(argument):
        (rebuilt := copy_descriptor(argument)).base = replace(argument.base)
    elif dataclasses.is_dataclass(argument):
        rebuilt = copy.copy(argument)
        for field in (each for each in dataclasses.fields(argument) if hasattr(argument, each.name)):
            object.__setattr__(rebuilt, field.name, replace(getattr(argument, field.name)))  # Even if it is frozen.
    else:
        rebuilt = replace(argument)
    return rebuilt
