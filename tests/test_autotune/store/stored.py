"""Cache entries with chosen contents, written by the real store."""

import os
import time

from autotune.core.entry import Entry, Key, Record
from autotune.core.fingerprint import digest
from autotune.store.cache import FileStore


def trial(us=None, *, status="ok", metric=None, message="", **config):
    checked = "reference" if status == "ok" else "none"
    return Record(
        config=config, status=status, us=us, spread_us=None, metric=metric, message=message, check="", checked=checked
    )


def key(kernel="add", *, code="v1", device="H100", compiler="triton 3.9", signature=None):
    return Key(kernel=kernel, code=digest(code), device=device, compiler=compiler, signature=signature or {"n": 8})


def store(root, kernel="add", *, trials=None, winner=None, days_old=0, **where):
    """Gives the entry's path. The winner is the fastest trial, unless one is given."""
    trials = [trial(4.0, BLOCK=16), trial(2.0, BLOCK=32)] if trials is None else trials
    winner = winner or min((each for each in trials if each.status == "ok"), key=lambda each: each.us, default=None)
    entry = Entry(
        key=key(kernel, **where),
        timer="race",
        space="",
        declared_count=len(trials),
        declared="",
        seconds=1.5,
        winner=winner and winner.id,
        records=tuple(trials),
        revision=None,
    )
    FileStore(root).commit(entry.key, entry)
    return aged(FileStore(root).path(entry.key), days_old)


def aged(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path
