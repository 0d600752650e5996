"""The messages between the driver and its workers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from autotune.core.entry import Entry
from autotune.store.tuned_files.index import PlacedRow
from autotune.store.tuned_files.rows import BUILD, PLACE, Row, texts

RowVersion = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything about a run except its shapes. `changes` override the options of every kernel."""

    source: Any  # An `OpSource`, or `RecordedKernels`.
    devices: Sequence[str]
    changes: Mapping[str, Any]
    retune: bool = False
    gpus: Sequence[int] | None = None
    load_factor: float | None = 1.0  # None: as many workers as keep the cores busy, given `usual_configs`.
    usual_configs: int = 1
    wants_trials: bool = False
    wants_entries: bool = False
    to_verify: Sequence[PlacedRow] | None = None  # With these, nothing is tuned.
    threshold: float = 0.05


@dataclass(frozen=True)
class DeviceGroup:
    """A model of device, with the version that its rows get for each of the op's kernels."""

    name: str
    places: frozenset[RowVersion]
    versions: frozenset[RowVersion]


@dataclass(frozen=True, kw_only=True)
class KernelResult:
    """The result for one kernel and signature. `measured` is false if it came from the cache."""

    row: Row | None  # None if no config worked.
    measured: bool
    trials: Sequence[Row] = ()
    entry: Entry | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result for one shape."""

    results: Sequence[KernelResult] = ()
    failure: str | None = None
    can_resume: bool = False  # The failure ended the process in a tuning that the next process can go on with.
    faults: Sequence[str] = ()  # The configs that crashed or hung.
    remarks: Sequence[str] = ()


@dataclass(frozen=True)
class Lost:
    """A worker is gone, or never started."""

    reason: str


Reply = DeviceGroup | Outcome | Lost


class Pool(Protocol):
    """A set of workers. Each replies with its `DeviceGroup`, then with an `Outcome` for each shape, or is `Lost`."""

    can_grow: bool

    @property
    def is_starting(self) -> bool:
        """Whether some worker has yet to make its first reply."""

    def send(self, worker: Any, shape: Any) -> None: ...

    def replies(self, timeout: float) -> list[tuple[Hashable, Reply]]: ...

    def close(self) -> None: ...


class Results(Protocol):
    """Where a driver puts its results: usually the tuned file."""

    def done_at(self, group: DeviceGroup) -> set[Any]: ...

    def has(self, signature: RowVersion) -> bool: ...

    def add(self, group: DeviceGroup, shape: Any, results: Sequence[KernelResult]) -> None: ...

    def save_if_due(self) -> None: ...

    def save(self) -> None: ...


def version_of(row: Row) -> RowVersion:
    """The cells that say how a row was tuned. A row needs no more work while they are current."""
    return texts(row, "kernel", *PLACE, *BUILD, "terms")
