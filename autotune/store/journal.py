"""The journal, which records trials as they start and end, so that another process can resume the tuning.

The file is append-only, with one JSON object on each line. A line that cannot be read is skipped.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.base import forks
from autotune.core.config import Config, config_id
from autotune.core.entry import DamagedEntry, Record, read_record, record_fields
from autotune.core.faults import CRASH_LIMIT
from autotune.core.fingerprint import Json
from autotune.core.former_hashes import as_current

FORMAT = 1
_LARGEST_BYTES = 256 << 20


@dataclass
class Recovered:
    """What earlier processes wrote in a journal, by config id."""

    records: dict[str, Record] = field(default_factory=dict)
    suspects: dict[str, Mapping[str, Json]] = field(default_factory=dict)  # Compiling or running when a process ended.
    crashes: Counter[str] = field(default_factory=Counter)  # How many of those ends were crashes, and not Ctrl-C.
    alone: set[str] = field(default_factory=set)  # The only suspect of the latest crash that it was in.


class Journal:
    """One tuning's journal, open inside a `with` block. File errors never raise, and with no `path` nothing is kept.

    `terms` identifies the settings under which a measurement stays valid. Unless `is_ours`, the last writer may be
    alive, so the file is only read, and the configs that are running do not count as crashed.
    """

    def __init__(self, path: Path | None, terms: str, *, is_ours: bool = True) -> None:
        self._path, self._terms = path if is_ours else None, terms
        self._file: int | None = None
        self._lock = forks.lock()
        self.recovered = Recovered() if path is None else _recover(path, terms, is_ours)

    def __enter__(self) -> Journal:
        forks.in_child(self, Journal._leave_to_parent)
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._write({"format": FORMAT, "terms": self._terms}, before="\n")  # The last line may be cut short.
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        self.close(interrupted=error is not None and not issubclass(error, Exception))

    def close(self, *, interrupted: bool = False) -> None:
        """Record that the tuning did not crash."""
        self._write({"exit": "interrupted" if interrupted else "in order"})
        self._close_file()

    def _leave_to_parent(self) -> None:
        """Keep a child that a trial has forked from writing to the journal, or deleting it, on its way out."""
        self._path = None
        self._close_file()

    def _close_file(self) -> None:
        with self._lock:
            file, self._file = self._file, None
            if file is not None:
                with contextlib.suppress(OSError):
                    os.close(file)

    @property
    def is_kept(self) -> bool:
        return self._file is not None

    def started(self, config: Config) -> None:
        """Record that this config is about to be compiled or run."""
        self._write({"started": config.encoded})

    def paused(self, config: Config) -> None:
        """Record that this config's step has ended without a result."""
        self._write({"paused": config.encoded})

    def ended(self, record: Record) -> None:
        self._write({"ended": record_fields(record)})

    def mark_faulty(self, config: Config) -> None:
        """Record that this config corrupted the CUDA context."""
        self._write({"accused": config.encoded})

    def heartbeat(self) -> None:
        """Show the processes that wait for this tuning that it is alive."""
        self._write({})

    def discard(self) -> None:
        """Delete the journal, once its trials are stored elsewhere."""
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _write(self, event: Mapping[str, Json], before: str = "") -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._file is not None:
                os.write(self._file, f"{before}{json.dumps(event)}\n".encode())


def _recover(path: Path, terms: str, last_is_dead: bool) -> Recovered:
    recovered = Recovered()
    running: dict[str, Mapping[str, Json]] = {}
    latest: dict[str, Mapping[str, Json]] = {}  # Damaged memory may end a process just after the step that did it.
    is_readable = holds = False

    def suspect(configs: Mapping[str, Mapping[str, Json]], crashes: int) -> None:
        recovered.suspects |= configs
        recovered.crashes.update(dict.fromkeys(configs, crashes))
        recovered.alone = recovered.alone | {*configs} if len(configs) == 1 else recovered.alone - {*configs}
        running.clear()
        latest.clear()

    for event in _events(path):
        match event:
            case {"format": version}:
                suspect(running or latest, 1)
                is_readable, holds = version == FORMAT, event.get("terms") == terms
            case _ if not is_readable:
                pass
            case {"started": dict(config)}:
                running[config_id(config)] = config
            case {"paused": dict(config)}:
                running.pop(config_id(config), None)
                latest = {config_id(config): config}
            case {"accused": dict(config)}:
                suspect({config_id(config): config}, CRASH_LIMIT)
            case {"exit": "interrupted"}:
                suspect(running, 0)
            case {"exit": _}:
                suspect({}, 0)
            case {"ended": fields}:
                with contextlib.suppress(DamagedEntry):
                    record = read_record(fields)
                    for configs in running, latest, recovered.suspects:
                        configs.pop(record.id, None)
                    if holds or record.is_dangerous:
                        recovered.records[record.id] = record
    suspect(running or latest, int(last_is_dead))
    return recovered


def _events(path: Path) -> Iterator[Json]:
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines() if path.stat().st_size <= _LARGEST_BYTES else ():
            with contextlib.suppress(ValueError, RecursionError):
                yield as_current(json.loads(line))
