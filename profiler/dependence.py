"""Probes, which find out what a config's outputs depend on by running it with part of an input altered.

Two configs that give different answers may both be right, if they divide the work differently. Then each has output
elements that depend on inputs that the other's do not. A config that depends on an input nowhere has skipped it.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from profiler.tensors import bits
from profiler.tolerance import Tolerance, mismatches

Results = Mapping[str, torch.Tensor]
Run = Callable[[Results], Results]  # Launches a config with these values for some inputs, and returns its outputs.

_JITTER = 1 / 32
_ROUNDING_STEPS = 4  # A smaller change in one config may have been rounded away in another.
_LARGE_CHANGE = 2.0**-7  # This one shows even in a config that computes in bfloat16.


class ProbeFailed(Exception):
    """A config could not be run on altered inputs, or the time for probing is up."""


@dataclass(frozen=True)
class Skipped:
    """An input element that one config uses, and on which no output of another config depends."""

    input: str
    index: tuple[int, ...]
    is_certain: bool  # The first config responds to a rise and to a fall. A maximum would respond to only one.
    stop: int | None  # Where the other config stops along some axis, if it uses the start of that axis.
    extent: int  # How far the first config is known to go along that axis.


@dataclass
class Findings:
    """What probes have shown about two configs."""

    responsive: set[str] = field(default_factory=set)  # The outputs that depend on an input that was probed.
    only_in: dict[Run, set[str]] = field(default_factory=dict)  # Outputs with a dependence that the other config lacks.
    skipped_by: dict[Run, Skipped] = field(default_factory=dict)

    @property
    def other_layout(self) -> set[str]:
        return set.intersection(*self.only_in.values()) if len(self.only_in) == 2 else set()


class Probe:
    """Alters one input. Every value that it makes lies between the input's least and greatest, so is as valid."""

    def __init__(self, name: str, values: torch.Tensor) -> None:
        self.name, self._values = name, values
        self._plain: dict[Run, tuple[Results, dict[str, float]]] = {}

    def jittered(self) -> torch.Tensor:
        """The input with a little noise, which breaks ties."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(self._values.shape, generator=generator, device="cpu").to(self._values.device)
        low, high = self._range
        return self._values.float().lerp(low + (high - low) * noise, _JITTER).to(self._values.dtype)

    def is_used_by(self, run: Run) -> bool:
        return _any(self._changes(run, 0, self.size))

    @property
    def size(self) -> int:
        return self._values.numel()

    def forget(self, run: Run) -> None:
        self._plain.pop(run, None)

    def test_element(self, runs: tuple[Run, Run], index: int, findings: Findings) -> None:
        """Record whether one of two configs skips this element."""
        for user, other in runs, runs[::-1]:
            if other not in findings.skipped_by and not self._uses(other, index):
                responses = [_any(self._changes(user, index, index + 1, to, _LARGE_CHANGE)) for to in self._range]
                if any(responses):
                    position = tuple(map(int, np.unravel_index(index, self._values.shape)))
                    stop, extent = self._stop(other, position)
                    findings.skipped_by[other] = Skipped(self.name, position, all(responses), stop, extent)

    def test_edges(self, runs: tuple[Run, Run], output: str, element: int, findings: Findings) -> Iterator[None]:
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
                    self.test_element(runs, inside, findings)
                    yield

    def _test_range(self, runs: tuple[Run, Run], start: int, stop: int, findings: Findings) -> None:
        slight, clear = {}, {}
        for run in runs if start < stop else ():
            results = self._run(run, start, stop)
            slight[run], clear[run] = self._compare(run, results), self._compare(run, results, relative=0.0)
        for run, other in itertools.permutations(clear, 2):
            for name, ours in clear[run].items():
                theirs = slight[other].get(name)
                if theirs is None or theirs.shape != ours.shape or (ours & ~theirs).any():
                    findings.only_in.setdefault(run, set()).add(name)

    def _edge(self, run: Run, output: str, element: int, is_end: int, guess: int | None) -> int | None:
        """The start, or the end, of the range of the flattened input that an output element depends on."""

        @functools.cache
        def is_past(edge: int) -> bool:
            changes = self._changes(run, edge, self.size) if is_end else self._changes(run, 0, edge + 1)
            responds = output in changes and bool(changes[output].flatten()[element : element + 1].any())
            return responds != bool(is_end)

        if guess is not None and is_past(guess) and not is_past(guess - 1):
            return guess
        if is_past(0) if is_end else not is_past(self.size - 1):
            return None
        return bisect.bisect_left(range(self.size), True, key=is_past)

    def _stop(self, run: Run, position: tuple[int, ...]) -> tuple[int | None, int]:
        for axis in reversed(range(len(position))):

            def skips(at: int, axis: int = axis) -> bool:
                index = np.ravel_multi_index((*position[:axis], at, *position[axis + 1 :]), self._values.shape)
                return not self._uses(run, int(index))

            if position[axis] and not skips(0):
                return bisect.bisect_left(range(position[axis]), True, key=skips), position[axis] + 1
        return None, 0

    def _uses(self, run: Run, index: int) -> bool:
        return any(_any(self._changes(run, index, index + 1, to)) for to in self._range)

    def _changes(
        self, run: Run, start: int, stop: int, to: float | None = None, relative: float | None = None
    ) -> dict[str, torch.Tensor]:
        return self._compare(run, self._run(run, start, stop, to), relative)

    def _run(self, run: Run, start: int, stop: int, to: float | None = None) -> Results:
        """Run a config with a range of elements set to one value, or to the least and greatest in turn."""
        if run not in self._plain:
            plain = {name: result.clone() for name, result in run({self.name: self._base}).items()}
            again = run({self.name: self._base})
            self._plain[run] = (
                plain,
                {name: _ROUNDING_STEPS * _distance(plain[name], again.get(name)) for name in plain},
            )
        values = self._base.clone()
        for parity, value in enumerate(self._range):
            values.view(-1)[start + (start + parity) % 2 : stop : 2] = value if to is None else to
        return run({self.name: values})

    def _compare(self, run: Run, results: Results, relative: float | None = None) -> dict[str, torch.Tensor]:
        """For each output, the elements that have changed: at all, or by more than rounding and `relative`."""
        plain, noise = self._plain[run]
        changes = {}
        for name, result in results.items():
            if name not in plain or plain[name].shape != result.shape:
                changes[name] = torch.ones_like(result, dtype=torch.bool)
                continue
            bound = 0.0
            if relative is not None and result.is_floating_point():
                bound = max(relative, _ROUNDING_STEPS * torch.finfo(result.dtype).eps)
            changes[name] = mismatches(result, plain[name], Tolerance(relative=bound, absolute=noise[name]))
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


def _distance(first: torch.Tensor, second: torch.Tensor | None) -> float:
    if second is None or first.shape != second.shape:
        return math.inf
    if torch.equal(bits(first), bits(second)):
        return 0.0
    return float((first.double() - second.double()).abs().nan_to_num(0.0).max())
