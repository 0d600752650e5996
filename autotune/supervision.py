"""For a tool that calls other people's kernels in order to tune them: set their options, and see what they chose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune import modes
from autotune.cache.entry import Entry, Key
from autotune.results import Report


@dataclass(frozen=True)
class Resolution:
    """What came of one signature. There is no `entry` if nothing was measured, and no `report.best` if it failed."""

    key: Key
    entry: Entry | None
    report: Report


@dataclass(frozen=True)
class Supervisor:
    changes: Mapping[str, Any]
    resolutions: list[Resolution] = field(default_factory=list)


@contextlib.contextmanager
def supervising(*, retune: bool = False, **changes: Any) -> Iterator[list[Resolution]]:
    """Every kernel tunes with these changes to its `Options`, whatever the mode, and ignores tuned files.

    The list gets an item for each signature that is met, also if its tuning raises `TuningError`.
    """
    supervisor = Supervisor(changes)
    with modes.entering(modes.Mode("retune" if retune else "tune", supervisor)):
        yield supervisor.resolutions
