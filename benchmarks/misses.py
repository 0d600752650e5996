"""The cost of a call that has no stored winner, against that of loading a winner, in a large cache."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from autotune import Space, TuningError, autotune, mode
from autotune.core.entry import dumps, loads
from autotune.store.cache import FileStore
from benchmarks.harness import Result, host_us, in_new_process
from tests.support import peak_mib

_OUT = torch.zeros(4)


def run() -> Iterator[Result]:
    logging.getLogger("autotune").setLevel(logging.ERROR)
    first = {}
    for count in 1_000, 10_000:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AUTOTUNE_CACHE_DIR=folder):
            _fill(Path(folder), count)
            first[count] = in_new_process(first_miss)
            if count == 10_000:
                yield from _later_misses(count)
    for at, name, unit in (0, "time", "s"), (1, "memory", "MiB"):
        small, large = (figures[at] for figures in first.values())
        detail = f"{large:.1f} {unit}, and {small:.1f} {unit}"
        yield Result(f"first miss: {name} at 10,000 entries over 1,000", large / small, detail, 10)


def first_miss() -> tuple[float, float]:
    logging.getLogger("autotune").setLevel(logging.ERROR)
    with mode("cached"):
        (kernel := _kernel())(_OUT, *_sizes(1))
        before, start = peak_mib(), time.perf_counter()
        kernel(_OUT, *_sizes(-1))
        return time.perf_counter() - start, peak_mib() - before


def _later_misses(count: int) -> Iterator[Result]:
    kernel, stored, new = _kernel(), iter(map(_sizes, range(count))), map(_sizes, itertools.count(count))

    def miss() -> None:
        with contextlib.suppress(TuningError):
            kernel(_OUT, *next(new))

    for name, limit in ("cached", 2), ("strict", 10):
        with mode(name):
            us = host_us({"hit": lambda: kernel(_OUT, *next(stored)), "miss": miss}, 30, 20)
        detail = f"{us['miss']:.0f} µs, and {us['hit']:.0f} µs"
        yield Result(f"a later miss under {name}, over a hit from disk", us["miss"] / us["hit"], detail, limit)


def _kernel() -> Any:
    @autotune(Space(A=[16, 32, 64, 128], B=[16, 32, 64, 128]), key=["m", "n", "k"], check=False, iters=1)
    def fill(out: torch.Tensor, m: int, n: int, k: int, A: int, B: int) -> None:
        out.fill_(m)

    return fill


def _sizes(number: int) -> tuple[int, int, int]:
    rng = random.Random(str(number))
    return rng.randint(1, 8192), rng.randint(1, 8192), rng.randint(1, 8192)


def _fill(folder: Path, count: int) -> None:
    """Store entries whose times have tile waste and waves, so that the predictor has all its work to do."""
    _kernel()(_OUT, *_sizes(0))
    entry, store = loads(next(folder.rglob("*.json")).read_bytes()), FileStore(folder)
    for m, n, k in map(_sizes, range(count)):
        key, records = dataclasses.replace(entry.key, signature={**entry.key.signature, "m": m, "n": n, "k": k}), []
        for record in entry.records:
            a, b = record.config.values()
            waves = math.ceil(math.ceil(m / a) * math.ceil(n / b) / 108)
            records.append(dataclasses.replace(record, us=5 + waves * k * (a + 16) * (b + 16) / 1e5))
        winner = min(records, key=lambda record: record.us).id
        store.path(key).write_text(dumps(dataclasses.replace(entry, key=key, records=tuple(records), winner=winner)))
