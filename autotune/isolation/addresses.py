"""Tell an argument that holds addresses. In a worker they would point at nothing."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from profiler.tensors import blocks, memory_of

_LOWEST_ADDRESS = 1 << 36  # Below this, ordinary numbers are far more common.
_SAMPLE = 1024


def arguments_with_addresses(arguments: Mapping[str, Any]) -> list[str]:
    """Those whose large integers mostly lie in this process's memory map, which has the GPUs' memory too."""
    large = {name: [n for n in _integers(value) if n >= _LOWEST_ADDRESS] for name, value in arguments.items()}
    edges = _mapped_edges() if any(large.values()) else []
    return [name for name, ns in large.items() if 2 * sum(bisect.bisect(edges, n) % 2 for n in ns) > len(ns)]


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _integers(item)
    else:
        for tensor in memory_of(value):
            if tensor.dtype in (torch.int64, torch.uint64):
                yield from tensor.view(torch.int64)[next(blocks(tensor.shape, _SAMPLE))].flatten().tolist()


def _mapped_edges() -> list[int]:
    """The start and the end of each mapping, in order."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        return sorted(int(edge, 16) for line in lines for edge in line.split()[0].split(b"-"))
    return []
