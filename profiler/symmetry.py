"""Finds the reorderings of a call's inputs that a config's results follow or ignore.

A kernel treats the rows of a batch alike, and the terms of a sum. A bug that depends on the config treats blocks
unalike, so the buggy config has fewer of these symmetries than a correct one.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from profiler.ballots import Context
from profiler.dependence import Results, Run
from profiler.tensors import bits, is_constant
from profiler.tolerance import Tolerance, default_tolerance, mismatches

_MOST_LENGTHS, _LONGEST, _LEAST_GROUP = 6, 1 << 24, 8
_TIPPED = 0.002  # The share of elements that another order of rounding may change entirely.
_SAME_TOTAL = 1e-3  # As a share of the values' norm.

Order = Mapping[int, torch.Tensor]  # For the axes of each length, the indices in their new order.


class Symmetries(NamedTuple):
    """Each member is a reordering and an output."""

    of_values: set[Hashable]  # The output stays as it is, or is reordered in the same way.
    of_totals: set[Hashable]  # Its total stays, as with partial sums.


def symmetries(run: Run, orders: Sequence[Order], context: Context) -> Symmetries:
    inputs, found = context.movable(), Symmetries(set(), set())
    # Zeros have every symmetry, and are more often a bug than an answer.
    plain = {name: values for name, (values, _) in _changes(run, inputs, context).items() if values.any()}
    for number, order in enumerate(orders):
        reordered = {name: _reordered(values, order) for name, values in inputs.items()}
        for name, (after, tolerance) in _changes(run, reordered, context).items():
            if name not in plain or (before := plain[name]).shape != after.shape:
                continue
            wrong = (mismatches(after, each, tolerance).sum() for each in (before, _reordered(before, order)))
            if any(count <= _TIPPED * after.numel() for count in wrong):
                found.of_values.add((number, name))
            if abs(after.double().sum() - before.double().sum()) < _SAME_TOTAL * torch.linalg.vector_norm(before):
                found.of_totals.add((number, name))
    return found


def orders_for(context: Context) -> Iterator[Order]:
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


def _reordered(values: torch.Tensor, order: Order) -> torch.Tensor:
    moved = bits(values)  # CUDA cannot index every dtype.
    for axis, size in enumerate(values.shape):
        moved = moved.index_select(axis, order[size].to(values.device)) if size in order else moved
    return moved.view(values.dtype)


def _changes(run: Run, inputs: Results, context: Context) -> dict[str, tuple[torch.Tensor, Tolerance]]:
    """What a launch adds to each output, or stores in it, and how closely that can be compared."""
    changes = {}
    for name, result in run(inputs).items():
        values = result.double().nan_to_num(0.0, 0.0, 0.0)
        if name in inputs:
            values = (values - inputs[name].double()).where(values != 0, 0.0)
        else:
            values = values.where(context.output(name).written(result), 0.0)
        if values.numel():
            changes[name] = values, default_tolerance(result.dtype, on_gpu=result.is_cuda)
    return changes
