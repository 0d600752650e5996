"""Replay recorded spaces through the search: how close to the best it gets, and what choosing costs."""

from __future__ import annotations

import csv
import math
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from statistics import mean

from autotune import Space
from autotune.core.call import Call
from autotune.core.config_set import ConfigSet
from autotune.core.results import Trial
from autotune.search.basic import Exhaustive
from autotune.search.bayesian import BayesianSearch, History
from autotune.search.domain import in_random_order
from autotune.tuning.search_plan import domain_of
from benchmarks.harness import Result, in_new_process
from benchmarks.recorded import Recorded
from tests.support import peak_mib

SEEDS = range(20)
_TARGETS = {25: (0.85, 0.88), 50: (0.93, 0.95), 100: (0.975, 0.99)}
_MATMUL, _MATMUL_TARGETS = "triton_matmul_A100", {25: (0.85, 0.92), 50: (0.96, 0.99), 100: (0.99, 1.0)}
_COMPILE_SECONDS = (30, 60, 120)
_SHAPES, _SHAPES_SCORED = "triton_moe_H100", ("m512", "m4096")


def run(folder: Path) -> Iterator[Result]:
    shapes = sorted((folder / _SHAPES).glob("m*.csv.gz"), key=lambda path: int(_name(path)[1:]))
    paths = [*sorted(folder.glob("*.csv.gz")), *(path for path in shapes if _name(path) in _SHAPES_SCORED)]
    if not paths:
        raise SystemExit(f"{folder} holds no *.csv.gz")
    spaces = {_name(path): Recorded(path) for path in paths}
    cold = yield from cold_start("search", spaces, _TARGETS, folder / "peers.csv")
    wide = mean(s.score(s.run(BayesianSearch(s.domain, seed), 100, width=8)) for s in spaces.values() for seed in SEEDS)
    yield Result("search, lost to batches of 8", cold - wide, f"{wide:.3f} at 100 trials", 0.02)
    misled = mean(
        s.score(s.run(BayesianSearch(s.domain, seed, hints=[_inverted(s, seed)]), 100))
        for s in spaces.values()
        for seed in SEEDS
    )
    yield Result("search, lost to a misleading neighbour", cold - misled, f"{misled:.3f} at 100 trials", 0.01)
    if matmuls := {_name(path): Recorded(path) for path in sorted((folder / _MATMUL).glob("*.csv.gz"))}:
        yield from cold_start("search, matmul", matmuls, _MATMUL_TARGETS, folder / "peers.csv")
        yield from in_batches(list(matmuls.values()))
        yield from at_equal_compile_time(list(matmuls.values()))
    if shapes:
        yield warm_start([Recorded(path) for path in shapes])
    yield from cost()


def cold_start(
    title: str, spaces: dict[str, Recorded], targets: dict[int, tuple[float, float]], peers: Path
) -> Generator[Result, None, float]:
    runs = {name: [s.run(BayesianSearch(s.domain, seed), 100) for seed in SEEDS] for name, s in spaces.items()}
    chance = [(s, s.run(_shuffled(s, seed), 100)) for s in spaces.values() for seed in SEEDS]
    for count, (must, goal) in targets.items():
        each = {name: mean(s.score(trials[:count]) for trials in runs[name]) for name, s in spaces.items()}
        detail = (
            f"random {mean(s.score(trials[:count]) for s, trials in chance):.3f}{_best_peer(peers, spaces, count)}; "
        )
        detail += ", ".join(f"{name} {score:.3f}" for name, score in each.items())
        yield Result(f"{title}, score at {count} trials", mean(each.values()), detail, must, goal, True)
    return mean(each.values())


def in_batches(matmuls: Sequence[Recorded]) -> Iterator[Result]:
    for width in 2, 8:
        runs = [(s, s.run(BayesianSearch(s.domain, seed), 100, width)) for s in matmuls for seed in SEEDS]
        early, middle, last = (mean(s.score(trials[:count]) for s, trials in runs) for count in _MATMUL_TARGETS)
        yield Result(
            f"search, matmul, 100 trials in batches of {width}", last, f"{early:.3f} at 25, {middle:.3f} at 50"
        )


