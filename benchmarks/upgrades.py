"""What an old entry is worth to a search after an upgrade or an edit, and how well `--verify` tells a slowdown."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from unittest import mock

import torch

from autotune import Trial, autotune
from autotune.batch.verifying import Verifier
from autotune.cli import main
from autotune.core.config import Config
from autotune.store.tuned_files.diff import read_whole
from autotune.tuning.policy import supervising
from benchmarks.harness import Result
from benchmarks.recorded import Recorded

_SEEDS = range(8)
_PAIRS = {
    "convolution, A100 to MI250X": ("convolution_A100", "convolution_MI250X"),
    "convolution, MI250X to W6600": ("convolution_MI250X", "convolution_W6600"),
    "MoE, 64 to 96 tokens": ("triton_moe_H100/m64", "triton_moe_H100/m96"),
    "MoE, 512 to 1,024 tokens": ("triton_moe_H100/m512", "triton_moe_H100/m1024"),
}


def run(folder: Path) -> Iterator[Result]:
    for name, paths in _PAIRS.items():
        old, new = (Recorded(folder / f"{path}.csv.gz") for path in paths)
        after_old, alone = (
            [_search(new, old if has_old else None, seed) for seed in _SEEDS] for has_old in (True, False)
        )
        for count in 10, 25:
            ours, theirs = (mean(new.score(trials[:count]) for trials in runs) for runs in (after_old, alone))
            yield Result(
                f"{name}, lost at {count} trials", theirs - ours, f"{ours:.3f} with, {theirs:.3f} without", 0.01
            )
            if name.startswith("MoE") and count == 10:
                yield Result(f"{name}, score at 10 trials", ours, "", 0.98, higher_is_better=True)


def _search(new: Recorded, old: Recorded | None, seed: int) -> list[Trial]:
    """The 25 trials of a tuning through the decorator, after one of 100 under another compiler."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, AUTOTUNE_CACHE_DIR=cache):
        if old:
            with mock.patch.object(torch, "__version__", "0.0"):
                _tuned(old, 100, seed + 1000)
        return _tuned(new, 25, seed)


def _tuned(space: Recorded, budget: int, seed: int) -> list[Trial]:
    _replayed[:] = [space]
    options = {"strategy": "model", "budget": budget, "seed": seed, "workers": 2, "check": False}
    kernel = autotune(space.configs, do_bench=lambda call, quantiles: call(), **options)(_milliseconds)
    kernel()
    return list(kernel.report.trials)


_replayed: list[Recorded] = []


def _milliseconds(**config: object) -> float:
    space = globals()["_replayed"][0]  # Not by name, which would put the whole space in the kernel's hash.
    if (us := space.us[Config(config).id]) is None:
        raise RuntimeError("it failed when it was recorded")
    return us / 1e3


def false_alarms(verifications: int = 100) -> Iterator[Result]:
    """A slowdown is imitated by shortening the stored time."""
    from autotune_kernels.cpu_gemm import cpu_gemm

    torch.set_num_threads(1)
    a, b, c = torch.randn(3, 256, 256)
    cpu_gemm(256, 256, 256)(a, b, c)
    with tempfile.TemporaryDirectory() as folder:
        main(["export", path := f"{folder}/tuned.csv", "--kernel", "cpu_gemm"])
        (row,) = read_whole(Path(path))

    def alarms(slowdown: float, times: int) -> int:
        stored = dataclasses.replace(row, row=row.row | {"us": row.row["us"] / (1 + slowdown)})
        verifier, raised = Verifier([stored], 0.05), 0
        with supervising(decide=verifier.decide):
            for _ in range(times):
                verifier.problems = {}
                cpu_gemm(256, 256, 256)(a, b, c)
                raised += any(verifier.problems.values())
        return raised

    yield Result(f"false alarms in {verifications} verifications", alarms(0, verifications), f"{row.row['us']:.0f} us")
    caught = next(
        (each for each in (0.06, 0.08, 0.10, 0.15, 0.20, 0.30, 0.50) if all(alarms(each, 1) for _ in range(10))), 1.0
    )
    yield Result("smallest slowdown that 10 of 10 verifications caught", caught, "")
