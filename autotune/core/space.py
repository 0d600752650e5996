"""`Space`: many configs, written as the values that each parameter can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from autotune.core.call import Call, Callback
from autotune.core.fingerprint import Json, encode

MOST_POINTS = 10_000_000


@dataclass(frozen=True)
class Product:
    """Every combination of the axes' values that all the filters accept."""

    axes: Mapping[str, tuple[Any, ...]]
    filters: tuple[Callback, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    @property
    def encoded(self) -> dict[str, list[Json]]:
        return {name: encode(axis) for name, axis in self.axes.items()}

    def points(self) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*self.axes.values()):
            point = dict(zip(self.axes, values, strict=True))
            if self.accepts(point, None):
                yield point

    def accepts(self, point: Mapping[str, Any], call: Call | None) -> bool:
        """Whether all filters accept a point. With no call, filters that need a kernel argument are skipped."""
        if call is None:
            return all(f(None, point) for f in self.filters if not f.takes_all and {*f.required} <= {*point})
        values = {**call.named, **point} if self.filters else point
        return all(f(call, values) for f in self.filters)

    def decode(self, encoded: Mapping[str, Json]) -> dict[str, Any] | None:
        """The point that a file stores as `encoded`, or None if this product lacks it. Nothing is enumerated."""
        return None if (number := self.number_of(encoded)) is None else self.point(number)

    @property
    def numbers(self) -> range:
        """The points' numbers, in the order of iteration. A value that an axis repeats counts once."""
        return range(math.prod(len(values) for _, values, _, _ in self._digits))

    def point(self, number: int) -> dict[str, Any]:
        return {name: values[number // stride % len(values)] for name, values, _, stride in self._digits}

    def number_of(self, encoded: Mapping[str, Json]) -> int | None:
        if encoded.keys() != self.axes.keys():
            return None
        try:
            return sum(positions[repr(encoded[name])] * stride for name, _, positions, stride in self._digits)
        except KeyError:
            return None

    @functools.cached_property
    def _digits(self) -> list[tuple[str, list[Any], dict[str, int], int]]:
        """Each axis's name, its distinct values, their positions by encoding, and its step in a point's number."""
        digits, stride = [], 1
        for name, axis in reversed(list(self.axes.items())):
            distinct: dict[str, Any] = {}
            for value in axis:
                distinct.setdefault(repr(encode(value)), value)
            digits.append((name, list(distinct.values()), dict(zip(distinct, itertools.count())), stride))
            stride *= len(distinct)
        return digits[::-1]


class Space:
    """The product of the given values: `Space(BLOCK=[64, 128], num_warps=[4, 8])` has four configs.

    `.where(f)` filters a space and `+` joins two. Iterating yields dicts, and applies the filters that name
    only parameters; those that name a kernel's arguments apply when it is called.
    """

    hashed_products: int | None = None  # If set, later products are left out of the hash that stored rows hold.

    def __init__(self, /, **values: Iterable[Any]) -> None:
        if not values:
            raise ValueError("a Space needs at least one parameter, as in Space(BLOCK=[64, 128])")
        sized = {name: _sized(name, axis) for name, axis in values.items()}
        _refuse_past_limit(math.prod(map(_length, sized.values())))
        self.products: tuple[Product, ...] = (Product({name: tuple(axis) for name, axis in sized.items()}),)

    def where(self, allowed: Callable[..., object]) -> Space:
        """The configs for which `allowed` is true. It names the parameters and kernel arguments it wants."""
        callback = Callback("where", allowed)
        return _joined(Product(product.axes, (*product.filters, callback)) for product in self.products)

    @staticmethod
    def of_products(products: Iterable[tuple[Mapping[str, Iterable[Any]], Iterable[Callable[..., object]]]]) -> Space:
        """The space of these axes and filters, as a recording stores them."""
        spaces = (functools.reduce(Space.where, filters, Space(**axes)) for axes, filters in products)
        return _joined(product for space in spaces for product in space.products)

    def _completed(self, values: Mapping[str, Any]) -> Space:
        """This space, with these values for the parameters that it does not set."""
        fixed = {name: (value,) for name, value in values.items()}
        return _joined(Product(fixed | dict(product.axes), product.filters) for product in self.products)

    def __add__(self, other: Space) -> Space:
        if not isinstance(other, Space):
            return NotImplemented
        return _joined((*self.products, *other.products))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for position, product in enumerate(self.products):
            for point in product.points():
                if not any(_holds(earlier, point) for earlier in self.products[:position]):
                    yield point

    def __len__(self) -> int:
        if len(self.products) == 1 and not self.products[0].filters:
            return self.products[0].size
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True  # Without this, a truth test would walk the whole space.

    def __repr__(self) -> str:
        return " + ".join(
            f"Space({', '.join(f'{name}={list(axis)}' for name, axis in product.axes.items())})"
            + ".where(...)" * len(product.filters)
            for product in self.products
        )


def _joined(products: Iterable[Product]) -> Space:
    space = Space.__new__(Space)
    space.products = tuple(products)
    _refuse_past_limit(sum(product.size for product in space.products))
    return space


def _holds(product: Product, point: Mapping[str, Any]) -> bool:
    same_names = point.keys() == product.axes.keys()
    return same_names and all(point[name] in product.axes[name] for name in point) and product.accepts(point, None)


def _sized(name: str, axis: Any) -> Any:
    if isinstance(axis, (str, bytes, Mapping)) or not isinstance(axis, Iterable):
        raise TypeError(f"Space({name}=...) takes a list of values; write {name}=[{axis!r}]")
    if isinstance(axis, (set, frozenset)):
        axis = sorted(axis, key=lambda value: (len(repr(value)), repr(value)))  # The same order in every run.
    elif hasattr(axis, "tolist"):  # Triton takes Python's integers, not NumPy's.
        axis = axis.tolist()
    elif not isinstance(axis, Sized):
        axis = list(itertools.islice(axis, MOST_POINTS + 1))
    if not _length(axis):
        raise ValueError(f"Space({name}=...) has no values, so the space would be empty")
    return axis


def _length(axis: Sized) -> int:
    try:
        return len(axis)
    except OverflowError:  # A range longer than a machine word.
        return MOST_POINTS + 1


def _refuse_past_limit(points: int) -> None:
    if points > MOST_POINTS:
        raise ValueError(
            f"this Space has {points:,} points before filtering, and the limit is {MOST_POINTS:,}; "
            "give fewer values, or join smaller spaces with +"
        )
