"""What passes between the driver and the processes that tune."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from autotune.batch.loading import OpSource
from autotune.batch.op import Shape
from autotune.core.entry import Entry
from autotune.store.tuned_files.rows import BUILD, PLACE, Row, texts

RowVersion = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All of a run but its shapes. `changes` are to the options of every kernel."""

    source: OpSource
    devices: Sequence[str]
    changes: Mapping[str, Any]
    retune: bool = False
    gpus: Sequence[int] | None = None
    load_factor: float = 1.0
    wants_trials: bool = False
    wants_entries: bool = False


@dataclass(frozen=True)
class DeviceGroup:
    """A model of device, and the stamps that its rows get: one for each of the op's kernels."""

    name: str
    places: frozenset[RowVersion]
    versions: frozenset[RowVersion]


@dataclass(frozen=True, kw_only=True)
class KernelResult:
    """What came of one kernel and signature. It is not `measured` if it was in the cache."""

    row: Row | None  # None if no config worked.
    measured: bool
    trials: Sequence[Row] = ()
    entry: Entry | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What came of one shape."""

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
    """Workers. Each replies first with its `DeviceGroup`, then with an `Outcome` for each shape, until it is `Lost`."""

    can_grow: bool

    @property
    def is_starting(self) -> bool:
        """Whether some worker has yet to make its first reply."""

    def send(self, worker: Any, shape: Shape) -> None: ...

    def replies(self, timeout: float) -> list[tuple[Hashable, Reply]]: ...

    def close(self) -> None: ...


def version_of(row: Row) -> RowVersion:
    """A row needs no more work while its stamp is current."""
    return texts(row, "kernel", *PLACE, *BUILD, "terms")
