"""What skipping the configs that must spill would have cost, and saved, on recorded Triton matmuls."""

from __future__ import annotations

import csv
import gzip
import math
from collections.abc import Iterator
from pathlib import Path

from triton.backends.compiler import GPUTarget

from autotune.backends.triton.needs import Needs
from benchmarks.harness import Result

_TARGETS = {"triton_matmul_A100": GPUTarget("cuda", 80, 32), "triton_moe_H100": GPUTarget("cuda", 90, 32)}


def run(folder: Path) -> Iterator[Result]:
    for name, target in _TARGETS.items():
        ratios, shares = [], []
        for path in sorted((folder / name).glob("*.csv.gz")):
            with gzip.open(path, "rt", newline="") as file:
                rows = list(csv.DictReader(file))
            skipped = [row for row in rows if _is_skipped(row, target)]
            ratios.append(_best(skipped) / _best(rows))
            shares.append(len(skipped) / len(rows))
        if ratios:
            detail = f"the least of {len(ratios)} sizes; {max(shares):.0%} of the configs are skipped"
            yield Result(
                f"best skipped config over the winner, {name}", min(ratios), detail, 1.1, higher_is_better=True
            )


def _is_skipped(row: dict[str, str], target: GPUTarget) -> bool:
    """Both kernels keep one float32 tile. The tests show that the IR gives this count for such a kernel."""
    threads = int(row["num_warps"]) * target.warp_size
    accumulators = int(row["BLOCK_SIZE_M"]) * int(row["BLOCK_SIZE_N"]) // threads
    return Needs(0, 0, threads, accumulators).spill(target) is not None


def _best(rows: list[dict[str, str]]) -> float:
    return min((float(row["time_ms"]) for row in rows if row["time_ms"]), default=math.inf)
