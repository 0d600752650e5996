"""How long `autotune source` takes to start."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result


def run(rounds: int = 9) -> Iterator[Result]:
    for name, budget in ("all candidates", 2), ("with the model", 1):
        runs = [(_seconds_to_first_build(budget), _bare_python()) for _ in range(rounds)]
        ours, bare = map(statistics.median, zip(*runs, strict=True))
        detail = f"{ours / bare:.1f} times an empty Python, which takes {bare:.3f} s"
        yield Result(f"source, s to the first build, {name}", ours, detail, 0.5)


def _seconds_to_first_build(budget: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        header, mark = Path(folder, "config.h"), Path(folder, "built")
        header.write_text("#define TILE 8\n")
        options = ["--param", "TILE=16,32", "--budget", str(budget), "--run", "true"]
        command = [sys.executable, "-m", "autotune", "source", str(header), *options]
        started = time.time()
        subprocess.run([*command, "--build", f"test -e '{mark}' || : > '{mark}'"], capture_output=True, check=True)
        return mark.stat().st_mtime - started


def _bare_python() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", ""], check=True)
    return time.perf_counter() - started
