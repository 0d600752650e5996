"""The ways in which a caller merges partial results: by a sum, an extreme, or the weights of a softmax."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

Parts = Mapping[str, torch.Tensor]  # Outputs as floats, with NaN where nothing was written.


class Merge(NamedTuple):
    name: str
    apply: Callable[[Parts], torch.Tensor]
    is_distinct: bool = True  # False if it may make two layouts agree though the caller merges them otherwise.


def merges_of(name: str, axis: int | None, weights: Sequence[str]) -> Iterator[Merge]:
    """The merges of an output whose parts lie along `axis`. Each of `weights` has one value for each of its rows."""
    yield Merge("total", lambda parts: parts[name].nansum())
    if axis is None:
        return
    yield Merge("sum", lambda parts: parts[name].nansum(axis))
    yield Merge("mean", lambda parts: parts[name].nanmean(axis), False)
    yield Merge("maximum", lambda parts: _or_least(parts[name]).amax(axis), False)
    yield Merge("minimum", lambda parts: -_or_least(-parts[name]).amax(axis), False)
    yield Merge("log-sum-exp", lambda parts: _or_least(parts[name]).logsumexp(axis), False)
    states: list[tuple[str, str | None, bool]] = [(top, None, True) for top in weights]
    states += [(*pair, is_divided) for pair in itertools.permutations(weights, 2) for is_divided in (False, True)]
    for base, state in itertools.product((math.e, 2.0), states):
        yield Merge("softmax-weighted sum", functools.partial(_softmax, name, axis, base, *state))


def _softmax(
    name: str, axis: int, base: float, top: str, total: str | None, is_divided: bool, parts: Parts
) -> torch.Tensor:
    """Attention from each split's output and its log-sum-exp, or its maximum and its sum of exponentials."""
    scales = (_or_least(parts[top]) * math.log(base)).softmax(axis)
    shares = scales if total is None else scales * parts[total]
    return (parts[name] * (shares if is_divided else scales)[..., None]).nansum(axis) / shares.nansum(axis)[..., None]


def _or_least(values: torch.Tensor) -> torch.Tensor:
    return values.where(~values.isnan(), -math.inf)
