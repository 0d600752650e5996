"""Works out from some calls which numbers can vary freely, and how the others follow from those.

Where the calls leave a doubt, a number is taken to be free. That costs binaries, and the opposite a compile in serving.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from autotune.core.options import next_power_of_two
from autotune.precompile.layouts import Kind, Place, Point

Rule = Callable[[Point], int]
_LEAST_REACH = 32  # So that a size that was always small still gets to be a multiple of 16.
_LARGEST_FACTOR = 4096  # The largest power of two whose multiples are told from other sizes.


@dataclass
class Variation:
    """How the numbers of some calls vary. Those in none of the fields keep the values of a recorded call."""

    free: dict[Place, list[int]] = field(default_factory=dict)  # With the values to try.
    rules: dict[Place, Rule] = field(default_factory=dict)  # Each reads only free numbers and earlier rules' results.
    names: dict[Place, Place] = field(default_factory=dict)  # For a free side, an integer argument that follows it.
    factors: set[Place] = field(default_factory=set)  # The free numbers that are multiplied by each other.
    settings: list[Place] = field(default_factory=list)  # The constexprs that varied, and follow from no size.
    fixing: list[Place] = field(default_factory=list)  # Those of them that are a size, and so keep it from varying.

    def at(self, base: Point, values: Point) -> Point:
        point = {**base, **values}
        for place, rule in self.rules.items():
            point[place] = rule(point)
        return point


def variation_of(
    points: Sequence[Point], kinds: Mapping[Place, Kind], tops: Point, imagined: Sequence[Point] = ()
) -> Variation:
    """`tops` has the ends of buckets. `imagined` points show what varies together, and not how far."""
    every, found = [*points, *imagined], Variation()
    columns = {place: [point[place] for point in every] for place in kinds}
    columns = {place: column for place, column in columns.items() if len(set(column)) > 1}
    sizes = [place for place in columns if kinds[place] <= Kind.INTEGER]
    steps: dict[Place, set[int]] = {}  # By free size: it is divided by these.
    is_counted = False
    for place in sorted(columns, key=lambda place: (kinds[place], -max(map(abs, columns[place])))):
        kind, column = kinds[place], columns[place]
        if kind is Kind.CONSTEXPR:
            passed = [columns[size] for size in sizes if kinds[size] is Kind.INTEGER]
            if rule := next(_fitting(_roundings(column, sizes, columns, passed), every, column), None):
                found.rules[place], is_counted = rule, is_counted or getattr(rule, "func", None) is _blocks
            else:
                found.settings.append(place)
                found.fixing += [place] * any(_ratio(column, columns[size]) is not None for size in sizes)
        elif kind is Kind.ALIGNMENT:
            if twin := next((other for other in found.free if columns[other] == column), None):
                found.rules[place] = functools.partial(_multiple, Fraction(1), (twin,))
            else:
                found.free[place] = sorted(set(column))
        elif product := next(_products(column, list(steps), columns), None):
            ratio, factors = product
            found.rules[place] = functools.partial(_multiple, ratio, factors)
            found.factors.update(factors if len(factors) > 1 else ())
            steps[factors[0]].add(ratio.denominator)
            if kind is Kind.INTEGER and kinds[factors[0]] is Kind.SIDE:
                found.names[factors[0]] = place  # The smallest comes last.
        elif kind is not Kind.STRIDE:
            steps[place] = {1}
    for place, divisors in steps.items():
        seen = [point[place] for point in points]
        ends = [top for other, top in tops.items() if columns.get(other) == columns[place]]
        reach = min(max(_LEAST_REACH, next_power_of_two(max(seen)), *ends), 2**64 - 1)
        values = {step * value for step in divisors for value in _telling_values(max(_LEAST_REACH, reach // step))}
        counted = range(1, min(reach, _LARGEST_FACTOR) + 1) if is_counted else ()
        found.free[place] = sorted({*values, *counted, reach, min(seen)})
    return found


def doubled(point: Point, kinds: Mapping[Place, Kind], place: Place) -> Point:
    """A call in which one size is twice as large, and so is all that seems to be made of it."""
    size, result = point[place], dict(point)
    sides = [side for side, kind in kinds.items() if kind is Kind.SIDE and point[side] == size]
    changed = {place, *sides}
    made_of_it = {size}
    for *tensor, _, axis in sides:
        own = point.get((*tensor, "strides", axis), math.inf)
        parts = {each: point[each] for each in kinds if each[:-2] == tuple(tensor)}
        outer = {each: stride for each, stride in parts.items() if each[-2] == "strides" and stride > own}
        changed |= outer.keys()
        made_of_it |= {*outer.values(), math.prod(side for each, side in parts.items() if each[-2] == "shape")}
    changed |= {each for each, kind in kinds.items() if kind is Kind.INTEGER and point[each] in made_of_it}
    rounded = next_power_of_two(size)
    changed |= {each for each, kind in kinds.items() if kind is Kind.CONSTEXPR and point[each] == rounded}
    return result | {each: 2 * point[each] for each in changed}


def _telling_values(reach: int) -> Iterator[int]:
    """Between each two powers of two: a value for each power of two that can be the largest to divide it."""
    yield from range(1, 17)
    for power in (1 << exponent for exponent in range(4, reach.bit_length())):
        lower = (1 << exponent for exponent in range(min(power, 2 * _LARGEST_FACTOR).bit_length() - 1))
        yield from (value for value in (power - 1, power, *(power + part for part in lower)) if value <= reach)


def _products(
    column: Sequence[int], free: Sequence[Place], columns: Mapping[Place, Sequence[int]]
) -> Iterator[tuple[Fraction, tuple[Place, ...]]]:
    """The ways in which a column is a fixed multiple of one free size, or of the product of two or three."""
    for count in 1, 2, 3:
        for factors in itertools.combinations_with_replacement(free, count):
            product = [math.prod(values) for values in zip(*(columns[each] for each in factors), strict=True)]
            if (ratio := _ratio(column, product)) is not None and (count == 1 or ratio.denominator == 1):
                yield ratio, factors


def _ratio(column: Sequence[int], other: Sequence[int]) -> Fraction | None:
    top, bottom = next(((y, x) for y, x in zip(column, other, strict=True) if x), (0, 0))
    is_fixed = bottom and all(y * bottom == x * top for y, x in zip(column, other, strict=True))
    return Fraction(top, bottom) if is_fixed else None


def _roundings(
    column: Sequence[int], sizes: Sequence[Place], columns: Mapping[Place, Sequence[int]], passed: list[list[int]]
) -> Iterator[Rule]:
    """The rules that might give a constexpr: the next power of two of a size, within limits, or a count of blocks."""
    low, high = min(column), max(column)
    for size in sizes:
        # A constexpr that was never seen to round a size is that size, unless the binary is given the size as well.
        if _ratio(column, columns[size]) is None or columns[size] in passed:
            powers = list(map(next_power_of_two, columns[size]))
            yield functools.partial(
                _power, size, low if min(powers) < low else 1, high if max(powers) > high else 2**64
            )
    for size in sizes:
        if _ratio(column, columns[size]) is None:
            yield from (functools.partial(_blocks, size, 1 << exponent) for exponent in range(20, 0, -1))


def _fitting(rules: Iterator[Rule], points: Sequence[Point], column: Sequence[int]) -> Iterator[Rule]:
    return (rule for rule in rules if all(rule(point) == value for point, value in zip(points, column, strict=True)))


def _multiple(ratio: Fraction, factors: Sequence[Place], point: Point) -> int:
    return -(-ratio.numerator * math.prod(point[factor] for factor in factors) // ratio.denominator)


def _power(size: Place, low: int, high: int, point: Point) -> int:
    return min(max(next_power_of_two(point[size]), low), high)


def _blocks(size: Place, block: int, point: Point) -> int:
    return -(-point[size] // block)
