"""Poisoning: overwriting outputs before a checked run, so that an old answer cannot pass for the kernel's own."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from profiler.offload import Offloader
from profiler.tensors import bits, flat, memory_of, same_bits
from profiler.tolerance import Tolerance, has_any, mismatches

# A function that restores the arguments, calls the function that it is given, launches, and returns the outputs.
Rerun = Callable[[Callable[[], object]], Mapping[str, torch.Tensor]]
_STALE_STEPS = 16  # Another config's answer may differ by this many rounding steps.


def poison(tensor: torch.Tensor, where: torch.Tensor | None = None) -> None:
    """Fill a tensor with NaN or, for integers, with zero, which does the least harm as an index, length or lock."""
    value = 0
    if tensor.is_floating_point():
        value = 0x80 if "fnuz" in str(tensor.dtype) else (1 << 8 * tensor.element_size() - 1) - 1
    if where is not None and where.device == tensor.device:
        bits(tensor).masked_fill_(where, value)
    elif where is None or where.all():
        bits(tensor).fill_(value)
    else:  # The mask had no room on the device.
        memory = flat(bits(tensor)).cpu()
        memory.as_strided(tensor.shape, tensor.stride()).masked_fill_(where, value)
        flat(bits(tensor)).copy_(memory)


def is_poisoned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor != tensor if tensor.is_floating_point() else bits(tensor) == 0


def can_poison(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be poisoned. A broadcast view cannot, since its elements share their memory."""
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Poisoner:
    """Masks of the output elements that a kernel stores to without reading, learnt by experiment, for poisoning.

    An element qualifies once some correct config has written it without reading it. So accumulators, and rows that
    the kernel leaves alone, keep their values. An all-zero output is kept too, since a kernel may rely on the zeros.
    """

    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader
        self._masks: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._decided: set[str] = set()
        self.read: set[str] = set()  # The outputs whose old values the kernel was seen to read.
        self.version = 0  # How many times the masks have grown. It is 0 while nothing is poisoned.

    def apply(self) -> None:
        for tensor, mask in self._masks.values():
            poison(tensor, mask)

    def __contains__(self, name: str) -> bool:
        return name in self._masks

    def wants(self, names: Iterable[str]) -> bool:
        return not self._decided.issuperset(names)

    def learn(self, outputs: Mapping[str, torch.Tensor], rerun: Rerun, *, only_stale: bool) -> None:
        """Extend the masks by running one config on these outputs, with and without poison.

        With `only_stale`, an output is left alone unless it already holds its answer, so is hardly an input.
        """
        outputs = {name: tensor for name, tensor in outputs.items() if name not in self._decided}
        before: dict[str, torch.Tensor] = {}

        def look() -> None:
            before.update({name: self._offloader.clone(tensor) for name, tensor in outputs.items()})

        plain = {name: self._offloader.clone(result) for name, result in rerun(look).items()}
        for name, tensor in outputs.items():
            if name not in plain or plain[name].shape != tensor.shape:  # A hook resizes it.
                self._decided.add(name)
            elif not only_stale or _is_stale(before[name], plain[name]):
                self._learn_one(name, tensor, before.pop(name), plain, rerun)

    def _learn_one(
        self, name: str, tensor: torch.Tensor, before: torch.Tensor, plain: Mapping[str, torch.Tensor], rerun: Rerun
    ) -> None:
        suspect = (has_value := ~is_poisoned(before)) & has_any((before != 0) & has_value)
        known = self._masks[name][1] if name in self._masks else torch.zeros_like(suspect)
        if not can_poison(tensor) or not has_any(suspect & ~known):
            self._decided.add(name)
            return
        untouched = suspect & (bits(plain[name]) == bits(before))
        try:
            results = rerun(lambda: poison(tensor, suspect))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The config ran on the real values, so it must have read the poison.
            self._decided.add(name)
            self.read.add(name)
            return
        left = untouched & is_poisoned(after := results[name])
        bits(after).copy_(torch.where(left, bits(before), bits(after)))
        if results.keys() != plain.keys() or any(_differ(results[key], plain[key]) for key in plain):
            self._decided.add(name)
            self.read.add(name)
            return
        if has_any(suspect & ~left & ~known):
            self._masks[name] = tensor, self._offloader.adopt(known | (suspect & ~left), tensor.device)
            self.version += 1
        if not has_any(left & ~known):
            self._decided.add(name)


def _is_stale(before: torch.Tensor, after: torch.Tensor) -> bool:
    steps = _STALE_STEPS * torch.finfo(after.dtype).eps if after.is_floating_point() else 0.0
    return not mismatches(before, after, Tolerance(relative=min(steps, 1e-2))).any()


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two results differ as they do after reading poison, by more than the order of atomics explains."""
    if first.shape != second.shape or same_bits(first, second):
        return first.shape != second.shape
    tolerance = Tolerance(relative=0.1) if first.is_floating_point() else Tolerance()
    return bool(mismatches(first, second, tolerance).any())


@contextlib.contextmanager
def poisoning_new_tensors(like: Sequence[tuple[int, torch.device]]) -> Iterator[None]:
    """Poison newly allocated tensors, since the allocator may reuse the block that holds the last config's answer.

    `torch.empty` is intercepted. For native code, whose allocations cannot be, blocks of the sizes in `like`
    are allocated, filled with bytes that read as NaN, and freed.
    """
    with contextlib.suppress(torch.OutOfMemoryError):
        filled = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in [*like, *like]]
        del filled
    with _PoisonEmpty():
        yield


class _PoisonEmpty(TorchFunctionMode):
    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for view in memory_of(result) if func in self._ALLOCATORS else ():
            poison(view)
        return result
