"""All that is recorded of a call but its tensors' values, and the guards that tell two such records apart."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autotune.base.cycles import Visits
from autotune.core.call import Call, is_descriptor
from autotune.core.codegen import SCALARS, CodeBuilder, Slot
from autotune.core.fingerprint import Json, encode
from autotune.core.toolchains import is_device_function
from profiler.tensors import wraps_tensor

_ALIGNMENT = 16  # The most that a compiler specialises on.


def describe(call: Call) -> dict[str, Json]:
    layout = Layout()
    grid = "function" if callable(call.grid) else call.grid and list(map(int, call.grid))
    return {"arguments": {name: layout.of(value) for name, value in call.named.items()}, "grid": grid}


def is_plain(value: object) -> bool:
    """Whether a value is a tensor that is fully described by its strides."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided  # type: ignore[attr-defined]


class Layout:
    """Describes values as JSON. A tensor that shares a storage with an earlier one says where it lies from that."""

    def __init__(self) -> None:
        self._first_in: dict[int, tuple[int, int]] = {}  # By storage: its number, and its first tensor's address.
        self._visits = Visits()

    def of(self, value: Any) -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, SCALARS):
            return encode(value)
        if is_plain(value):
            return self._tensor(value)
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return {"array": type(value).__name__, "dtype": str(value.dtype), "shape": list(value.shape)}
        if is_descriptor(value):
            sizes = {name: list(getattr(value, name)) for name in ("shape", "strides", "block_shape")}
            return {"descriptor": self.of(value.base), **sizes}
        if wraps_tensor(value):
            return {"reinterpreted": self.of(value.base), "dtype": str(value.dtype)}
        if isinstance(value, (tuple, list, Mapping)) or dataclasses.is_dataclass(type(value)):
            return self._visits.enter(value) or self._container(value)
        is_constant = is_device_function(value) or type(value).__name__ in ("dtype", "constexpr")
        return {"object": encode(value) if is_constant else type(value).__name__}

    def _tensor(self, tensor: torch.Tensor) -> Json:
        address, count = tensor.data_ptr(), len(self._first_in)
        described = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "device": tensor.device.type,
            "alignment": address % _ALIGNMENT,
        }
        if not tensor.numel():
            return described
        storage, first = self._first_in.setdefault(tensor.untyped_storage().data_ptr(), (count, address))
        return described | {"storage": storage, "offset": address - first}

    def _container(self, value: Any) -> Json:
        try:
            if isinstance(value, (tuple, list)):
                return list(map(self.of, value))
            items = (
                value
                if isinstance(value, Mapping)
                else {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            )
            return {"fields": {str(name): self.of(item) for name, item in items.items()}}
        finally:
            self._visits.leave(value)


def with_guards(others: Iterable[str], slots: Sequence[Slot], code: CodeBuilder) -> dict[str, None]:
    """Our guards, and those of `others` that ours do not make needless."""
    ours = dict.fromkeys(_guards(slots, code))
    covered = {f"not {each}.data_ptr() & 15" for _, each, _ in slots if f"{each}.stride()" in ours}
    return dict.fromkeys(guard for guard in others if guard not in covered) | ours


def _guards(slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
    """Expressions that are equal for two calls only if `describe` is."""
    tensors = [variable for _, variable, value in slots if is_plain(value)]
    others = [variable for _, variable, value in slots if not is_plain(value) and not isinstance(value, SCALARS)]
    yield "(grid is None or callable(grid) or tuple(grid))"
    yield from (variable for _, variable, value in slots if isinstance(value, SCALARS))
    if others:
        yield f"{code.constant(_as_text)}({', '.join([*tensors, *others])})"
        return
    for each in tensors:
        yield from (f"{each}.dtype", f"{each}.shape", f"{each}.stride()", f"({each}_at := {each}.data_ptr()) & 15")
    if len(tensors) > 1:  # Asking for a storage is slow, so its address is worked out.
        starts = ", ".join(f"{each}_at - {each}.storage_offset() * {each}.itemsize" for each in tensors)
        yield f"(len({{{starts}}}) == {len(tensors)} or {code.constant(_aliasing)}({', '.join(tensors)}))"


def _as_text(*values: Any) -> str:
    return repr(Layout().of(values))


def _aliasing(*tensors: torch.Tensor) -> tuple[tuple[int, int], ...]:
    first_in: dict[int, tuple[int, int]] = {}
    found = []
    for tensor in tensors:
        address = tensor.data_ptr()
        number, first = first_in.setdefault(
            address - int(tensor.storage_offset()) * tensor.itemsize, (len(first_in), address)
        )
        found.append((number, address - first))
    return tuple(found)
