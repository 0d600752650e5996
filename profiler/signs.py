"""What a config's own values show about it: overflow, gaps, indices that miss the extremes, repeated random numbers."""

import itertools
import math

import torch

from profiler.agreement import extremes_at, lines_of, repeats_every
from profiler.ballots import Context, Facts, Voter
from profiler.probes import Results

_LEAST_STRIDES = 3
_LEAST_INDICES, _LONG = 4, 256


class Signs:
    """`sizes` are the integer parameters of all the configs."""

    def __init__(self, context: Context, sizes: set[int]) -> None:
        self._context, self._sizes = context, sizes

    def has_numbers(self, voter: Voter) -> Facts:
        """Whether each output is free of NaN and infinity. Minus infinity is a usual value for a mask."""
        facts: Facts = {}
        for name, result in voter.run({}).items():
            output, values = self._context.output(name), result.double()
            gaps = output.written(result) & (values.isnan() | values.isposinf())
            may_be_poison = output.before is None and not values.isposinf().any()
            if not (may_be_poison and self._may_be_padding(gaps, voter)):
                facts[None, name] = not gaps.any()
        return facts

    def has_no_gaps(self, voter: Voter) -> Facts:
        """Whether each output's values are neither a stride apart, nor end with the first block."""
        facts: Facts = {}
        for name, result in voter.run({}).items():
            values = self._context.output(name).has_values(result)
            if values.any() and not self._context.is_reduced(name, result):
                ends = not self._may_be_padding(~values, voter) and {*_starts(~values)} & {*voter.blocks.values()}
                facts[None, name] = not ends and max(map(_stride, lines_of(values)), default=0) <= 1
        return facts

    def finds_extremes(self, voter: Voter) -> Facts:
        """Whether each output holds the indices of each input's greatest or least values. Another shape may be parts.

        A few integers could point at extremes by chance, unless the input is long, and noise has broken its ties.
        """
        results = {} if self._context.is_random else voter.run({})
        few = [name for name, each in results.items() if each.numel() < _LEAST_INDICES and not each.is_floating_point()]
        facts = _extremes({name: results[name] for name in results if name not in few}, self._context.inputs)
        probes = self._context.probes() if few else ()
        if long := {probe.name: probe.jittered(0) for probe in probes if max(probe.shape) >= _LONG}:
            facts |= _extremes({name: each for name, each in voter.run(long).items() if name in few}, long)
        return facts

    def has_unlike_blocks(self, voter: Voter) -> Facts:
        """Whether each output varies from block to block on constant inputs, as random numbers and positions do."""
        inputs = self._context.constants()
        results = voter.run(inputs) if inputs else {}
        repeats = {(size, name): repeats_every(size, results[name]) for name in results for size in self._sizes}
        # To repeat after another config's block shows nothing.
        return {key: not each for key, each in repeats.items() if not each or key[0] in voter.sizes.values()}

    def _may_be_padding(self, gaps: torch.Tensor, voter: Voter) -> bool:
        """Whether gaps begin within a block of a length in the call."""
        block, lengths = max(voter.blocks.values(), default=1), self._context.stated.difference(gaps.shape)
        return any(0 <= start - length < block for start in _starts(gaps) for length in lengths)


def _extremes(results: Results, inputs: Results) -> Facts:
    facts: Facts = {}
    for (name, out), (source, x) in itertools.product(results.items(), inputs.items()):
        picked = extremes_at(out, x)
        # Where an input has few different values, any integers may point at its extremes.
        if picked is None or float(torch.isin(x.double(), picked).double().mean()) ** out.numel() <= 1 / _LONG:
            facts[(source, out.shape), name] = picked is not None
    return facts


def _starts(gaps: torch.Tensor) -> list[int]:
    """Where the gaps begin, along each axis whose start is free of them."""
    return [int(line.nonzero()[0]) for line in lines_of(gaps) if line.any() and not line[0]]


def _stride(line: torch.Tensor) -> int:
    """The step of which every distance in a mask is a multiple, or 0 if there are too few."""
    distances = line.nonzero().flatten().diff()
    return math.gcd(*distances.unique().tolist()) if len(distances) >= _LEAST_STRIDES else 0
