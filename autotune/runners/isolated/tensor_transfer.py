"""Copies the memory of tensors and arrays to a worker, keeping overlaps and alignment.

The bytes go through the socket. CUDA IPC would be faster, but would expose the caller's whole allocator segment.
"""

import contextlib
import ctypes
import pickle
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.core.toolchains import Reduction

_CHUNK_BYTES = 16 << 20
_ALIGNMENT = 1024
_LEAST_MARGIN, _MOST_MARGIN = 4 << 10, 64 << 10


@dataclass(frozen=True, order=True)
class Span:
    """A range of the caller's addresses."""

    device: str
    start: int
    stop: int
    pinned: bool = field(default=False, compare=False)

    def holds(self, device: str, address: int) -> bool:
        return device == self.device and self.start <= address < self.stop


class NoRoom(Exception):
    def __init__(self, block: Span) -> None:
        self.block = block


def blocks_of(spans: Iterable[Span]) -> list[Span]:
    """The spans, with overlapping spans merged."""
    blocks: list[Span] = []
    for span in sorted(spans):
        if blocks and blocks[-1].holds(span.device, span.start):
            last = blocks.pop()
            span = Span(span.device, last.start, max(last.stop, span.stop), last.pinned or span.pinned)
        blocks.append(span)
    return blocks


def send(channel: socket.socket, owners: dict[Span, Any]) -> None:
    """Send the bytes of `blocks_of(owners)`. `owners` maps each span to the storage or array that keeps it alive."""
    device, sent = "", 0
    for span in sorted(owners):
        sent = max(sent, span.start) if span.device == device else span.start
        device = span.device
        while sent < span.stop:
            size = min(span.stop - sent, _CHUNK_BYTES)
            if device == "cpu":
                channel.sendall((ctypes.c_char * size).from_address(sent))
            else:
                whole = torch.empty(0, dtype=torch.uint8, device=device).set_(owners[span])
                channel.sendall(whole[sent - span.start :][:size].cpu().numpy().data)
            sent += size


class Copies:
    """A worker's copies of the caller's memory. Each lies between margins of a known byte, to catch stray writes."""

    def __init__(self) -> None:
        self._copies: dict[Span, tuple[torch.Tensor, slice]] = {}
        self._storages: dict[Span, torch.UntypedStorage] = {}

    def make_room(self, blocks: Iterable[Span]) -> None:
        free = _free_host_bytes()
        for block in blocks:
            size = block.stop - block.start
            free -= size if block.device == "cpu" else 0
            margin = min(max(size, _LEAST_MARGIN), _MOST_MARGIN)
            try:
                if free < 0:  # The allocation would succeed, and filling it would trigger the OOM killer.
                    raise torch.OutOfMemoryError
                options: dict[str, Any] = {"dtype": torch.uint8, "device": block.device, "pin_memory": block.pinned}
                whole = torch.empty(size + 2 * margin + _ALIGNMENT, **options)
            except torch.OutOfMemoryError:
                raise NoRoom(block) from None
            start = margin + (block.start - whole.data_ptr() - margin) % _ALIGNMENT
            self._copies[block] = whole, slice(start, start + size)
            for filler in _margins(*self._copies[block]):
                filler.fill_(0x91 + len(self._copies) % 0x20)  # Finite in every float format.

    def receive(self, channel: socket.socket, blocks: Iterable[Span]) -> None:
        for block in blocks:
            whole, inside = self._copies[block]
            for chunk in whole[inside].split(_CHUNK_BYTES):
                landing = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
                receive_into(channel, landing.numpy().data)
                if landing is not chunk:
                    chunk.copy_(landing)

    def storage(self, span: Span) -> torch.UntypedStorage:
        if span not in self._storages:
            block = next(b for b in self._copies if b.holds(span.device, span.start) and span.stop <= b.stop)
            whole, inside = self._copies[block]
            start = inside.start + span.start - block.start
            self._storages[span] = whole.untyped_storage()[start : start + span.stop - span.start]
        return self._storages[span]

    def margins_around(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for tensor in tensors:
            for whole, inside in self._copies.values():
                if whole.device == tensor.device and 0 <= tensor.data_ptr() - whole.data_ptr() < whole.numel():
                    yield from _margins(whole, inside)


def receive_into(channel: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := channel.recv_into(buffer)):
            raise EOFError
        buffer = buffer[count:]


def _margins(whole: torch.Tensor, inside: slice) -> tuple[torch.Tensor, torch.Tensor]:
    return whole[: inside.start], whole[inside.stop :]


def _free_host_bytes() -> float:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return float("inf")


class Reference(Span):
    """A placeholder for memory in a pickle. It is unpickled as a storage."""


class Arrays:
    """The reducers of tensors and arrays for one pickle stream."""

    def __init__(self) -> None:
        self._unsent: dict[Span, Any] = {}
        self._seen: set[Span] = set()

    def take_unsent(self) -> dict[Span, Any]:
        """The memory that was referred to since the last call, with the object that owns each span."""
        unsent, self._unsent = self._unsent, {}
        return unsent

    def reduce(self, value: Any) -> Reduction | None:
        if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            return _with_grad, (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.grad)
        if type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
            below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + value.itemsize
            memory = self._refer(Span("cpu", value.ctypes.data - below, value.ctypes.data + above), value)
            return _make_array, (memory, value.shape, value.dtype, below, value.strides, value.flags.writeable)
        if type(value) in (torch.UntypedStorage, torch.storage.TypedStorage):
            storage, dtype = getattr(value, "_untyped_storage", value), getattr(value, "dtype", torch.uint8)
            start, size, device = storage.data_ptr(), storage.nbytes(), storage.device
            is_pinned = device.type == "cpu" and torch.cuda.is_initialized() and storage.is_pinned()
            span = Span(str(device), start, start + size, is_pinned)
            return _make_storage, (self._refer(span, storage) if size else None, dtype, device)
        return None

    def _refer(self, span: Span, owner: Any) -> Reference:
        if span not in self._seen:
            self._seen.add(span)
            self._unsent[span] = owner
        return Reference(span.device, span.start, span.stop)


def _make_array(storage: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    array: Any = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable
    return array


def _make_storage(memory: torch.UntypedStorage | None, dtype: torch.dtype, device: torch.device) -> Any:
    """A typed storage, as torch's own pickles expect even for an untyped original."""
    memory = torch.UntypedStorage(0, device=device) if memory is None else memory
    return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)


def _with_grad(make: Any, arguments: tuple[Any, ...], grad: torch.Tensor) -> Any:
    tensor = make(*arguments)
    tensor.grad = grad
    return tensor
