"""The cell of a row that holds the times of the signature's other configs, for predicting.

It has a format number of its own, so that a release that cannot read it still serves the row's winner.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable

from autotune.core.entry import Entry, Key, Record
from autotune.core.fingerprint import Json
from autotune.core.times import BUGS, FAILURES, Known, Outcome, Times, known
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.rows import TIMES, Row

FORMAT = 1


class UnreadableTimes(ValueError):
    pass


def record_to_serve(entry: Entry, limit: Collection[str] | None = None) -> Record | None:
    """The entry's winner; or, given the ids of the configs that `--max-configs` keeps, the best of those."""
    return next((record for record in entry.stand_ins() if limit is None or known(record.config).id in limit), None)


def with_times(row: Row, entry: Entry, limit: Collection[str] | None = None) -> Row:
    """The row of `record_to_serve(entry, limit)`, with the entry's times."""
    if limit is not None:
        usable = [record for record in entry.stand_ins() if known(record.config).id in limit]
        failed = [r for r in entry.records if r.status in BUGS or (r.status != "ok" and known(r.config).id in limit)]
        entry = dataclasses.replace(entry, winner=usable[0].id, records=(*usable, *failed))
    times = Times.of(entry)
    tables = _tables(zip(times.configs, times.outcomes, strict=True))
    return row | {TIMES: {"format": FORMAT, **({} if limit is None else {"limited": True}), "tables": tables}}


def add_bugs(rows: Iterable[Row], without_row: Iterable[Entry]) -> None:
    """Note the bugs of signatures that get no row in the first row of their kernel, so that they are not predicted."""
    bugs: dict[str, dict[str, tuple[Known, Outcome]]] = {}
    for entry in without_row:
        found = ((known(record.config), record.status) for record in entry.records if record.status in BUGS)
        bugs.setdefault(entry.key.kernel, {}).update({config.id: (config, status) for config, status in found})
    for row in rows:
        if trials := bugs.pop(row["kernel"], None):
            row[TIMES] |= {"elsewhere": _tables(trials.values())}


def _tables(trials: Iterable[tuple[Known, Outcome]]) -> list[Json]:
    return [
        [list(names), *([*config.encoded.values(), outcome] for config, outcome in alike)]
        for names, alike in itertools.groupby(trials, key=lambda trial: tuple(trial[0].encoded))
    ]


def is_limited(row: Row) -> bool:
    return isinstance(cell := row.get(TIMES), dict) and cell.get("limited") is True


def read_times(key: Key, cell: Json) -> Times:
    if not isinstance(cell, dict) or not is_number(version := cell.get("format")):
        raise UnreadableTimes("it is not a JSON object with a format")
    if version != FORMAT:
        raise UnreadableTimes(f"it has format {version}, and this release reads {FORMAT}")
    if not isinstance(tables := cell.get("tables"), list):
        raise UnreadableTimes("it has no list of tables")
    others = cell.get("elsewhere")
    return Times(key, *_read_tables(tables), _read_tables(others)[0] if isinstance(others, list) else ())


def _read_tables(tables: list[Json]) -> tuple[list[Known], list[Outcome]]:
    configs, outcomes = list[Known](), list[Outcome]()
    for table in tables:
        names = table[0] if isinstance(table, list) and table else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UnreadableTimes("a table does not start with the names of its parameters")
        for trial in table[1:]:
            if not isinstance(trial, list) or len(trial) != len(names) + 1 or not _is_outcome(trial[-1]):
                raise UnreadableTimes(f"{trial!r:.60} is not a value for each parameter, and then a time or a status")
            configs.append(known(dict(zip(names, trial, strict=False))))
            outcomes.append(trial[-1])
    return configs, outcomes


def _is_outcome(value: Json) -> bool:
    return 0 <= value < 1e300 if is_number(value) else value in FAILURES
