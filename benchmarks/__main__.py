"""Run the benchmarks. Exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result

# Each name's module and function.
_ON_HOST = {
    "launch": "launch.run",
    "tuning": "cold.tuning",
    "large-spaces": "cold.large_spaces",
    "second-process": "cold.second_process",
    "cpu-gemm": "cpu_gemm.run",
    "background": "background.run",
    "isolation": "isolation.run",
    "lookup": "lookup.run",
    "misses": "misses.run",
    "recording": "recording.run",
    "source": "source.run",
    "batch": "batch.run",
    "verify": "upgrades.false_alarms",
    "trust": "trust.run.run",
}
_REPLAYED = {
    "race": "race.run",
    "search": "search.run",
    "spills": "spills.run",
    "predict-moe": "predict.moe",
    "upgrades": "upgrades.run",
}
_ON_GPU = {"gpu": "gpu.run", "first-step": "first_step.run", "precompiled": "precompiled.run"}
_ALL = {**_ON_HOST, **_REPLAYED, "predict": "predict.run", **_ON_GPU}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(_ALL)}. By default, all that can run but gpu"
    )
    parser.add_argument("--spaces", type=Path, help=f"for {', '.join(_REPLAYED)}: a folder of recorded spaces")
    parser.add_argument("--shape-times", type=Path, help="for predict: a folder of times recorded at many shapes")
    arguments = parser.parse_args()
    names = arguments.names or [
        *_ON_HOST,
        *(_REPLAYED if arguments.spaces else []),
        *["predict"] * bool(arguments.shape_times),
    ]
    if unknown := set(names) - set(_ALL):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    if set(names) & set(_REPLAYED) and not arguments.spaces:
        parser.error(f"{', '.join(_REPLAYED)} need --spaces")
    if "predict" in names and not arguments.shape_times:
        parser.error("predict needs --shape-times")
    if "gpu" in names and "launch" in names:
        parser.error("launch uses the stand-in driver, so gpu needs a run of its own")

    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    missed = False
    with tempfile.TemporaryDirectory() as cache:
        os.environ["AUTOTUNE_CACHE_DIR"] = cache
        for name in names:
            for result in _run(name, arguments.shape_times if name == "predict" else arguments.spaces):
                print(result, flush=True)
                missed |= not result.reaches(result.must)
    return int(missed)


def _run(name: str, folder: Path) -> Iterator[Result]:
    import torch

    from tests import standin

    if name in _ON_GPU and not torch.cuda.is_available():
        print("No GPU here, so the GPU benchmarks were not run.")
        return iter(())
    if name == "launch":
        standin.install()
    module, _, function = _ALL[name].rpartition(".")
    run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    return run(folder) if name in (*_REPLAYED, "predict") else run()


if __name__ == "__main__":
    sys.exit(main())
