"""What the commands print: cache entries as text and as JSON."""

import datetime
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from autotune.base.text import assignments, best_of, count, duration, factor, printable, telling_apart
from autotune.core.advice import advice_on
from autotune.core.entry import record_fields
from autotune.core.results import aligned, cells
from autotune.store.query import Stored, by_version


def show(lines: Iterable[str]) -> None:
    """Print lines, escaping what the terminal cannot encode, and ignoring a closed pipe."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def listing(found: Sequence[Stored]) -> Iterator[str]:
    for group in by_version(found):
        key = group[0].entry.key
        yield printable(f"{key.kernel} on {key.device}, {key.compiler}, code {key.code}")
        names = telling_apart([each.entry.key.signature for each in group])
        rows = [["id", "tuned", "trials", "failed", "time", "", "signature -> best"]]
        for each in group:
            entry = each.entry
            counts = str(len(entry.records)), str(len(each.failures))
            choice = f"{assignments(entry.key.signature, names) or '()'} -> {best_of(each.best)}"
            time, mark = duration(each.us), "stale" if each.stale else ""
            rows.append([entry.key.id, f"{_written(each):%Y-%m-%d %H:%M}", *counts, time, mark, choice])
        yield from aligned(rows)
        yield ""
    stale = sum(each.stale for each in found)
    yield count(len(found), "entry", "entries") + (f", {stale:,} stale" if stale else "")


def details(stored: Stored) -> Iterator[str]:
    entry, key, best = stored.entry, stored.entry.key, stored.best
    facts = {
        "kernel": key.kernel,
        "signature": assignments(key.signature),
        "device": key.device,
        "compiler": key.compiler,
        "code": key.code + (" (stale)" if stored.stale else ""),
        "tuned": f"{_written(stored):%Y-%m-%d %H:%M}, in {duration(entry.seconds * 1_000_000)}",
        "best": best_of(best) + (f" (checked: {stored.winner.checked})" if stored.winner else ""),
        **({"gain": f"{factor(entry.gain)} the speed of the baseline"} if entry.gain else {}),
        "file": str(stored.path),
    }
    for name, fact in facts.items():
        yield printable(f"{name:<11}{fact}")
    yield ""
    yield from aligned(cells(stored.ranking, best))
    yield from map(printable, advice_on(stored.ranking, best))
    yield ""


def as_json(found: Sequence[Stored], *, with_trials: bool) -> str:
    return json.dumps([_described(each, with_trials) for each in found], indent=1)


def _described(stored: Stored, with_trials: bool) -> Any:
    key, winner = stored.entry.key, stored.winner
    described = {
        "id": key.id,
        **{name: getattr(key, name) for name in ("kernel", "signature", "device", "compiler", "code")},
        "best": stored.best,
        "us": stored.us,
        "checked": winner and winner.checked,
        "tried": len(stored.entry.records),
        "failed": len(stored.failures),
        "seconds": stored.entry.seconds,
        "tuned": _written(stored).isoformat(timespec="seconds"),
        "stale": stored.stale,
        "path": str(stored.path),
    }
    if with_trials:
        described["trials"] = [record_fields(record) for record in stored.entry.records]
    return json.loads(json.dumps(described), parse_constant=lambda _: None)  # NaN is not JSON.


def _written(stored: Stored) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(stored.written).astimezone()
