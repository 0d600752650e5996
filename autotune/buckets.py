"""Buckets: functions that give one label to all the values that should share a winner."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

Bucket = Callable[[Any], Any]


def bucket_from(name: str, rule: object) -> Bucket:
    """`rule` is "pow2", a list of edges, or a function. The first two take a shape one dimension at a time."""
    if callable(rule):
        return rule
    if isinstance(rule, str) and rule == "pow2":
        return _on_numbers(name, _next_power_of_two)
    edges = list(rule) if isinstance(rule, Iterable) and not isinstance(rule, str) else []
    if not edges or not all(isinstance(edge, numbers.Real) for edge in edges):
        raise ValueError(f'buckets[{name!r}] must be "pow2", a list of edges or a function; got {rule!r}')
    if any(low >= high for low, high in itertools.pairwise(edges)):
        raise ValueError(f"the edges in buckets[{name!r}] must be in ascending order; got {edges}")
    labels = [*edges, f">{edges[-1]}"]
    return _on_numbers(name, lambda value: labels[bisect.bisect_left(edges, value)])


def _next_power_of_two(value: float) -> int:
    if value <= 0:
        return -_next_power_of_two(-value) if value else 0
    return 1 << (math.ceil(value) - 1).bit_length()


def _on_numbers(name: str, label: Bucket) -> Bucket:
    def bucket(value: Any) -> Any:
        if type(value) is int or isinstance(value, numbers.Real):
            return label(value)
        if isinstance(value, (tuple, list)):
            return tuple(map(bucket, value))
        if value is None:
            return None
        raise TypeError(f"buckets[{name!r}] needs a number or a tensor, and {name} is {value!r}; give a function")

    return bucket
