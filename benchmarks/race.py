"""Replay single runs recorded on real GPUs through the race: what it costs, and how often it is right."""

from __future__ import annotations

import csv
import gzip
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import Result
from profiler import race

_LISTS, _CONFIGS = 1000, 32


class _Replay:
    """A device that plays recorded runs. With `bursts`, it is twice as slow for a fifth of the time."""

    def __init__(self, rng: random.Random, bursts: bool) -> None:
        self._rng, self.spent_ms = rng, 0.0
        self._slow, self._change_at = False, self._stretch(200) if bursts else math.inf

    def lane(self, recorded: Sequence[float]) -> race.Lane:
        def runs() -> Iterator[float]:
            yield from recorded
            while True:  # Past the recording, any of its warm runs.
                yield self._rng.choice(recorded[len(recorded) // 4 :])

        source = runs()
        return race.Lane(lambda count: [self._run(next(source)) * 1e3 for _ in range(count)])

    def _run(self, ms: float) -> float:
        while self.spent_ms >= self._change_at:
            self._slow = not self._slow
            self._change_at += self._stretch(50 if self._slow else 200)
        ms *= 2 if self._slow else 1
        self.spent_ms += ms
        return ms

    def _stretch(self, mean_ms: float) -> float:
        return self._rng.expovariate(1 / mean_ms)

    def under_triton(self, recorded: Sequence[float]) -> None:
        """Six runs for an estimate, then 25 ms of warm-up and 100 ms of timing, and at least one run of each."""
        sample = self.lane(recorded).sample
        estimate_ms = statistics.mean(sample(6)[1:]) / 1e3
        sample(max(1, int(25 / estimate_ms)) + max(1, int(100 / estimate_ms)))


def run(folder: Path) -> Iterator[Result]:
    files = sorted(folder.glob("convolution_*.csv.gz"))
    if not files:
        raise SystemExit(f"{folder} holds no convolution_*.csv.gz")
    for bursts in False, True:
        suffix, costs = ", with bursts" if bursts else "", []
        for path in files:
            cost, right = _score(_read(path), bursts)
            costs.append(cost)
            name = f"race, {path.name.partition('.')[0]}, right{suffix}"
            yield Result(name, right, f"device time {cost:.3f}", None if bursts else 0.99, higher_is_better=True)
        must, goal = (None, None) if bursts else (0.12, 0.09)
        yield Result(f"race, device time{suffix}", statistics.mean(costs), "of that under Triton's rule", must, goal)


def _read(path: Path) -> list[list[float]]:
    with gzip.open(path, "rt", newline="") as file:
        return [[float(ms) for ms in row["samples_ms"].split()] for row in csv.DictReader(file) if row["time_ms"]]


def _score(space: Sequence[Sequence[float]], bursts: bool) -> tuple[float, float]:
    rng = random.Random(0)
    ours_ms = triton_ms = right = 0.0
    for _ in range(_LISTS):
        configs = rng.sample(space, _CONFIGS)
        ours, theirs = _Replay(rng, bursts), _Replay(rng, bursts)
        lanes = [ours.lane(recorded) for recorded in configs]
        race.run_heats(lanes)
        race.run_final(lanes)
        for recorded in configs:
            theirs.under_triton(recorded)
        medians = [statistics.median(recorded) for recorded in configs]
        chosen = min(range(_CONFIGS), key=lambda index: lanes[index].us)
        right += medians[chosen] <= 1.01 * min(medians)
        ours_ms, triton_ms = ours_ms + ours.spent_ms, triton_ms + theirs.spent_ms
    return ours_ms / triton_ms, right / _LISTS
