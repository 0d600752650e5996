"""Stand-ins for a call's tensors, which a compiler cannot tell from the real ones and which keep no memory alive."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from autotune.core.call import Call, copy_descriptor, is_descriptor
from autotune.core.toolchains import is_device_function
from profiler.tensors import has_data, holds_arrays, map_arrays, objects_in

ALIGNMENT = 256  # No compiler looks at more of an address than this.


class Hollow(torch.Tensor):
    """A meta tensor that has an address, and tells where the real one is."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001
    address: int
    place: torch.device
    device = property(lambda self: self.place)
    is_cuda = property(lambda self: self.place.type == "cuda")

    @classmethod
    def like(cls, meta: torch.Tensor, place: torch.device, address: int) -> Hollow:
        hollow = meta.as_subclass(cls)
        hollow.place, hollow.address = place, address % ALIGNMENT
        return hollow

    def data_ptr(self) -> int:
        return self.address


def without_data(call: Call) -> Call:
    """A call for compiling and filtering only. Its grid is dropped too, since a grid function may hold tensors."""
    hollow = call.map(_hollow)
    return (
        hollow if call.grid is None else dataclasses.replace(hollow, grid=(1,), launch={"grid": (1,), "warmup": False})
    )


def _hollow(value: Any) -> Any:
    if is_descriptor(value):
        (descriptor := copy_descriptor(value)).base = _hollow(value.base)
        return descriptor
    if type(value).__name__ == "TensorWrapper":
        return type(value)(_hollow(value.base), value.dtype)
    if isinstance(value, np.ndarray):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    if isinstance(value, (list, dict)):
        return map_arrays(_hollow, value)
    if not isinstance(value, torch.Tensor):  # No build needs any other object that leads to tensors.
        return value if is_device_function(value) or not holds_arrays(objects_in([value])) else None
    if value.layout != torch.strided:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return Hollow.like(meta, value.device, value.data_ptr() if has_data(value) else 0)
