"""Altered copies of an input, and how a config's outputs respond to them."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from profiler.tensors import bits
from profiler.tolerance import Tolerance, mismatches, rms

Results = Mapping[str, torch.Tensor]
Run = Callable[[Results], Results]  # Launches a config with these values for some inputs, and returns its outputs.
Pattern = tuple[int, int]  # The least (0) or greatest (1) value of an input, for even and for odd elements.

_JITTER, _SHRUNK = 1 / 64, 1 / 16
_HUGE = 1e30  # Masks are often filled with the least float, and a sum of those overflows.
_QUANTISED = 4  # Integers that are usually larger than this may be rounded reals, so a change by one says little.
_ROUNDING_STEPS = 4  # A smaller change in one config may have been rounded away in another.
_CLEAR = 2.0**-7  # This change shows even in a config that computes in bfloat16.


class ProbeFailed(Exception):
    """A config could not be run on altered inputs, or the time for probing is up."""


class Part(NamedTuple):
    """A range of an input along one axis, or with no axis a range of its elements in order."""

    axis: int | None
    start: int
    stop: int


class Probe:
    """Alters one input. Every value that it makes lies between the input's least and greatest, so is as valid.

    NaN, infinity and huge values, as in padding and masks, stay where they are, except in a constant input.
    """

    def __init__(self, name: str, values: torch.Tensor, *, is_flat: bool = False) -> None:
        self.name, self.shape, self.dtype, self._values = name, values.shape, values.dtype, values
        self._is_flat = is_flat

    def flat(self) -> Probe:
        """This probe, with a base that has the input's mean everywhere."""
        return Probe(self.name, self._values, is_flat=True)

    def length(self, axis: int | None) -> int:
        return self.shape.numel() if axis is None else self.shape[axis]

    def size(self, part: Part) -> int:
        return self.shape.numel() // self.length(part.axis) * (part.stop - part.start)

    def jittered(self, seed: int) -> torch.Tensor:
        """The input with a little noise, which breaks ties."""
        generator = torch.Generator().manual_seed(seed)
        noise = torch.rand(self.shape, generator=generator, device="cpu").to(self._values.device)
        low, high = self.range
        return self._placed(self._values.float().lerp(low + (high - low) * noise, _JITTER))

    def constant(self, end: int = 1) -> torch.Tensor:
        """The input's least (0) or greatest (1) value everywhere."""
        return torch.full_like(self.base, self.range[end])

    def shifted(self, share: float) -> torch.Tensor:
        """The input shrunk to a part of its range, and moved to the bottom (0) or the top (1) of it."""
        low, high = self.range
        return self._placed(self._values.double() * _SHRUNK + (1 - _SHRUNK) * (low + share * (high - low)))

    def patterns(self, part: Part) -> list[Pattern]:
        """Those to try in a part. A maximum ignores one of the extremes, and a nearest neighbour any mix of them."""
        mixed, uniform = [(1, 0)], [(1, 1), (0, 0)]
        return uniform if self.size(part) == 1 else mixed + uniform * self._is_flat

    def altered(self, part: Part, ends: Pattern = (1, 0)) -> torch.Tensor:
        """The `base`, with a pattern in a part of it."""
        values = self.base.clone()
        lines = values.view(-1) if part.axis is None else values.movedim(part.axis, 0)
        view = lines[part.start : part.stop]
        pattern = values.new_full((view.numel(),), self.range[ends[1]])
        pattern[::2] = self.range[ends[0]]
        view.copy_(pattern.view(view.shape))
        return self._placed(values)

    def has_range(self) -> bool:
        return (self._is_number is None or bool(self._is_number.any())) and self.range[0] < self.range[1]

    def is_used_by(self, run: Run) -> bool:
        return Responses(self, run).uses(Part(None, 0, self.length(None)))

    @functools.cached_property
    def range(self) -> tuple[float, float]:
        low, high = self._numbers().aminmax()
        return float(low), float(high)

    @functools.cached_property
    def is_mask(self) -> bool:
        values = self._numbers()
        return bool(((values == self.range[0]) | (values == self.range[1])).all())

    @functools.cached_property
    def base(self) -> torch.Tensor:
        """The input moved halfway to its mean, so that its least and greatest values stand out from all the others."""
        mean = self._numbers().float().mean()
        return self._placed(self._values.float().lerp(mean, 1.0 if self._is_flat else 0.5)).contiguous()

    @functools.cached_property
    def _is_number(self) -> torch.Tensor | None:
        """The elements that may be altered, unless all may."""
        return None if (is_number := self._values.double().abs() < _HUGE).all() else is_number

    def _numbers(self) -> torch.Tensor:
        return self._values.double() if self._is_number is None else self._values.double()[self._is_number]

    def _placed(self, values: torch.Tensor) -> torch.Tensor:
        if self._is_number is not None:
            values = values.double().where(self._is_number, self._values.double())
        return values.to(self.dtype)


