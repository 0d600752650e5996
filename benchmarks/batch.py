"""`autotune run`: shapes a minute on `cpu_gemm`, and what the driver itself costs."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.batch import loading
from autotune.batch.driver import Driver
from autotune.batch.messages import Outcome, Plan
from autotune.batch.output import Output, ProfileFile
from autotune.batch.shapes import read_shapes
from autotune.batch.tuner import ShapeTuner
from autotune.tuning.policy import supervising
from benchmarks.harness import Result, in_new_process
from tests.local_cluster import local_cluster

_SHAPES = [(M, N, 256) for N in (128, 256, 384, 512) for M in (16, 64, 128, 192, 256, 512)]


def run() -> Iterator[Result]:
    yield from driver_cost()
    yield from throughput()


def throughput() -> Iterator[Result]:
    """The whole command, start-up included, with an empty cache. The peer is one local worker."""
    peer = None
    for where, workers in ("local", 1), ("local", 2), ("Dask", 1), ("Dask", 2):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            options = ["--load-factor", str(workers)]
            if where == "Dask":
                cluster = stack.enter_context(local_cluster(workers, Path(folder)))
                options = ["--scheduler", cluster.scheduler_address]
            _write_shapes(Path(folder, "shapes.csv"), _SHAPES)
            files = ["-i", f"{folder}/shapes.csv", "-o", f"{folder}/tuned.csv"]
            command = [sys.executable, "-m", "autotune", "run", "cpu_gemm", *files, *options]
            started = time.perf_counter()
            subprocess.run(
                command, env={**os.environ, "AUTOTUNE_CACHE_DIR": f"{folder}/cache"}, check=True, capture_output=True
            )
            rate = len(_SHAPES) / (time.perf_counter() - started) * 60
        peer = peer or rate
        yield Result(f"run cpu_gemm, {where}, {workers} worker(s), to 1 local", rate / peer, f"{rate:.0f} shapes/min")


def driver_cost() -> Iterator[Result]:
    """With a worker that answers at once. Slower shapes are each saved on their own, so one save is timed too."""
    small, large = (
        in_new_process(drive, count, False) | {"mib": in_new_process(drive, count, True)["mib"]}
        for count in (1_000, 10_000)
    )
    for count, cost in (1_000, small), (10_000, large):
        detail = f"{cost['seconds']:.1f} s, {cost['mib']:.1f} MiB"
        yield Result(f"driver, ms a shape at {count:,} shapes", cost["seconds"] / count * 1e3, detail, 20)
        yield Result(f"driver, ms for one save of {count:,} rows", cost["save_ms"], "")
    # Linear growth gives 1. The margin is for the noise of two separate runs.
    for name, figure in ("time", "seconds"), ("memory", "mib"):
        yield Result(f"driver, {name} a shape at 10,000 to 1,000", large[figure] / small[figure] / 10, "", 1.25, 1.0)


def drive(count: int, traced: bool) -> dict[str, float]:
    """Memory is traced, since a small run fits in pages already resident. Tracing is slow: one trial will do."""
    source, changes = loading.find("cpu_gemm"), {"isolate": False, "budget": 1 if traced else None}
    op, pool = source.load(), _InstantPool(Plan(source=source, devices=["cpu"], changes=changes, wants_trials=True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_shapes(folder / "shapes.csv", [(1 + index % 100, 1 + index // 100, 64) for index in range(count)])
        if traced:
            tracemalloc.start()
        started = time.perf_counter()
        output = Output(folder / "tuned.csv", op)
        with contextlib.redirect_stderr(io.StringIO()):
            Driver(op, read_shapes(folder / "shapes.csv", op), output, ProfileFile(folder / "profile.csv")).run(pool)
        cost = {"seconds": time.perf_counter() - started, "mib": tracemalloc.get_traced_memory()[1] / 2**20}
        assert len(output) == count
        saves = []
        for size in range(1, 10):
            output.add(pool.group, shape := (size, 1, 1, "float32"), pool.outcome(shape).results)
            started = time.perf_counter()
            output.save()
            saves.append(time.perf_counter() - started)
    return cost | {"save_ms": sorted(saves)[len(saves) // 2] * 1e3}


class _InstantPool:
    """Tunes one real shape, and gives its row and trials for every other."""

    can_grow = is_starting = False

    def __init__(self, plan: Plan) -> None:
        tuner = ShapeTuner(plan, "cpu", 2)
        with supervising(**tuner.changes) as resolutions:
            [self._finding] = tuner.tune((8, 8, 8, "float32"), resolutions).results
        self.group = tuner.group
        self._replies: list[Any] = [(0, self.group)]

    def outcome(self, shape: Any) -> Outcome:
        sizes, finding = dict(zip("MNK", shape, strict=False)), self._finding
        change = sizes | {"signature": finding.row["signature"] | sizes}
        trials = [trial | change for trial in finding.trials]
        return Outcome(results=[dataclasses.replace(finding, row=finding.row | change, trials=trials)])

    def send(self, worker: int, shape: Any) -> None:
        self._replies.append((worker, self.outcome(shape)))

    def replies(self, timeout: float) -> list[Any]:
        replies, self._replies = self._replies, []
        return replies


def _write_shapes(path: Path, shapes: list[tuple[int, int, int]]) -> None:
    path.write_text("M,N,K\n" + "".join(f"{M},{N},{K}\n" for M, N, K in shapes))
