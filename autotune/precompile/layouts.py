"""Takes the numbers out of a recorded call's layout, and makes data-free arguments that have other numbers."""

import enum
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autotune.core.call import copy_descriptor, is_descriptor
from autotune.core.fingerprint import Json
from autotune.core.hollow import Hollow
from autotune.recording.layout import Layout

Place = tuple[str | int, ...]  # An argument's name, and the way to a number inside it.
Point = Mapping[Place, int]


class Kind(enum.IntEnum):
    """What a number is, in the order in which numbers are explained by earlier ones."""

    SIDE = enum.auto()  # Of a tensor.
    INTEGER = enum.auto()  # An argument that the binary gets at each launch.
    CONSTEXPR = enum.auto()  # Or a launch option.
    STRIDE = enum.auto()  # Of a tensor; also its offset in a storage.
    ALIGNMENT = enum.auto()


@dataclass
class RecordedCall:
    """One distinct call. Calls with an equal `form` differ only in `numbers`, in `flags` and in floats."""

    arguments: Mapping[str, Json]
    grid: Json
    numbers: dict[Place, int] = field(default_factory=dict)
    kinds: dict[Place, Kind] = field(default_factory=dict)
    flags: list[Json] = field(default_factory=list)  # Booleans, and floats that are compiled in.
    form: str = ""

    @classmethod
    def of(cls, line: Mapping[str, Any], passed_at_launch: Collection[str]) -> "RecordedCall":
        call = cls(line["arguments"], line["grid"])
        kinds = {name: Kind.INTEGER if name in passed_at_launch else Kind.CONSTEXPR for name in call.arguments}
        call.form = repr([(name, *call._take((name,), call.arguments[name], kinds[name])) for name in sorted(kinds)])
        return call

    def values(self, point: Point, examples: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with the numbers of `point`. What JSON cannot hold is from `examples`, or a `LookupError`."""
        return {name: self._make((name,), value, point, examples.get(name)) for name, value in self.arguments.items()}

    def _take(self, place: Place, value: Any, kind: Kind) -> Iterator[object]:
        """Note the numbers and flags in a value, and yield the rest."""
        if type(value) is int:
            self.numbers[place], self.kinds[place] = value, kind
        elif isinstance(value, bool) or (isinstance(value, float) and kind is Kind.CONSTEXPR):
            self.flags.append(value)
        if isinstance(value, (int, float)):
            yield type(value)
        elif isinstance(value, list):
            yield [list(self._take((*place, index), item, kind)) for index, item in enumerate(value)]
        elif isinstance(value, dict) and "fields" not in value:
            for name, item in ({"offset": 0, **value} if "alignment" in value else value).items():
                if name != "storage":
                    yield name, *self._take((*place, name), item, _KINDS.get(name, kind))
        else:
            yield value

    def _make(self, place: Place, value: Any, point: Point, example: Any) -> Any:
        def part(name: str, example: Any = None) -> Any:
            return self._make((*place, name), value[name], point, example)

        if place in point:
            return point[place]
        if isinstance(value, list):
            like = example if isinstance(example, tuple) and len(example) == len(value) else [None] * len(value)
            items = [self._make((*place, index), item, point, like[index]) for index, item in enumerate(value)]
            return like._make(items) if hasattr(like, "_make") else tuple(items)
        if isinstance(value, str):  # An enum is recorded as text too, as is a float that is not finite.
            is_example = example is not None and Layout().of(example) == value
            return example if is_example else float(value) if value in ("inf", "-inf", "nan") else value
        if not isinstance(value, dict):
            return value
        if "alignment" in value:
            moved = point[offset := (*place, "offset")] - self.numbers[offset]
            address = (part("alignment") + moved) % 16
            return hollow(value["dtype"], part("shape"), part("strides"), value["device"], address)
        if "array" in value:
            shape, dtype = part("shape"), value["dtype"].removeprefix("torch.")
            return hollow(dtype, shape, torch.empty(shape, device="meta").stride(), "cuda", 0)
        if "descriptor" in value and is_descriptor(example):
            sizes = {name: list(part(name)) for name in ("shape", "strides", "block_shape")}
            vars(descriptor := copy_descriptor(example)).update(sizes, base=part("descriptor", example.base))
            return descriptor
        if "reinterpreted" in value and str(getattr(example, "dtype", None)) == value["dtype"]:
            return type(example)(part("reinterpreted"), example.dtype)
        if ("fields" in value and example is not None) or Layout().of(example) == value:
            return example
        raise LookupError(f"no value was kept for its argument {place[0]}")


_KINDS = {
    "shape": Kind.SIDE,
    "strides": Kind.STRIDE,
    "offset": Kind.STRIDE,
    "alignment": Kind.ALIGNMENT,
    "block_shape": Kind.CONSTEXPR,
}


@functools.lru_cache(maxsize=1 << 12)
def hollow(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: str, address: int) -> Hollow:
    meta = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
    return Hollow.like(meta, torch.device(device if device == "cpu" else f"{device}:0"), address)


def shown(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
