"""Which parts of the inputs a config's outputs depend on.

Configs that divide the work differently may send an input to different outputs. One that sends it nowhere skips it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from profiler.ballots import ANY_OUTPUT, Context, Facts, Voter
from profiler.probes import Part, Probe, ProbeFailed, Responses

_MOST_BLOCKS, _SAMPLES = 4, 4
_MOST_DETAILED = 2  # Smaller inputs are tested only at their ends, and on the samples.
_LEAST_RANDOM = 64  # Dropout may ignore all of a smaller part.


class Place(NamedTuple):
    probe: Probe
    part: Part

    @property
    def position(self) -> list[int | None]:
        """Where it starts along each axis, or None along those that it spans."""
        if self.part.axis is None:
            return [int(at) for at in np.unravel_index(self.part.start, self.probe.shape)]
        return [self.part.start if axis == self.part.axis else None for axis in range(len(self.probe.shape))]

    def __str__(self) -> str:
        return f"{self.probe.name}[{', '.join(':' if at is None else str(at) for at in self.position)}]"


class Coverage:
    """Tests every config on the same places: at the ends, at the edges of blocks, where `leaders` stop, and samples."""

    def __init__(self, leaders: Sequence[Voter], context: Context) -> None:
        self._leaders, self._context = leaders, context
        self._padding: dict[tuple[Probe, int], int] = {}  # Where it may start along an axis.
        self._facts: dict[Voter, Facts] = {}
        self.responsive: set[str] = set()  # The outputs that depend on an input in some config that was tested.

    def of_data(self, voter: Voter) -> Facts:
        """Whether any output depends on each place that is not padding."""
        return {key: uses for key, uses in self._of(voter, is_padding=False).items() if key[1] == ANY_OUTPUT}

    def by_output(self, voter: Voter) -> Facts:
        """Whether each output does."""
        return {key: uses for key, uses in self._of(voter, is_padding=False).items() if key[1] != ANY_OUTPUT}

    def of_padding(self, voter: Voter) -> Facts:
        """Whether all outputs ignore each place past a length that the call gives."""
        return {key: not uses for key, uses in self._of(voter, is_padding=True).items() if key[1] == ANY_OUTPUT}

    def is_cut_short(self, voters: Sequence[Voter], place: Place, *, is_minority: bool) -> bool:
        """Whether configs skip a place since they start or stop at a block's edge, and not at a length in the call."""
        responses, blocks = Responses(place.probe, voters[0].run), _blocks(voters)
        is_minority &= place.probe.name in self._context.inputs  # To update more in place may be an overrun.
        along: dict[int | None, int] = {axis: at for axis, at in enumerate(place.position) if at is not None}
        for axis, at in (along | {place.part.axis: place.part.start}).items():
            if (stop := responses.stop(axis)) <= at:
                return (is_minority or any(stop % size == 0 for size in blocks)) and not self._is_length(stop, blocks)
            if (start := responses.start(axis)) > at:
                return any(start % size == 0 for size in blocks) and not self._is_length(start, [start])
        return False

    def _is_length(self, edge: int, blocks: Collection[int]) -> bool:
        """Whether the call gives an edge as a length. A block often has the size of some other axis."""
        return edge in self._context.stated and not (edge in blocks and edge in self._context.dimensions)

    def _of(self, voter: Voter, *, is_padding: bool) -> Facts:
        if voter not in self._facts:
            self._facts[voter] = dict(self._find_facts(voter))
        return {key: uses for key, uses in self._facts[voter].items() if self._is_padding(key[0]) == is_padding}

    def _is_padding(self, place: Place) -> bool:
        starts = (self._padding.get((place.probe, axis), math.inf) for axis in range(len(place.position)))
        return any((at or 0) >= start for at, start in zip(place.position, starts, strict=True))

    def _find_facts(self, voter: Voter) -> Iterator[tuple[tuple[Place, str], bool]]:
        """A change that is not clear gives no fact, since another config may round it away."""
        for probe, parts in self._parts.items():
            responses, ignored = Responses(probe, voter.run), []
            for part in parts if responses.steady else ():
                changes, place = responses.to(part), Place(probe, part)
                self.responsive.update(changes)
                clear = {name for name in responses.steady if name in changes and changes[name].is_clear}
                yield from (((place, name), True) for name in sorted(clear))
                yield from (((place, name), False) for name in responses.steady if name not in changes)
                if clear:
                    yield (place, ANY_OUTPUT), True
                elif not changes:
                    ignored.append(place)
            for end in 0, 1:  # A maximum ignores what other values outdo. Among constants, nothing does.
                if ignored:
                    responses = Responses(probe.flat(), voter.run, self._context.constants(end))
                    ignored = [place for place in ignored if not responses.uses(place.part)]
            yield from (((place, ANY_OUTPUT), False) for place in ignored)

    @functools.cached_property
    def _parts(self) -> dict[Probe, list[Part]]:
        least, parts = _LEAST_RANDOM if self._context.is_random else 1, {}
        for rank, probe in enumerate(self._context.probes()):
            found = dict.fromkeys([*self._tails(probe), *self._edges_and_samples(probe, rank < _MOST_DETAILED)])
            parts[probe] = [part for part in found if probe.size(part) >= least]
        return parts

    def _tails(self, probe: Probe) -> Iterator[Part]:
        """The ends of an input that some leader does not use. It also notes which of those may be padding."""
        axes = _axes(probe)
        for voter in self._leaders:
            with contextlib.suppress(ProbeFailed):
                responses = Responses(probe, voter.run)
                for axis in [*axes, None] if len(axes) > 1 else axes:
                    if (stop := responses.stop(axis)) < probe.length(axis):
                        yield Part(axis, stop, probe.length(axis))
                        if axis is not None and self._may_end_data(stop, probe, voter):
                            self._padding[probe, axis] = max(stop, self._padding.get((probe, axis), 0))

    def _edges_and_samples(self, probe: Probe, is_detailed: bool) -> Iterator[Part]:
        sizes = sorted({size for voter in self._leaders for size in voter.sizes.values() if size > 1})
        for axis in _axes(probe):
            blocks = [size for size in sizes if size < probe.length(axis)][-_MOST_BLOCKS:] if is_detailed else []
            edges = 0, probe.length(axis) - 1, *blocks, *(size - 1 for size in blocks[-2:])
            yield from (Part(axis, at, at + 1) for at in edges)
        generator = torch.Generator().manual_seed(0)
        samples = torch.randint(probe.length(None), (_SAMPLES,), generator=generator, device="cpu").tolist()
        yield from (Part(None, at, at + 1) for at in samples)

    def _may_end_data(self, stop: int, probe: Probe, voter: Voter) -> bool:
        """Whether a config stops at a length in the call, or ignores what was in an argument that configs write."""
        if stop or probe.name in self._context.inputs:
            return self._is_length(stop, voter.blocks.values())
        return not all(self._context.output(name).is_untouched(result) for name, result in voter.run({}).items())


def sends_elsewhere(voters: tuple[Voter, Voter], probe: Probe, element: tuple[str, int]) -> bool:
    """Whether two configs send an input to different output elements, at an edge of what `element` depends on."""
    both = [Responses(probe, voter.run) for voter in voters]
    for find, inside in (Responses.stop, -1), (Responses.start, 0):
        edges = {find(responses, None, element) + inside for responses in both}
        for at in sorted(edges - {-1, probe.length(None)}) if len(edges) > 1 else ():
            ours, theirs = (responses.to(Part(None, at, at + 1)) for responses in both)
            pairs = ((ours[name].elements, theirs[name].elements) for name in ours.keys() & theirs.keys())
            if any(first.shape != second.shape or not (first & second).any() for first, second in pairs):
                return True
    return False


def _axes(probe: Probe) -> list[int]:
    return [axis for axis, length in enumerate(probe.shape) if length > 1]


def _blocks(voters: Sequence[Voter]) -> set[int]:
    return {size for voter in voters for size in voter.blocks.values()}
