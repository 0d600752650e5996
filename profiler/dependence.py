"""Probes, which find out what a config's outputs depend on by running it with part of an input altered.

Two configs that give different answers may both be right, if they divide the work differently. Then each has output
elements that depend on inputs that the other's do not. A config that depends on an input nowhere has skipped it.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from profiler.tensors import bits
from profiler.tolerance import Tolerance, mismatches, rms

Results = Mapping[str, torch.Tensor]
Run = Callable[[Results], Results]  # Launches a config with these values for some inputs, and returns its outputs.

_JITTER = 1 / 64
_RUN_SAMPLES = 8
_QUANTISED = 4  # Integers that are usually larger than this may be rounded reals, so a change by one says little.
_ROUNDING_STEPS = 4  # A smaller change in one config may have been rounded away in another.
_LARGE_CHANGE = 2.0**-7  # This one shows even in a config that computes in bfloat16.


class ProbeFailed(Exception):
    """A config could not be run on altered inputs, or the time for probing is up."""


@dataclass(frozen=True)
class Skipped:
    """An input element that one config uses, and on which no output of another config depends."""

    probe: Probe
    index: int
    is_certain: bool  # The first config responds to a rise and to a fall. A maximum would respond to only one.
    stop: int | None = None  # Where the other config stops along some axis, if it uses the start of that axis.
    start: int | None = None  # Or where it starts, if it uses only the end.
    extent: int = 0  # How far the first config is known to go along that axis.
    is_long: bool = False  # Samples show an unbroken run on each side of `stop`, which dropout would not give.
    is_to_end: bool = False  # The last element along that axis is skipped too, as padding would be.

    def as_skipped_by(self, run: Run) -> Skipped:
        """The same element, with the place where a third config stops or starts."""
        return self.probe.locate(run, self.index, self.is_certain)

    def is_cut_by(self, blocks: Collection[int]) -> bool:
        """Whether a config with these block sizes uses only its first block, only its last, or only whole blocks."""
        if start := self.start:
            return any(start % size == 0 and self.extent - start <= size for size in blocks)
        stop = self.stop or 0
        return stop > 0 and any(stop == size or (stop % size == 0 and self.extent - stop < size) for size in blocks)

    def __str__(self) -> str:
        return f"{self.probe.name}{self.probe.position(self.index)}"


@dataclass
class Findings:
    """What probes have shown about two configs."""

    responsive: set[str] = field(default_factory=set)  # The outputs that depend on an input that was probed.
    only_in: dict[Run, set[str]] = field(default_factory=dict)  # Outputs with a dependence that the other config lacks.
    firmly_in: dict[Run, set[str]] = field(default_factory=dict)  # Those where no ReLU or threshold hides it.
    skipped_by: dict[Run, Skipped] = field(default_factory=dict)

    @property
    def other_layout(self) -> set[str]:
        return set.intersection(*self.only_in.values()) if len(self.only_in) == 2 else set()

    @property
    def firm_layout(self) -> set[str]:
        return set.intersection(*self.firmly_in.values()) if len(self.firmly_in) == 2 else set()


class _Plain(NamedTuple):
    """An output with the input unaltered."""

    value: torch.Tensor
    noise: float  # The most that an element differs between two runs.
    size: float  # The root mean square of the elements that depend on the input.


class Probe:
    """Alters one input. Every value that it makes lies between the input's least and greatest, so is as valid."""

    def __init__(self, name: str, values: torch.Tensor) -> None:
        self.name, self.shape, self._values = name, values.shape, values
        self._last_used: dict[Run, int | None] = {}
        self._plain: dict[Run, dict[str, _Plain]] = {}

    def jittered(self, seed: int) -> torch.Tensor:
        """The input with a little noise, which breaks ties."""
        generator = torch.Generator().manual_seed(seed)
        noise = torch.rand(self._values.shape, generator=generator, device="cpu").to(self._values.device)
        low, high = self._range
        return self._values.float().lerp(low + (high - low) * noise, _JITTER).to(self._values.dtype)

    def constant(self) -> torch.Tensor:
        return torch.full_like(self._base, self._range[1])

    def is_used_by(self, run: Run) -> bool:
        return _any(self._changes(run, 0, self.size))

    @property
    def size(self) -> int:
        return self._values.numel()

    def position(self, index: int) -> list[int]:
        return [int(at) for at in np.unravel_index(index, self._values.shape)]

    def forget_all_but(self, kept: Run) -> None:
        self._plain = {run: plain for run, plain in self._plain.items() if run is kept}

    def uses(self, run: Run, index: int) -> bool:
        """Whether any output of a config depends on one element."""
        return any(_any(self._changes(run, index, index + 1, to)) for to in self._range)

    def test_last_used(self, runs: tuple[Run, Run], findings: Findings) -> None:
        """Record whether one of two configs stops before the last element that the other uses."""
        theirs = self._edge(runs[1], None, 0, is_end=1, guess=self._last_used.get(runs[1], self.size))
        ours = self._edge(runs[0], None, 0, is_end=1, guess=theirs)
        self._last_used[runs[1]] = theirs
        if ours != theirs:
            self._test_element(runs, max(ours or 0, theirs or 0) - 1, findings)

    def _test_element(self, runs: tuple[Run, Run], index: int, findings: Findings) -> None:
        for user, other in runs, runs[::-1]:
            if other not in findings.skipped_by and not self.uses(other, index) and not self._is_noisy(other):
                responses = [_any(self._changes(user, index, index + 1, to, _LARGE_CHANGE)) for to in self._range]
                if any(responses):
                    findings.skipped_by[other] = self.locate(other, index, all(responses))

    def _is_noisy(self, run: Run) -> bool:
        """Whether a config's outputs vary so much between runs that no response to an input would show."""
        return all(plain.noise > _LARGE_CHANGE * plain.size for plain in self._plain[run].values())

    def test_edges(self, runs: tuple[Run, Run], output: str, element: int, findings: Findings) -> Iterator[bool]:
        """Compare two configs at the ends of the input range that an output element depends on. Yields after each."""
        for is_end in 0, 1:
            previous = None
            for run in runs:
                edge = self._edge(run, output, element, is_end, guess=previous)
                if edge is not None and edge != previous:
                    findings.responsive.add(output)
                    previous, inside = edge, edge - is_end
                    for start, stop in (0, edge), (edge, self.size), (inside, inside + 1):
                        self._test_range(runs, start, stop, findings)
                    self._test_element(runs, inside, findings)
                    yield True

    def _test_range(self, runs: tuple[Run, Run], start: int, stop: int, findings: Findings) -> None:
        slight, clear = {}, {}
        for run in runs if start < stop else ():
            results = self._run(run, start, stop)
            slight[run], clear[run] = self._compare(run, results), self._compare(run, results, relative=0.0)
        for run, other in itertools.permutations(clear, 2):
            for name, ours in clear[run].items():
                theirs = slight[other].get(name)
                theirs = theirs if theirs is not None and theirs.shape == ours.shape else None
                if theirs is not None and not (ours := ours & ~theirs).any():
                    continue
                findings.only_in.setdefault(run, set()).add(name)
                if (plain := self._plain[run].get(name)) is None or not plain.value.is_floating_point():
                    continue  # An index changes only at a threshold.
                is_known = name in findings.firmly_in.get(run, ())
                if is_known or theirs is None or (ours & self._unmoved(other, name, start, stop)).any():
                    findings.firmly_in.setdefault(run, set()).add(name)

    def _unmoved(self, run: Run, output: str, start: int, stop: int) -> torch.Tensor:
        """The elements of an output that are not zero, and stay as they are whether the range rises or falls."""
        unmoved = self._plain[run][output].value.double() != 0
        for to in self._range:
            changed = self._changes(run, start, stop, to).get(output)
            unmoved &= ~changed if changed is not None and changed.shape == unmoved.shape else False
        return unmoved

    def _edge(self, run: Run, output: str | None, element: int, is_end: int, guess: int | None) -> int | None:
        """The start or end of the range of the flattened input that an output element, or any output, depends on."""

        @functools.cache
        def is_past(edge: int) -> bool:
            changes = self._changes(run, edge, self.size) if is_end else self._changes(run, 0, edge + 1)
            if output is not None:
                changes = {output: changes[output].flatten()[element : element + 1]} if output in changes else {}
            return _any(changes) != bool(is_end)

        if guess is not None and is_past(guess) and not is_past(guess - 1):
            return guess
        if is_past(0) if is_end else not is_past(self.size - 1):
            return None
        return bisect.bisect_left(range(self.size), True, key=is_past)

    def locate(self, run: Run, index: int, is_certain: bool) -> Skipped:
        """Find where a config that skips an element stops before it, or else starts after it."""
        position, shape = self.position(index), self._values.shape
        axes = list(reversed(range(len(shape))))

        def skips(axis: int, at: int) -> bool:
            return not self.uses(run, index + (at - position[axis]) * math.prod(shape[axis + 1 :]))

        for axis in axes:
            if (last := position[axis]) and not skips(axis, 0):
                stop = bisect.bisect_left(range(last), True, key=functools.partial(skips, axis))
                near = range(stop - _RUN_SAMPLES, stop + _RUN_SAMPLES)
                is_long = near[0] >= 0 and near[-1] <= last and all(skips(axis, at) == (at >= stop) for at in near)
                is_to_end = skips(axis, shape[axis] - 1)
                return Skipped(self, index, is_certain, stop, extent=last + 1, is_long=is_long, is_to_end=is_to_end)
        for axis in axes:
            if not skips(axis, shape[axis] - 1):
                from_end = range(shape[axis] - 1, position[axis], -1)
                used = bisect.bisect_left(from_end, True, key=functools.partial(skips, axis))
                return Skipped(self, index, is_certain, start=shape[axis] - used, extent=shape[axis])
        return Skipped(self, index, is_certain)

    def _changes(
        self, run: Run, start: int, stop: int, to: float | None = None, relative: float | None = None
    ) -> dict[str, torch.Tensor]:
        return self._compare(run, self._run(run, start, stop, to), relative)

    def _run(self, run: Run, start: int, stop: int, to: float | None = None) -> Results:
        """Run a config with a range of elements set to one value, or to the least and greatest in turn."""
        if run not in self._plain:
            plain = {name: result.clone() for name, result in run({self.name: self._base}).items()}
            noise = {name: _distance(plain.get(name), again) for name, again in run({self.name: self._base}).items()}
            altered = run({self.name: self._altered(0, self.size)})
            self._plain[run] = {n: _Plain(plain[n], noise.get(n, 0.0), _size(plain[n], altered.get(n))) for n in plain}
        return run({self.name: self._altered(start, stop, to)})

    def _altered(self, start: int, stop: int, to: float | None = None) -> torch.Tensor:
        values = self._base.clone()
        for parity, value in enumerate(self._range):
            values.view(-1)[start + (start + parity) % 2 : stop : 2] = value if to is None else to
        return values

    def _compare(self, run: Run, results: Results, relative: float | None = None) -> dict[str, torch.Tensor]:
        """For each output, the elements that have changed: at all, or by more than rounding and `relative`."""
        changes = {}
        for name, result in results.items():
            if (plain := self._plain[run].get(name)) is None or plain.value.shape != result.shape:
                changes[name] = torch.ones_like(result, dtype=torch.bool)
                continue
            share, least = 0.0, _ROUNDING_STEPS * plain.noise
            if relative is not None and result.is_floating_point():
                share = max(relative, _ROUNDING_STEPS * torch.finfo(result.dtype).eps)
                least += share * plain.size
            elif relative is not None and plain.size > _QUANTISED:
                least += 1
            changes[name] = mismatches(result, plain.value, Tolerance(relative=share, absolute=least, scaled=False))
        return changes

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        low, high = self._values.double().aminmax()
        return float(low), float(high)

    @functools.cached_property
    def _base(self) -> torch.Tensor:
        """The input moved halfway to its mean, so that its least and greatest values stand out from all the others."""
        values = self._values.float()
        return values.lerp(values.mean(), 0.5).to(self._values.dtype).contiguous()


def _any(masks: Mapping[str, torch.Tensor]) -> bool:
    return any(mask.any() for mask in masks.values())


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
