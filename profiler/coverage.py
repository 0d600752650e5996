"""Which parts of the inputs a config's outputs depend on.

Configs that divide the work differently may send an input to different outputs. One that sends it nowhere skips it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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

    def is_within(self, spans: Mapping[tuple[Probe, int], range]) -> bool:
        along = ((at, spans.get((self.probe, axis))) for axis, at in enumerate(self.position))
        return all(span is None or (span.start if at is None else at) in span for at, span in along)

    def __str__(self) -> str:
        return f"{self.probe.name}[{', '.join(':' if at is None else str(at) for at in self.position)}]"


class Coverage:
    """Tests every config on the same places: at the ends, at the edges of blocks, where `leaders` stop, and samples."""

    def __init__(self, leaders: Sequence[Voter], context: Context) -> None:
        self._leaders, self._context = leaders, context
        self._data: dict[tuple[Probe, int], range] = {}  # Along an axis, what cannot be padding.
        self._needed: dict[tuple[Probe, int], range] = {}  # What a correct config uses, whatever its blocks.
        self._facts: dict[Voter, Facts] = {}
        self.responsive: set[str] = set()  # The outputs that depend on an input in some config that was tested.

    def of_data(self, voter: Voter) -> Facts:
        """Whether any output depends on each place that is not padding."""
        return {key: uses for key, uses in self._of(voter, is_padding=False).items() if key[1] == ANY_OUTPUT}

    def by_output(self, voter: Voter) -> Facts:
        """Whether each output does."""
        return {key: uses for key, uses in self._of(voter, is_padding=False).items() if key[1] != ANY_OUTPUT}

    def of_whole_inputs(self, voter: Voter) -> Facts:
        """Whether each output depends on all of an input, if on any of it."""
        found = defaultdict(list)
        for (place, name), uses in self.by_output(voter).items():
            found[place.probe, name].append(uses)
        return {key: all(uses) for key, uses in found.items() if any(uses)}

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
                is_at_edge = is_minority or any(stop % size == 0 for size in blocks)
                edges = [stop] if axis is not None else np.unravel_index(stop, place.probe.shape)
                may_be_padded = any(self._context.signs_of_padding(int(edge), voters[0]) for edge in edges)
                return is_at_edge and not may_be_padded and not self._is_length(stop, blocks)
            if (start := responses.start(axis)) > at:
                return any(start % size == 0 for size in blocks) and not self._is_length(start, [start])
        return False

    def _is_length(self, edge: int, blocks: Collection[int]) -> bool:
        """Whether the call gives an edge as a length. A block often has the size of some other axis."""
        return edge in self._context.stated and not (edge in blocks and edge in self._context.dimensions)

    def _of(self, voter: Voter, *, is_padding: bool) -> Facts:
        if voter not in self._facts:
            self._facts[voter] = dict(self._find_facts(voter))
        facts = ((key, uses) for key, uses in self._facts[voter].items() if key[0].is_within(self._data) != is_padding)
        return {key: uses for key, uses in facts if is_padding or key[0].is_within(self._needed)}

    def _find_facts(self, voter: Voter) -> Iterator[tuple[tuple[Place, str], bool]]:
        """A change that is not clear gives no fact, since another config may round it away."""
        for probe, parts in self._parts.items():
            responses, ignored, used = Responses(probe, voter.run), dict[Place, set[str]](), dict[str, Place]()
            for part in parts if responses.steady else ():
                changes, place = responses.to(part), Place(probe, part)
                self.responsive.update(changes)
                clear = [name for name in responses.steady if name in changes and changes[name].is_clear]
                yield from (((place, name), True) for name in [*clear, ANY_OUTPUT] if clear)
                used |= dict.fromkeys(clear, place)
                ignored[place] = {name for name in (*responses.steady, ANY_OUTPUT) if not _has(changes, name)}
            # An output that uses none of this input needs no second look.
            doubted = {place: names & {*used, ANY_OUTPUT} for place, names in ignored.items()}
            controls = {name: used[name] for name in set().union(*doubted.values()) if name in used}
            for name, place in controls.items():
                doubted[place].add(name)
            left = self._among_constants(probe, voter, doubted)
            blind = {
                name for name, place in controls.items() if name in left[place]
            }  # Such as a second greatest value.
            for place, names in ignored.items():
                yield from (((place, name), False) for name in sorted((names - doubted[place]) | (left[place] - blind)))

    def _among_constants(self, probe: Probe, voter: Voter, outputs: Mapping[Place, set[str]]) -> dict[Place, set[str]]:
        """Those outputs that ignore each place even among constants. A maximum ignores what other values outdo."""
        left = dict(outputs)
        for end in (end for end in (0, 1) if any(left.values())):
            responses = Responses(probe.flat(), voter.run, self._context.constants(end))
            for place, names in left.items():
                changes = responses.to(place.part) if names else {}
                left[place] = {name for name in names if not _has(changes, name)}
        return left

    @functools.cached_property
    def _parts(self) -> dict[Probe, list[Part]]:
        least, parts = _LEAST_RANDOM if self._context.is_random else 1, {}
        for rank, probe in enumerate(self._context.probes()):
            found = dict.fromkeys([*self._tails(probe), *self._edges_and_samples(probe, rank < _MOST_DETAILED)])
            parts[probe] = [part for part in found if probe.size(part) >= least]
        return parts

    def _tails(self, probe: Probe) -> Iterator[Part]:
        """The ends of an input that some leader does not use. It also notes which of those may be left out."""
        axes, spans = _axes(probe), defaultdict[int, dict[Voter, range]](dict)
        for voter in self._leaders:
            with contextlib.suppress(ProbeFailed):
                responses = Responses(probe, voter.run)
                for axis in [*axes, None] if len(axes) > 1 else axes:
                    if (stop := responses.stop(axis)) < probe.length(axis):
                        yield Part(axis, stop, probe.length(axis))
                    if axis is not None:
                        spans[axis][voter] = range(responses.start(axis), stop)
        for axis, used in spans.items():
            self._note_ends(probe, axis, used)

    def _note_ends(self, probe: Probe, axis: int, used: Mapping[Voter, range]) -> None:
        length = probe.length(axis)
        stops = {voter: span.stop for voter, span in used.items() if span.stop < length}
        if ends := [stop for voter, stop in stops.items() if self._may_end_data(stop, probe, voter)]:
            self._data[probe, axis] = range(max(ends))
        if ends := [stop for voter, stop in stops.items() if self._context.signs_of_padding(stop, voter) > 1]:
            self._needed[probe, axis] = range(min(ends))
        # The state before each chunk leaves out one chunk, of any size.
        if all(_lacks_one_block(span, length, voter) for voter, span in used.items()):
            self._needed[probe, axis] = range(max(s.start for s in used.values()), min(s.stop for s in used.values()))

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


def _lacks_one_block(used: range, length: int, voter: Voter) -> bool:
    blocks = voter.blocks.values()
    return any(used in (range(block, length), range((length - 1) // block * block)) for block in blocks)


def _has(changed: Collection[str], output: str) -> bool:
    return bool(changed) if output == ANY_OUTPUT else output in changed


def _axes(probe: Probe) -> list[int]:
    return [axis for axis, length in enumerate(probe.shape) if length > 1]


def _blocks(voters: Sequence[Voter]) -> set[int]:
    return {size for voter in voters for size in voter.blocks.values()}
