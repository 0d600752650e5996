"""The changes to a call's inputs that a config's results follow or ignore.

A kernel treats the rows of a batch alike, and the terms of a sum. A bug that depends on the config treats blocks
unalike, or mixes padding into the data, so the buggy config has fewer of these symmetries than a correct one.
"""

import functools
from collections.abc import Iterator, Mapping

import torch

from profiler.ballots import ANY_OUTPUT, REDUCTION, Context, Facts, Voter
from profiler.probes import Results
from profiler.tensors import bits, is_constant
from profiler.tolerance import Tolerance, default_tolerance, mismatches

_MOST_LENGTHS, _LONGEST, _LEAST_GROUP = 6, 1 << 24, 8
_MOST_SHIFTED = 2
_TIPPED = 0.002  # The share of elements that another order of rounding may change entirely.
_SAME_TOTAL = 1e-3  # As a share of the values' norm.
_FEW_VALUES = 1, 2, 3, 4

Order = Mapping[int, torch.Tensor]  # For the axes of each length, the indices in their new order.


class Symmetries:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._orderings: dict[Voter, tuple[Facts, Facts]] = {}

    def of_values(self, voter: Voter) -> Facts:
        """Whether each output stays as it is when the inputs are reordered, or is reordered in the same way."""
        return self._reorder(voter)[0]

    def of_totals(self, voter: Voter) -> Facts:
        """That, and whether its total stays, as with partial sums."""
        return self.of_values(voter) | self._reorder(voter)[1]

    def of_shifts(self, voter: Voter) -> Facts:
        """Whether each output moves evenly as a constant is added to an input. Padding with zeros does not move."""
        facts: Facts = {}
        for probe in [each for each in self._context.probes() if not each.is_mask][:_MOST_SHIFTED]:
            others = self._context.constants()
            shifted = (others | {probe.name: probe.shifted(share)} for share in (0, 0.5, 1))
            low, middle, high = (self._changes(voter, inputs) for inputs in shifted)
            for name, (values, dtype) in middle.items():
                is_comparable = all(name in end and end[name][0].shape == values.shape for end in (low, high))
                if is_comparable and dtype.is_floating_point and values.any():  # A shift makes ties, so indices jump.
                    even = (low[name][0] + high[name][0]) / 2
                    rounding = default_tolerance(dtype, probe.dtype, on_gpu=values.is_cuda)
                    if (holds := _are_close(values, even, rounding)) or not _are_close(values, even, _wider(rounding)):
                        facts[probe, name] = holds
        return facts

    def of_means(self, voter: Voter) -> Facts:
        """Whether each output gives back the value of a constant input, as a mean, a maximum or attention does."""
        facts: Facts = {}
        for probe in self._context.probes():
            level = float((constant := probe.constant()).flatten()[0])
            for name, (values, dtype) in self._changes(voter, {probe.name: constant}).items():
                rounding = default_tolerance(dtype, on_gpu=values.is_cuda)
                given = values[values.abs() > rounding.relative * abs(level)]  # The rest may be zeros, rounded.
                if not dtype.is_floating_point or not len(given):
                    continue
                # One value throughout an output of the input's size may be a rightly scaled copy.
                may_be_copy = REDUCTION * len(given) > constant.numel() and _is_all(given, float(given[0]), rounding)
                if _is_all(given, level, rounding):
                    facts[probe, name] = True
                elif not may_be_copy and not _is_all(given, level, _wider(rounding)):
                    facts[probe, name] = False
        return facts

    def of_constants(self, voter: Voter) -> Facts:
        """Whether each output has only a few different values when every input is constant."""
        facts: Facts = {}
        inputs = self._context.constants()
        for name, (values, dtype) in self._changes(voter, inputs).items() if inputs else ():
            ordered, rounding = values.flatten().sort().values, default_tolerance(dtype, on_gpu=values.is_cuda)
            steps = ordered.diff() > rounding.relative * (ordered[1:].abs() + ordered.abs().max() / 100)
            facts |= {(most, name): int(steps.sum()) < most for most in _FEW_VALUES if values.any()}
        return facts

    def of_margins(self, voter: Voter) -> Facts:
        """Whether each output ignores the memory after the inputs."""
        if not (inputs := self._context.movable()):
            return {}
        plain = {name: result.clone() for name, result in voter.run(inputs).items()}
        again = voter.run(inputs).items()
        steady = [name for name, value in again if self._context.output(name).is_close(value, plain.get(name, value))]
        with self._context.filling_margins():
            results = voter.run(inputs)
        names = results.keys() & plain.keys() & {*steady}
        return {(name, ANY_OUTPUT): self._context.output(name).is_close(results[name], plain[name]) for name in names}

    def _reorder(self, voter: Voter) -> tuple[Facts, Facts]:
        if voter in self._orderings:
            return self._orderings[voter]
        inputs = self._context.movable()
        plain = self._changes(voter, inputs) if self._orders else {}
        of_values: Facts = {}
        of_totals: Facts = {}
        for number, order in enumerate(self._orders):
            moved = {name: reordered(values, order) for name, values in inputs.items()}
            for name, (after, dtype) in self._changes(voter, moved).items():
                before = plain[name][0] if name in plain else after.new_zeros(0)
                # Zeros have every symmetry, and are more often a bug than an answer.
                is_comparable = before.shape == after.shape and bool(before.any())
                tolerance = default_tolerance(dtype, on_gpu=after.is_cuda)
                expected = (before, reordered(before, order)) if is_comparable else ()
                of_values[number, name] = any(_are_close(after, each, tolerance) for each in expected)
                is_kept = abs(after.sum() - before.sum()) < _SAME_TOTAL * torch.linalg.vector_norm(before)
                of_totals[("total", number), name] = is_comparable and bool(is_kept)
        return self._orderings.setdefault(voter, (of_values, of_totals))

    @functools.cached_property
    def _orders(self) -> list[Order]:
        return list(_orders_for(self._context))

    def _changes(self, voter: Voter, inputs: Results) -> dict[str, tuple[torch.Tensor, torch.dtype]]:
        """What a launch adds to each output, or stores in it."""
        changes = {}
        for name, result in voter.run(inputs).items():
            values = result.double().nan_to_num(0.0, 0.0, 0.0)
            if name in inputs:
                values = (values - inputs[name].double()).where(values != 0, 0.0)
            else:
                values = values.where(self._context.output(name).written(result), 0.0)
            if values.numel():
                changes[name] = values, result.dtype
        return changes


