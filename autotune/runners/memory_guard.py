"""The memory guard, with which a worker notices a stray write at once, before another config is blamed for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from profiler.saved import Region
from profiler.snapshot import Snapshot
from profiler.tensors import memory_of, overlap, span


class MemoryGuard:
    """Checksums of all the memory that no config may change. `margins` lie around the arguments."""

    def __init__(self, arguments: Mapping[str, Any], margins: Mapping[str, Iterable[torch.Tensor]]) -> None:
        self._margins = [each for name in margins for each in _checksums(list(margins[name]), f"outside {name}")]
        where = "to {}, which it should only read".format
        self._inputs = [each for name in arguments for each in _checksums(arguments[name], where(name))]
        self._protected: list[Any] = []
        self._copies: list[_Checksum] = []
        self._regions, self._on_host = set[Region](), False

    def protect(self, value: Any) -> None:
        self._protected.append(value)
        self._copies += _checksums(value)

    def sync_with(self, snapshot: Snapshot) -> None:
        """Stop watching the memory that the snapshot has saved, and start watching the snapshot's copies."""
        if self._on_host != snapshot.offloader.on_host:  # The copies have moved.
            self._copies, self._on_host = _checksums(self._protected), snapshot.offloader.on_host
        if regions := [region for region in snapshot.regions if region not in self._regions]:
            self._regions.update(regions)
            self.protect([region.saved for region in regions])
            self._inputs = [each for each in self._inputs if not any(overlap(each.tensor, r.live()) for r in regions)]

    def violation(self) -> str | None:
        watched = [*self._margins, *self._copies, *self._inputs]
        sums = [entry.compute() for entry in watched]  # Queue every sum before waiting for the first.
        changed = (entry for entry, now in zip(watched, sums, strict=True) if int(now) != entry.expected)
        return next((f"wrote {entry.where}" for entry in changed), None)


def _checksums(value: Any, where: str = "outside its arguments") -> list[_Checksum]:
    return [_Checksum(tensor, where) for tensor in memory_of(value)]


class _Checksum:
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
        self.expected = int(self.compute())

    def compute(self) -> torch.Tensor:
        total = self._words.sum()
        for end in self._ends:
            total += end.sum()
        return total