class _Plain(NamedTuple):
    """An output for the probe's base."""

    value: torch.Tensor
    noise: float  # The most that an element differs between two runs.
    size: float  # The root mean square of the elements that depend on the input.


class Change(NamedTuple):
    elements: torch.Tensor  # Those that changed at all.
    is_clear: bool  # Some changed by more than rounding could hide.


class Responses:
    """How one config's outputs change when parts of one input are altered. It keeps a copy of the outputs."""

    def __init__(self, probe: Probe, run: Run, others: Results | None = None) -> None:
        self._probe, self._run, self._others = probe, run, others or {}
        plain = {name: result.clone() for name, result in self._launch(probe.base).items()}
        noise = {name: _distance(plain.get(name), again) for name, again in self._launch(probe.base).items()}
        altered = self._launch(probe.altered(Part(None, 0, probe.length(None))))
        self._plain = {n: _Plain(plain[n], noise.get(n, 0.0), _size(plain[n], altered.get(n))) for n in plain}
        # In the other outputs, the differences between runs would hide a response.
        self.steady = [name for name, each in self._plain.items() if each.noise <= _CLEAR * each.size]

    def to(self, part: Part) -> dict[str, Change]:
        """The outputs that change."""
        changes: dict[str, Change] = {}
        for pattern in self._probe.patterns(part):
            for name, result in self._launch(self._probe.altered(part, pattern)).items():
                if name in self._plain and (change := _change(result, self._plain[name])):
                    changes[name] = max(changes.get(name, change), change, key=lambda each: each.is_clear)
            if all(name in changes and changes[name].is_clear for name in self._plain):
                break
        return changes

    def uses(self, part: Part, element: tuple[str, int] | None = None) -> bool:
        """Whether any output depends on a part of the input, or one element of one output does."""
        changes = self.to(part) if part.start < part.stop else {}
        if element is None:
            return bool(changes)
        name, index = element
        return name in changes and bool(changes[name].elements.flatten()[index : index + 1].any())

    def start(self, axis: int | None, element: tuple[str, int] | None = None) -> int:
        """Where the use of the input begins along an axis. Its length, if nothing is used."""
        return _first(self._probe.length(axis), lambda at: self.uses(Part(axis, 0, at + 1), element))

    def stop(self, axis: int | None, element: tuple[str, int] | None = None) -> int:
        """Where the use of the input ends along an axis. Zero, if nothing is used."""
        length = self._probe.length(axis)
        return length - _first(length, lambda at: self.uses(Part(axis, length - at - 1, length), element))

    def _launch(self, values: torch.Tensor) -> Results:
        return self._run({**self._others, self._probe.name: values})


def is_data(values: torch.Tensor | Probe) -> bool:
    """Whether an input holds reals, perhaps quantised. Integers wider than a byte may be indices or lengths."""
    return values.dtype.is_floating_point or values.dtype in (torch.int8, torch.uint8)


def _first(length: int, holds: Callable[[int], bool]) -> int:
    """The first index from which a test holds. It is usually the first of all, or none."""
    if holds(0):
        return 0
    return bisect.bisect_left(range(length), True, lo=1, key=holds) if holds(length - 1) else length


def _change(result: torch.Tensor, plain: _Plain) -> Change | None:
    if plain.value.shape != result.shape:
        return Change(torch.ones_like(result, dtype=torch.bool), is_clear=True)
    noise = _ROUNDING_STEPS * plain.noise
    if not (elements := mismatches(result, plain.value, Tolerance(absolute=noise, scaled=False))).any():
        return None
    if result.is_floating_point():
        share = max(_CLEAR, _ROUNDING_STEPS * torch.finfo(result.dtype).eps)
        rounding = Tolerance(relative=share, absolute=noise + share * plain.size, scaled=False)
    else:
        rounding = Tolerance(absolute=noise + (plain.size > _QUANTISED), scaled=False)
    return Change(elements, bool(mismatches(result, plain.value, rounding).any()))


def _size(plain: torch.Tensor, altered: torch.Tensor | None) -> float:
    if altered is None or altered.shape != plain.shape or not (changed := bits(plain) != bits(altered)).any():
        return 0.0
    return rms(bits(plain)[changed].view(plain.dtype))


def _distance(first: torch.Tensor | None, second: torch.Tensor) -> float:
    if first is None or first.shape != second.shape:
        return math.inf
    if torch.equal(bits(first), bits(second)):
        return 0.0
    return float((first.double() - second.double()).abs().nan_to_num(0.0).max())
