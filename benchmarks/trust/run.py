"""The benchmark's entry point. It measures in a new process, where Triton interprets and the libraries are found."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Result, in_new_process
from benchmarks.trust import score

_LIBRARIES = Path(__file__).parents[2] / "build" / "libraries"


def run() -> Iterator[Result]:
    found = outcomes()
    for miss in score.misses(found):
        print(miss)
    return score.results(found)


def outcomes(names: Sequence[str] = (), seen_only: bool = False) -> list[score.Outcome]:
    if not _LIBRARIES.exists():
        raise SystemExit("trust needs fla-core and liger-kernel; run make build/libraries/installed")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_LIBRARIES)]))
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    return [score.Outcome(**row) for row in in_new_process(_measure, names, seen_only, **variables)]


def _measure(names: Sequence[str], seen_only: bool) -> list[dict[str, Any]]:
    from benchmarks.trust.measure import measure  # It imports Triton.

    return [vars(outcome) for outcome in measure(names, seen_only)]
