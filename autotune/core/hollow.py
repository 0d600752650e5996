"""Stand-ins for a call's tensors, which a compiler cannot tell from the real ones and which keep no memory alive."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from autotune.core.call import Call, copy_descriptor, is_descriptor
from profiler.tensors import has_data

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
    """A Triton call, for compiling only. Its grid is dropped too, since a grid function may hold tensors."""
    return dataclasses.replace(call.map(_hollow), grid=(1,), launch={"grid": (1,), "warmup": False})


def _hollow(value: Any) -> Any:
    if is_descriptor(value):
        (descriptor := copy_descriptor(value)).base = _hollow(value.base)
        return descriptor
    if type(value).__name__ == "TensorWrapper":
        return type(value)(_hollow(value.base), value.dtype)
    if not isinstance(value, torch.Tensor):
        return value
    meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return Hollow.like(meta, value.device, value.data_ptr() if has_data(value) else 0)
