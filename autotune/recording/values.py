"""Keeps the values of a call's tensors, whole or as a sample, and makes tensors like them again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from autotune.core.hollow import ALIGNMENT
from autotune.recording.folder import name_of
from profiler.tensors import bits, memory_of, span
from profiler.tolerance import is_blank

_MOST_FLOATS = 1 << 16  # A float tensor with more elements is sampled.
_MARGIN_BYTES = 64 << 20  # How much of a storage is rebuilt around its views. A kernel may read outside a view.


class Values:
    """Collects tensors. `files` holds their bytes under their hashes, so that equal ones are stored once."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.tensors: list[dict[str, Any]] = []
        self.storages: list[dict[str, Any]] = []
        self._numbers: dict[int, tuple[int, torch.Tensor]] = {}
        self._storage_numbers: dict[tuple[torch.device, int], int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        """Keep a strided tensor, and return its number."""
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors), tensor
            self.tensors.append(self._described(tensor))
        return self._numbers[id(tensor)][0]

    def keep(self, content: bytes) -> str:
        self.files[name := name_of(content)] = content
        return name

    def _described(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage = tensor.untyped_storage()
        number = self._storage_numbers.setdefault((tensor.device, storage.data_ptr()), len(self.storages))
        if number == len(self.storages):
            place = {"device": tensor.device.type, "is_pinned": tensor.is_pinned()}
            self.storages.append({**place, "bytes": storage.nbytes(), "alignment": storage.data_ptr() % ALIGNMENT})
        described = {
            "storage": number,
            "span": span(tensor) if tensor.numel() else (0, 0),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "is_parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }
        for view in map(_without_repeats, memory_of(tensor)):
            kept = _part_of(view) if view.is_floating_point() else view
            content = kept.to("cpu", memory_format=torch.contiguous_format, copy=True).view(-1).view(torch.uint8)
            described |= {"kept": list(kept.shape), "values": self.keep(content.numpy().tobytes())}
        return described


def rebuild(sample: Mapping[str, Any], device: str | None = None) -> list[torch.Tensor]:
    """The tensors of a sample. With `device`, they go to that device, unless they were pinned."""
    described, generator = sample["tensors"], torch.Generator().manual_seed(0)
    storages = []
    for number, storage in enumerate(sample["storages"]):
        starts, stops = zip(*(each["span"] for each in described if each["storage"] == number), strict=True)
        start = max(0, min(starts) - _MARGIN_BYTES) // ALIGNMENT * ALIGNMENT
        size = min(storage["bytes"], max(stops) + _MARGIN_BYTES) - start
        storages.append((_storage(size, storage, device), start))
    tensors = []
    for each in described:
        (storage, start), dtype = storages[each["storage"]], getattr(torch, each["dtype"])
        empty, offset = torch.empty(0, dtype=dtype, device=storage.device), max(0, each["span"][0] - start)
        tensors.append(empty.set_(storage, offset // dtype.itemsize, each["shape"], each["strides"]))
    # Where views overlap, the values that were kept whole must be the ones that stay.
    for each, tensor in sorted(zip(described, tensors, strict=True), key=lambda pair: _is_whole(pair[0])):
        for view in map(_without_repeats, memory_of(tensor)):
            content = torch.frombuffer(bytearray(sample["values"][each["values"]]), dtype=torch.uint8)
            _fill(view, content.view(view.dtype).view(each["kept"]).to(view.device), generator)
    return list(map(_as_recorded, tensors, described))


def _as_recorded(tensor: torch.Tensor, described: Mapping[str, Any]) -> torch.Tensor:
    return (torch.nn.Parameter(tensor, False) if described["is_parameter"] else tensor).requires_grad_(
        described["requires_grad"]
    )


def _storage(size: int, described: Mapping[str, Any], device: str | None) -> torch.UntypedStorage:
    is_pinned = described["is_pinned"] and torch.cuda.is_available()
    place = "cpu" if is_pinned else device or described["device"]
    if not described["alignment"] % 16:  # Any allocator gives that.
        return torch.zeros(size, dtype=torch.uint8, device=place, pin_memory=is_pinned).untyped_storage()
    whole = torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=place, pin_memory=is_pinned).untyped_storage()
    start = (described["alignment"] - whole.data_ptr()) % ALIGNMENT
    part: torch.UntypedStorage = whole[start : start + size]
    return part


def _without_repeats(view: torch.Tensor) -> torch.Tensor:
    """An expanded tensor's own elements."""
    return view[tuple(slice(None if stride else 1) for stride in view.stride())]


def _part_of(view: torch.Tensor) -> torch.Tensor:
    """A corner of a large tensor. Unlike scattered elements, it keeps rows that are sorted, normalised or masked."""
    shape = list(view.shape)
    while math.prod(shape) > _MOST_FLOATS:
        outer = [axis for axis, size in enumerate(shape[:-1]) if size > 1] or [len(shape) - 1]
        axis = max(outer, key=shape.__getitem__)
        shape[axis] = -(-shape[axis] // 2)
    if shape == list(view.shape) or not is_blank(corner := view[tuple(map(slice, shape))]):
        return view[tuple(map(slice, shape))]
    generator = torch.Generator().manual_seed(0)  # The corner is padding.
    indices = [torch.randint(size, corner.shape, generator=generator, device="cpu") for size in view.shape]
    return bits(view)[tuple(index.to(view.device) for index in indices)].view(view.dtype)


def _fill(view: torch.Tensor, part: torch.Tensor, generator: torch.Generator) -> None:
    """Repeat a part across a view. Each copy is scaled a little, so that reading the wrong one gives another result."""
    if part.shape == view.shape:
        bits(view).copy_(bits(part))
        return
    counts = [-(-whole // size) for whole, size in zip(view.shape, part.shape, strict=True)]
    wide = part if part.dtype is torch.float64 else part.float()
    scales = torch.rand(counts, generator=generator, device="cpu")
    for place in itertools.product(*map(range, counts)):
        block = view[tuple(slice(at * size, (at + 1) * size) for at, size in zip(place, part.shape, strict=True))]
        block.copy_(wide[tuple(map(slice, block.shape))] * (1 - float(scales[place]) / 4))


def _is_whole(described: Mapping[str, Any]) -> bool:
    return bool(described.get("kept", ())[: len(described["shape"])] == described["shape"])
