"""Spoil outputs before a checked run, so that an answer left in them cannot pass for the kernel's own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from profiler.offload import Offloader
from profiler.tensors import bits, flat, memory_of
from profiler.tolerance import Tolerance, mismatches

# Puts the arguments back, calls what it is given, launches, and returns the outputs.
Rerun = Callable[[Callable[[], object]], Mapping[str, torch.Tensor]]


def spoil(tensor: torch.Tensor, where: torch.Tensor | None = None) -> None:
    """NaN for floats. Zero for integers: as an index, a length or a lock it does the least harm."""
    value = 0
    if tensor.is_floating_point():
        value = int(bits(torch.tensor(math.nan, device="cpu").to(tensor.dtype)))
    if where is not None and where.device == tensor.device:
        bits(tensor).masked_fill_(where, value)
    elif where is None or where.all():
        bits(tensor).fill_(value)
    else:  # The mask had no room on the device.
        memory = flat(bits(tensor)).cpu()
        memory.as_strided(tensor.shape, tensor.stride()).masked_fill_(where, value)
        flat(bits(tensor)).copy_(memory)


def spoiled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor != tensor if tensor.is_floating_point() else bits(tensor) == 0


def can_spoil(tensor: torch.Tensor) -> bool:
    """False for a broadcast view, whose elements share their memory."""
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Poison:
    """Learns by experiment which elements of the outputs are only stored to, and spoils those.

    An element qualifies once some right config has written it without reading it. So accumulators and rows
    that the kernel leaves alone keep their values. So does an output that is all zeros: a kernel may rely on it.
    """

    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader
        self._masks: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._settled: set[str] = set()
        self.version = 0  # Grows with the poison, and is 0 while there is none.

    def apply(self) -> None:
        for tensor, mask in self._masks.values():
            spoil(tensor, mask)

    def wants(self, names: Iterable[str]) -> bool:
        return not self._settled.issuperset(names)

    def learn(self, outputs: Mapping[str, torch.Tensor], rerun: Rerun) -> None:
        """Try one config on these outputs, with and without poison."""
        outputs = {name: tensor for name, tensor in outputs.items() if name not in self._settled}
        before: dict[str, torch.Tensor] = {}

        def look() -> None:
            before.update({name: self._offloader.clone(tensor) for name, tensor in outputs.items()})

        plain = {name: self._offloader.clone(result) for name, result in rerun(look).items()}
        for name, tensor in outputs.items():
            self._learn_one(name, tensor, before.pop(name), plain, rerun)

    def _learn_one(
        self, name: str, tensor: torch.Tensor, before: torch.Tensor, plain: Mapping[str, torch.Tensor], rerun: Rerun
    ) -> None:
        suspect = ~spoiled(before) & ((before != 0) & ~spoiled(before)).any()
        known = self._masks[name][1] if name in self._masks else torch.zeros_like(suspect)
        if not can_spoil(tensor) or not (suspect & ~known).any():
            self._settled.add(name)
            return
        untouched = suspect & (bits(plain[name]) == bits(before))
        try:
            results = rerun(lambda: spoil(tensor, suspect))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # It ran on the real values, so it read the poison.
            self._settled.add(name)
            return
        left = untouched & spoiled(after := results[name])
        bits(after).copy_(torch.where(left, bits(before), bits(after)))
        if results.keys() != plain.keys() or any(_differ(results[key], plain[key]) for key in plain):
            self._settled.add(name)
            return
        if (suspect & ~left & ~known).any():
            self._masks[name] = tensor, self._offloader.adopt(known | (suspect & ~left), tensor.device)
            self.version += 1
        if not (left & ~known).any():
            self._settled.add(name)


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Poison that was read shows as NaN, or as another integer; the order of atomics does not count."""
    if first.shape != second.shape:
        return True
    tolerance = Tolerance(relative=0.1) if first.is_floating_point() else Tolerance()
    return bool(mismatches(first, second, tolerance).any())


@contextlib.contextmanager
def spoiling_new_tensors(like: Sequence[tuple[int, torch.device]]) -> Iterator[None]:
    """An allocator hands the next config the block that held the last one's answer. Spoil it first.

    `torch.empty` is intercepted. For native code, which allocates out of sight, blocks of the sizes in `like`
    are taken, filled with bytes that read as NaN, and given back.
    """
    with contextlib.suppress(torch.OutOfMemoryError):
        decoys = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in [*like, *like]]
        del decoys
    with _SpoilEmpty():
        yield


class _SpoilEmpty(TorchFunctionMode):
    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for view in memory_of(result) if func in self._ALLOCATORS else ():
            spoil(view)
        return result
