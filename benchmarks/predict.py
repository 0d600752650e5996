"""The share of the best speed that shapes get without having been tuned, through the decorator, on recorded times."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import logging
import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

from autotune import autotune, mode
from autotune.cli import main
from autotune.core.entry import Key, distance
from benchmarks.harness import Result
from benchmarks.recorded import Recorded

Shape = tuple[Any, ...]

_SEEDS, _SCORED = range(5), 300
_SHAPE_COLUMNS = 5  # M, N, K, dtype and layout. Parameters follow, and then `time_ms`.
_TARGETS = {
    (30, "cache"): (0.935, 0.96),
    (30, "file"): (0.935, 0.96),
    (200, "cache"): (0.968, 0.985),
    (200, "file"): (0.968, 0.985),
    (200, "4 configs"): (0.955, 0.975),
    (200, "budget=3"): (0.99, 0.997),
}


class _Subject:
    """A factory with recorded times, whose names tell nothing. A config that failed on a shape does not build there."""

    def __init__(self, ms: Mapping[Shape, Mapping[Shape, float]]) -> None:
        self.ms, self._latest = ms, 0.0
        self._configs = list(dict.fromkeys(config for times in ms.values() for config in times))

    def kernel(self, **options: Any) -> Any:
        def note(ms: float) -> None:
            self._latest = ms

        def factory(shape: Shape, **config: int) -> Any:
            ms = self.ms[shape][tuple(config.values())]
            return lambda: note(ms)

        def do_bench(launch: Any, quantiles: object) -> float:
            launch()
            return self._latest

        configs = [{f"p{at}": value for at, value in enumerate(config)} for config in self._configs]
        return autotune(configs, factory=True, check=False, do_bench=do_bench, workers=1, **options)(factory)

    def share(self, kernel: Any, shape: Shape) -> float:
        kernel(shape)()
        return min(self.ms[shape].values()) / self._latest

    def winner(self, kernel: Any, shape: Shape) -> Shape:
        kernel(shape)()
        return tuple(kernel.report.best.values())


def run(folder: Path) -> Iterator[Result]:
    if not (paths := sorted(folder.glob("*.csv.gz"))):
        raise SystemExit(f"{folder} holds no *.csv.gz")
    shares: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        subject = _Subject(_read(path))
        for count, seed in ((count, seed) for count in (30, 200) for seed in _SEEDS):
            for way, found in _served(subject, *_split(list(subject.ms), count, seed), in_all_ways=count == 200):
                shares[count, way][path.name.partition(".")[0]] += found
    for (count, way), by_file in shares.items():
        pooled = [share for found in by_file.values() for share in found]
        detail = "; ".join([_worst(pooled), *(f"{name} {mean(each):.3f}" for name, each in by_file.items())])
        targets = _TARGETS.get((count, way), (None, None))
        yield Result(f"predict, {count} tuned: {way}", mean(pooled), detail, *targets, higher_is_better=True)


def moe(folder: Path) -> Iterator[Result]:
    """Every second or sixth size is tuned, with 20 trials or 100, and the others are predicted."""
    paths = {int(path.name[1:].partition(".")[0]): path for path in (folder / "triton_moe_H100").glob("m*.csv.gz")}
    if not paths:
        raise SystemExit(f"{folder} holds no triton_moe_H100/m*.csv.gz")
    spaces = {(size,): Recorded(paths[size]) for size in sorted(paths)}
    subject = _Subject(
        {size: {tuple(c.values()): s.us[c.id] / 1e3 for c in s.configs if s.us[c.id]} for size, s in spaces.items()}
    )
    sizes = list(spaces)
    for step, budget in (2, 20), (2, 100), (6, 20):
        shares = defaultdict(list)
        for start in range(step):
            tuned = sizes[start::step]
            for way, found in _served(subject, tuned, [size for size in sizes if size not in tuned], budget=budget):
                shares[way] += found
        nearest = mean(shares["nearest winner"])
        detail = f"{_worst(shares['cache'])}; file {mean(shares['file']):.3f}; nearest winner {nearest:.3f}"
        name = f"predict, MoE: {len(tuned)} tuned with {budget} trials"
        yield Result(name, mean(shares["cache"]), detail, round(nearest - 0.0005, 3), higher_is_better=True)


def _served(
    subject: _Subject, tuned: Sequence[Shape], scored: Sequence[Shape], *, in_all_ways: bool = False, **options: Any
) -> Iterator[tuple[str, list[float]]]:
    """Tune some shapes in an empty cache. Yields each way of serving the other shapes, and the shares that they get."""

    def cached(**more: Any) -> list[float]:
        with mode("cached"):
            kernel = subject.kernel(**options, **more)
            return [subject.share(kernel, shape) for shape in scored]

    def export(name: str, *flags: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["export", f"{folder}/{name}", *flags]) == 0
        os.environ["AUTOTUNE_CONFIGS"] = f"{folder}/{name}"

    logging.getLogger("autotune").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AUTOTUNE_CACHE_DIR=f"{folder}/cache"):
        kernel = subject.kernel(**{"budget": 1000, **options})
        winners = {shape: subject.winner(kernel, shape) for shape in tuned}
        yield "nearest winner", [_nearest_winners_share(subject.ms[shape], shape, winners) for shape in scored]
        yield "cache", cached()
        export("all.csv")
        yield "file", cached(cache_results=False)
        if in_all_ways:
            kernel, shares = subject.kernel(budget=3, cache_results=False), []
            for shape in scored:
                shares.append(subject.share(kernel, shape))
                kernel.cache.clear()  # No scored shape may learn from another.
            yield "budget=3", shares
            export("four.csv", "--max-configs", "4")
            yield "4 configs", cached(cache_results=False)


def _nearest_winners_share(ms: Mapping[Shape, float], shape: Shape, winners: Mapping[Shape, Shape]) -> float:
    """The first release's rule. It broke ties by a hash, so each of the equally near winners counts alike."""

    def key(shape: Shape) -> Key:
        return Key(kernel="", code="", device="", compiler="", signature={"shape": list(shape)})

    usable = [(distance(key(shape), key(other)), config) for other, config in winners.items() if config in ms]
    least = min((apart for apart, _ in usable), default=0)
    nearest = [config for apart, config in usable if apart == least] or [next(iter(ms))]
    return mean(min(ms.values()) / ms[config] for config in nearest)


def _read(path: Path) -> dict[Shape, dict[Shape, float]]:
    ms: dict[Shape, dict[Shape, float]] = defaultdict(dict)
    with gzip.open(path, "rt", newline="") as file:
        for *cells, time in list(csv.reader(file))[1:]:
            values = tuple(int(cell) if cell.isdecimal() else cell for cell in cells)
            if time:
                ms[values[:_SHAPE_COLUMNS]][values[_SHAPE_COLUMNS:]] = float(time)
    return dict(ms)


def _split(shapes: Sequence[Shape], count: int, seed: int) -> tuple[list[Shape], list[Shape]]:
    """Shapes to tune and shapes to score, with no (M, N, K) in common."""
    rng, sizes = random.Random(seed), sorted({shape[:3] for shape in shapes})
    half = set(rng.sample(sizes, len(sizes) // 2))
    ours, others = ([shape for shape in shapes if (shape[:3] in half) is side] for side in (True, False))
    return rng.sample(ours, count), rng.sample(others, _SCORED)


def _worst(shares: Sequence[float]) -> str:
    return f"worst tenth {mean(sorted(shares)[: max(1, len(shares) // 10)]):.3f}"
