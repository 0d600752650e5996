"""The cost of loading a winner from a large cache, against that from a small one."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from autotune import Space, autotune
from autotune.core.entry import loads
from autotune.store.cache import FileStore
from benchmarks.harness import Result, host_us


def run() -> Iterator[Result]:
    @autotune(Space(BLOCK=list(range(16))), key=["n"])
    def fill(out: torch.Tensor, n: int, BLOCK: int) -> None:
        out.fill_(n)

    def load_from(folder: Path) -> None:
        os.environ["AUTOTUNE_CACHE_DIR"] = str(folder)
        fill.cache.clear()
        fill(out, 0)

    out, before = torch.zeros(4), os.environ["AUTOTUNE_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as root:
        folders = {count: Path(root, str(count)) for count in (10, 10_000)}
        for count, folder in folders.items():
            load_from(folder)
            entry = loads(next(folder.rglob("*.json")).read_bytes())
            for n in range(1, count):
                key = dataclasses.replace(entry.key, signature={**entry.key.signature, "n": n})
                FileStore(folder).commit(key, dataclasses.replace(entry, key=key))
        us = host_us({str(count): lambda folder=folder: load_from(folder) for count, folder in folders.items()}, 30, 20)
        assert fill.report.source == "cache"
    os.environ["AUTOTUNE_CACHE_DIR"] = before
    detail = f"{us['10000']:.0f} µs, and {us['10']:.0f} µs among 10"
    yield Result("first call of a signature, among 10,000 entries", us["10000"] / us["10"], detail, 1.1)
