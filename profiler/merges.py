"""The ways in which a caller merges partial results: by a sum, an extreme, a softmax's weights or scales."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Parts:
    """One config's outputs as floats, with NaN where nothing was written, and its integer parameters."""

    outputs: Mapping[str, torch.Tensor]
    sizes: Collection[int]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.outputs[name]


class Merge(NamedTuple):
    name: str
    apply: Callable[[Parts], torch.Tensor]
    is_distinct: bool = True  # False if it may make two layouts agree though the caller merges them otherwise.
    is_sum: bool = False  # Such a merge would not even bring two layouts close by chance.
    slack: Callable[[Parts], torch.Tensor] | None = None  # The error that the format itself allows in each element.


def merges_of(name: str, axis: int | None, weights: Sequence[str], *, is_reduced: bool) -> Iterator[Merge]:
    """The merges of an output whose parts lie along `axis`. Each of `weights` has one value for each of its rows."""
    yield Merge("total", lambda parts: parts[name].nansum())
    if axis is None:
        return
    yield Merge("sum", lambda parts: parts[name].nansum(axis), is_sum=True)
    yield Merge("norm", lambda parts: parts[name].square().nansum(axis).sqrt(), is_distinct=False)
    yield Merge("mean", lambda parts: parts[name].nanmean(axis), is_distinct=False)
    yield Merge("maximum", lambda parts: _or_least(parts[name]).amax(axis), is_distinct=False)
    yield Merge("minimum", lambda parts: -_or_least(-parts[name]).amax(axis), is_distinct=False)
    yield Merge("log-sum-exp", lambda parts: _or_least(parts[name]).logsumexp(axis), is_sum=is_reduced)
    states: list[tuple[str, str | None, bool]] = [(top, None, True) for top in weights]
    states += [(*pair, is_divided) for pair in itertools.permutations(weights, 2) for is_divided in (False, True)]
    for base, state in itertools.product((math.e, 2.0), states):
        yield Merge("softmax-weighted sum", functools.partial(_softmax, name, axis, base, *state), is_sum=True)


def dequantising(codes: str, scales: str) -> Merge:
    """Integer codes times the scale of their group, which is right to within half a step."""
    steps = functools.partial(_steps, codes, scales)
    return Merge(
        "dequantised value", lambda parts: parts[codes] * steps(parts), slack=lambda parts: steps(parts).abs() / 2
    )


def _steps(codes: str, scales: str, parts: Parts) -> torch.Tensor:
    """The scale of each code, if the scales form a table of groups or tiles of the codes. Otherwise NaN."""
    table: torch.Tensor
    rows, table = (torch.atleast_2d(parts[name]).flatten(0, -2) for name in (codes, scales))
    if parts[scales].ndim < 2:
        rows = rows.reshape(1, -1)
    elif table.numel() % len(rows) == 0 and parts[scales].ndim > parts[codes].ndim:
        table = table.reshape(len(rows), -1)
    for axis, size in enumerate(rows.shape):
        count = int((~table.isnan()).sum(axis).max())
        groups = [group for group in (size // max(count, 1), *parts.sizes) if group and -(-size // group) == count]
        if not groups:
            return torch.full_like(parts[codes], math.nan)
        group = next((each for each in groups if each in parts.sizes), groups[0])
        table = table.index_select(axis, torch.arange(size, device=table.device) // group)
    return table.reshape(parts[codes].shape)


def _softmax(
    name: str, axis: int, base: float, top: str, total: str | None, is_divided: bool, parts: Parts
) -> torch.Tensor:
    """Attention from each split's output and its log-sum-exp, or its maximum and its sum of exponentials."""
    if any(parts[weight].shape != parts[name].shape[:-1] for weight in (top, total or top)):
        return parts[name].new_zeros(0)
    scales = (_or_least(parts[top]) * math.log(base)).softmax(axis)
    shares = scales if total is None else scales * parts[total]
    return (parts[name] * (shares if is_divided else scales)[..., None]).nansum(axis) / shares.nansum(axis)[..., None]


def _or_least(values: torch.Tensor) -> torch.Tensor:
    return values.where(~values.isnan(), -math.inf)