def at_equal_compile_time(matmuls: Sequence[Recorded]) -> Iterator[Result]:
    pairs = [(s, seed) for s in matmuls for seed in SEEDS]
    runs = [
        [(s, s.run(BayesianSearch(s.domain, seed), 120, reports_compile_s=True)) for s, seed in pairs],
        [(s, s.run(BayesianSearch(s.domain, seed), 120)) for s, seed in pairs],
        [(s, s.run(_shuffled(s, seed), 120)) for s, seed in pairs],
    ]
    for seconds in _COMPILE_SECONDS:
        told, untold, chance = (mean(s.score(s.within(trials, seconds)) for s, trials in each) for each in runs)
        detail = f"not told compile times {untold:.3f}, random {chance:.3f}"
        yield Result(f"search, matmul, score at {seconds} s of compiling", told, detail)


def warm_start(shapes: Sequence[Recorded]) -> Result:
    """Each shape in turn. Those before it are its neighbours, the latest nearest."""
    scores = []
    for seed in SEEDS:
        hints: list[History] = []
        for shape in shapes:
            trials = shape.run(BayesianSearch(shape.domain, seed, hints=hints[:12]), 20 if hints else 100)
            scores += [shape.score(trials)] if hints else []
            hints.insert(0, _history(trials))
    return Result(
        "search, later shapes in 20 trials", mean(scores), f"{len(shapes)} shapes", 0.98, higher_is_better=True
    )


def cost() -> Iterator[Result]:
    for points, sizes, limit in (20_000, [10, 10, 10, 5, 4], 20), (1_000_000, [10] * 6, 100):
        ms, slowest_ms, mib = in_new_process(choose_among, sizes)
        yield Result(f"search, ms to choose among {points:,}", ms, f"mean of 100; slowest {slowest_ms:.0f} ms", limit)
    yield Result("search, MiB among 1,000,000", mib, "growth of the peak resident size", 500)


def choose_among(sizes: Sequence[int]) -> tuple[float, float, float]:
    space = Space(**{f"p{axis}": range(1, size + 1) for axis, size in enumerate(sizes)}).where(
        lambda p0, p1: p0 * p1 < 60
    )
    before, seconds, start = peak_mib(), [], time.perf_counter()
    model, chosen = BayesianSearch(domain_of(ConfigSet(space, {}).allowed(Call((), {}, {}))), 0), 0
    while chosen < 100:
        configs = model.ask(1)
        for config in configs:
            us = 1 + sum(abs(math.log(value / 3)) for value in config.values())
            model.tell(Trial(config=config, status="ok" if us < 6 else "error", us=us))
        chosen += len(configs)
        seconds.append(time.perf_counter() - start - sum(seconds))
    return (
        sum(seconds) / chosen * 1e3,
        max(seconds) * 1e3,
        peak_mib() - before,
    )


def _shuffled(space: Recorded, seed: int) -> Exhaustive:
    return Exhaustive(in_random_order(space.domain, seed), lambda config: True, eager=False)


def _inverted(space: Recorded, seed: int) -> History:
    """A neighbour's 100 trials, on which this space's slowest configs were the fastest."""
    real = space.us
    space.us = {id: us and 1e6 / us for id, us in real.items()}
    trials = space.run(BayesianSearch(space.domain, seed + 1000), 100, width=50)
    space.us = real
    return _history(trials)


def _history(trials: Sequence[Trial]) -> History:
    return [(trial.config.encoded, trial.us) for trial in trials]


def _best_peer(path: Path, spaces: dict[str, Recorded], count: int) -> str:
    if not path.exists():
        return ""
    scores: dict[str, list[float]] = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["space"] in spaces:
                scores.setdefault(row["strategy"], []).append(float(row[f"at_{count}"]))
    name = max(scores, key=lambda peer: mean(scores[peer]))
    return f", {name} {mean(scores[name]):.3f}"


def _name(path: Path) -> str:
    return path.name.partition(".")[0]