def _are_close(first: torch.Tensor, second: torch.Tensor, tolerance: Tolerance) -> bool:
    return int(mismatches(first, second, tolerance).sum()) <= _TIPPED * first.numel()


def _is_all(values: torch.Tensor, value: float, tolerance: Tolerance) -> bool:
    return not mismatches(values, torch.full_like(values, value), tolerance).any()


def _wider(tolerance: Tolerance) -> Tolerance:
    return Tolerance(relative=4 * tolerance.relative, absolute=4 * tolerance.absolute)


def _orders_for(context: Context) -> Iterator[Order]:
    """For each length, a shuffle and a reversal of all axes of that length. Then the reversal of every axis."""
    inputs = context.movable()
    fixed = [values for name, values in context.inputs.items() if name not in inputs and not is_constant(values)]
    sizes = {size for values in inputs.values() for size in values.shape if 1 < size <= _LONGEST}
    lengths = {length for length in context.lengths() if length > 0} - context.dimensions
    generator, reversals = torch.Generator().manual_seed(0), {}
    for size in sorted(sizes.difference(*(values.shape for values in fixed)))[-_MOST_LENGTHS:]:
        # Any other integer of the call may be where data ends, or the size of a group. Nothing moves past those.
        starts = torch.zeros(size, dtype=torch.bool, device="cpu")
        for length in lengths:
            starts[length :: length if length >= _LEAST_GROUP and size % length == 0 else size] = True
        parts = starts.cumsum(0)
        moves = torch.randperm(size, generator=generator, device="cpu"), torch.arange(size, device="cpu").flip(0)
        shuffle, reversals[size] = (each[parts[each].argsort(stable=True)] for each in moves)
        yield from ({size: shuffle}, {size: reversals[size]})
    if len(reversals) > 1:  # A convolution, or heads that share keys, has only this one.
        yield reversals


def reordered(values: torch.Tensor, order: Order) -> torch.Tensor:
    moved = bits(values)  # CUDA cannot index every dtype.
    for axis, size in enumerate(values.shape):
        moved = moved.index_select(axis, order[size].to(values.device)) if size in order else moved
    return moved.view(values.dtype)
