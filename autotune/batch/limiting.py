"""`run --max-configs`: tunes the shapes, times the likeliest configs at all of them, and writes those it keeps."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from autotune.batch.driver import Summary
from autotune.batch.max_configs import choose
from autotune.batch.messages import DeviceGroup, KernelResult, Plan, RowVersion
from autotune.batch.op import Shape
from autotune.batch.output import Output
from autotune.core.entry import Entry, Record
from autotune.core.fingerprint import digest
from autotune.core.times import known
from autotune.prediction.subset import best_subsets
from autotune.store.tuned_files.export import Kept
from autotune.store.tuned_files.rows import Row
from autotune.store.tuned_files.times_cell import add_bugs, record_to_serve, with_times

_CANDIDATES_FOR_EACH_KEPT = 4


class Collected:
    """Takes a driver's results in place of the tuned file, which must never hold more configs than were asked for."""

    def __init__(self) -> None:
        self.results: list[tuple[DeviceGroup, Shape, KernelResult]] = []

    @property
    def entries(self) -> list[Entry]:
        found = (result.entry for *_, result in self.results)
        return list({entry.key.id: entry for entry in found if entry and entry.winner}.values())

    def done_at(self, group: DeviceGroup) -> set[Shape]:
        return set()

    def has(self, signature: RowVersion) -> bool:
        return False

    def add(self, group: DeviceGroup, shape: Shape, results: Sequence[KernelResult]) -> None:
        self.results += [(group, shape, result) for result in results]

    def save(self) -> None:
        pass

    save_if_due = save


def run(drive: Callable[[Plan, Collected], Summary], plan: Plan, output: Output, most: int) -> Summary:
    """Nothing is written if a shape fails or the time runs out. The cache has what was done."""
    plan = dataclasses.replace(plan, wants_entries=True)
    summary = drive(plan, tuned := Collected())
    if summary.failures or summary.left:
        return summary
    changes = {**plan.changes, "also_try": dict(_candidates(tuned.entries, most))}
    second = drive(dataclasses.replace(plan, changes=changes, retune=False, wants_trials=True), timed := Collected())
    summary = dataclasses.replace(second, faults=list(dict.fromkeys(summary.faults + second.faults)))
    if summary.failures or summary.left:
        return summary
    kept = choose(timed.entries, most, _weights(timed.entries))
    # Of the shapes that share a signature, the row is that of the one that was tuned.
    first = {(group, shape) for group, shape, result in tuned.results if result.measured}
    results = sorted(timed.results, key=lambda each: each[:2] not in first)
    rows = [(group, shape, r.row, _limited_row(r, kept)) for group, shape, r in results if r.row]
    unserved = (e for e in timed.entries if record_to_serve(e, kept[e.key.kernel, e.key.build]) is None)
    add_bugs((row for *_, row in rows if row), unserved)
    output.replace_kernels(rows)
    return summary


def _weights(entries: Sequence[Entry]) -> dict[str, float]:
    return {entry.key.id: entry.calls or 1 for entry in entries}


def _candidates(entries: Sequence[Entry], most: int) -> Iterator[tuple[str, list[Record]]]:
    """For each key's id, the configs that might be kept."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.key.kernel, entry.key.build].append(entry)
    for group in groups.values():
        subsets = best_subsets(group, _CANDIDATES_FOR_EACH_KEPT * most, _weights(group))
        ids = frozenset[str]().union(*(subset.ids for subset in subsets))
        records = list({r.id: r for entry in group for r in entry.records if known(r.config).id in ids}.values())
        yield from ((entry.key.id, records) for entry in group)


def _limited_row(result: KernelResult, kept: Kept) -> Row | None:
    entry, winning = result.entry, result.row
    assert entry is not None and winning is not None
    limit = kept[entry.key.kernel, entry.key.build]
    if (record := record_to_serve(entry, limit)) is None:
        return None
    trial = result.trials[entry.records.index(record)]
    row = {column: trial.get(column, cell) for column, cell in winning.items()}
    # With other terms, a run without the limit does not take the row for done.
    row["terms"] = digest(f"{winning['terms']} limited")
    return with_times(row, entry, limit)
