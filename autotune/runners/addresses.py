"""Finds the arguments that hold raw addresses, such as a table of pointers."""

import bisect
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from profiler.tensors import blocks, leaves_in, memory_of, to_host

_LOWEST_ADDRESS = 1 << 36  # Below this, ordinary numbers are far more common.
_SAMPLE = 1024


def arguments_with_addresses(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments whose large integers mostly lie in this process's memory map, which includes GPU memory."""
    large = {name: [n for n in _integers(value) if n >= _LOWEST_ADDRESS] for name, value in arguments.items()}
    edges = _mapped_edges() if any(large.values()) else []
    return [name for name, ns in large.items() if 2 * sum(bisect.bisect(edges, n) % 2 for n in ns) > len(ns)]


def _integers(value: Any) -> Iterator[int]:
    for leaf in leaves_in(value):
        if isinstance(leaf, int):
            yield leaf
        for tensor in memory_of(leaf):
            if tensor.dtype in (torch.int64, torch.uint64):
                yield from to_host(tensor.view(torch.int64)[next(blocks(tensor.shape, _SAMPLE))]).flatten().tolist()


def _mapped_edges() -> list[int]:
    """The start and the end of each mapping, in order."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        return sorted(int(edge, 16) for line in lines for edge in line.split()[0].split(b"-"))
    return []
