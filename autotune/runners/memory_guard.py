"""In a worker: notice at once when a run writes where it must not, before another config is blamed for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from profiler.snapshot import Snapshot
from profiler.tensors import memory_of, overlap, span


class MemoryGuard:
    """Holds a checksum of each piece of memory that no config may change. `margins` lie around the arguments."""

    def __init__(self, arguments: Mapping[str, Any], margins: Mapping[str, Iterable[torch.Tensor]]) -> None:
        self._margins = [one for name, tensors in margins.items() for one in _watch(list(tensors), f"outside {name}")]
        self._inputs = [
            one for name, value in arguments.items() for one in _watch(value, f"to {name}, which it should only read")
        ]
        self._protected: list[Any] = []
        self._copies: list[_Watched] = []
        self._regions, self._on_host = 0, False

    def protect(self, value: Any) -> None:
        self._protected.append(value)
        self._copies += _watch(value)

    def follow(self, snapshot: Snapshot) -> None:
        """What a snapshot has saved may be written, and its copies may not."""
        if self._on_host != snapshot.offloader.on_host:  # The copies have moved.
            self._copies, self._on_host = _watch(self._protected), snapshot.offloader.on_host
        if regions := snapshot.regions[self._regions :]:
            self._regions += len(regions)
            self.protect([saved for _, saved in regions])
            self._inputs = [one for one in self._inputs if not any(overlap(one.tensor, live) for live, _ in regions)]

    def violation(self) -> str | None:
        watched = [*self._margins, *self._copies, *self._inputs]
        sums = [one.checksum() for one in watched]  # All are queued before the first is waited for.
        return next((f"wrote {one.where}" for one, now in zip(watched, sums, strict=True) if int(now) != one.sum), None)


def _watch(value: Any, where: str = "outside its arguments") -> list[_Watched]:
    return [_Watched(tensor, where) for tensor in memory_of(value)]


class _Watched:
    def __init__(self, tensor: torch.Tensor, where: str) -> None:
        self.tensor, self.where = tensor, where
        start, stop = span(tensor)
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        head = min(start + -(raw.data_ptr() + start) % 8, stop)
        tail = stop - (stop - head) % 8
        words = torch.empty(0, dtype=torch.int64, device=tensor.device)
        if head < tail:
            words.set_(tensor.untyped_storage()[head:tail])
        self._words, self._ends = words, [end for end in (raw[start:head], raw[tail:stop]) if end.numel()]
        self.sum = int(self.checksum())

    def checksum(self) -> torch.Tensor:
        total = self._words.sum()
        for end in self._ends:
            total += end.sum()
        return total
