"""`Op`, which tells batch tuning how to run one operation on a shape."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.frontend.kernel import TunedKernel

Shape = tuple[Any, ...]  # A value for each of an op's columns.


def _is_list_of(kind: Any, items: object) -> bool:
    return isinstance(items, Sequence) and not isinstance(items, str) and all(isinstance(item, kind) for item in items)


@dataclass(frozen=True)
class Column:
    """A column of a shape file: whole numbers from `least` up, or one of `choices`. With no default it is required."""

    name: str
    _: KW_ONLY
    default: Any = None
    choices: Sequence[str | bool | float] = ()
    least: int = 1
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _is_list_of(str, self.aliases):
            raise TypeError(f"a column has a name, and its aliases are a tuple of names; got {self!r}")
        if not _is_list_of((str, int, float), self.choices):
            raise TypeError(f'the choices of {self.name} are a tuple of strings or numbers, such as ("float16",)')
        is_size = type(self.default) is int and self.default >= self.least
        if self.default is not None and not (self.default in self.choices if self.choices else is_size):
            raise ValueError(f"the default of {self.name}, {self.default!r}, is not a value that it can take")


BATCH = Column("B", default=1)


class Op:
    """A subclass sets `columns` and `kernels`, and defines `run`. A `shape` has an attribute for each column."""

    name: str  # In the tuned file. The class's name, unless it is set.
    columns: Sequence[Column | str] = ()  # A string is a required size.
    kernels: Sequence[Any] = ()  # The decorated kernels that `run` calls.
    order: Sequence[str] = ()  # The columns that rows are sorted by first. The others follow as declared.
    devices: Sequence[str] = ("cuda", "cpu")  # The first that a machine has is used.
    layouts: Mapping[str, Callable[..., Any]] = {}  # For `autotune export --format`.
    column_hints: Mapping[str, str] = {}  # What to tell a user who gives one of these columns, which the op lacks.
    # Adds the column `B`, and runs the shapes where it is over 1. The op's own rows stay current, which they would not
    # if `run` or `kernels` changed. It is not inherited, since a subclass may run something else.
    batch_op: Op | None = None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.batch_op = vars(cls).get("batch_op")

    def run(self, shape: Any, device: str) -> None:
        """Make inputs on `device`, and call the kernels once."""
        raise NotImplementedError

    def validate(self, shape: Any) -> None:
        """Raise ValueError if the values do not go together."""

    def flops(self, shape: Any, launch: Any) -> float | None:
        """The floating-point operations of one launch. `launch.kernel` and `launch.signature` identify the launch."""
        return None

    def bytes(self, shape: Any, launch: Any) -> float | None:
        """The fewest bytes that one launch must read and write."""
        return None


def columns_of(op: Op) -> list[Column]:
    return [column if isinstance(column, Column) else Column(column) for column in _declared(op)]


def names_of(op: Op) -> list[str]:
    return [column if isinstance(column, str) else column.name for column in _declared(op)]


def parts_of(op: Op) -> list[Op]:
    """The ops that run this op's shapes: itself, and its `batch_op`."""
    return [op, op.batch_op] if op.batch_op else [op]


def part_for(op: Op, shape: Any) -> Op:
    """The op whose `run`, `flops` and `bytes` apply to this shape."""
    return op.batch_op if op.batch_op and shape.B > 1 else op


def with_batch(op: Op, stored: Shape) -> Shape:
    """A row's shape. A row that was written before the op had a `batch_op` is for a batch of one."""
    return (*stored[:-1], 1) if op.batch_op and stored[-1] is None else stored


@functools.lru_cache(maxsize=4096)
def plain(heading: str) -> str:
    """A heading without case, spaces or punctuation, so that `top_k`, `TopK` and `top k` match."""
    return re.sub(r"[\s_'-]", "", unicodedata.normalize("NFKC", heading).lower())


def spellings(column: Column) -> set[str]:
    return {plain(name) for name in (column.name, *column.aliases)}


def named(op: Op, shape: Shape) -> SimpleNamespace:
    return SimpleNamespace(**dict(zip(names_of(op), shape, strict=True)))


def show(op: Op, shape: Shape) -> str:
    return ", ".join(f"{name}={value}" for name, value in zip(names_of(op), shape, strict=True))


def sort_key(op: Op) -> Callable[[Shape], Shape]:
    names = names_of(op)
    places = [names.index(name) for name in dict.fromkeys([*op.order, *names])]
    return lambda shape: tuple([shape[place] for place in places])


def kernels_of(op: Op) -> list[TunedKernel]:
    """An op's decorated kernels, unwrapped from any `@triton.heuristics`."""
    from autotune.frontend.kernel import TunedKernel  # It imports torch.

    found = []
    for kernel in op.kernels:
        inner = kernel
        while not isinstance(inner, TunedKernel) and hasattr(inner, "fn"):
            inner = inner.fn
        if not isinstance(inner, TunedKernel):
            raise TypeError(f"kernels holds {kernel!r:.80}, which is not decorated with @autotune")
        found.append(inner)
    return found


def _declared(op: Op) -> Sequence[Column | str]:
    return (*op.columns, BATCH) if op.batch_op else op.columns
