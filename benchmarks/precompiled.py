"""The first step of `first_step.py` with precompiled binaries, and the compiles while it serves every length."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from autotune import patch_triton
from benchmarks.first_step import compared, first_step
from benchmarks.harness import Result, in_new_process

_RECORDED, _LONGEST = [100, 1000], 2048  # Recorded beside the length that is tuned, to show what varies.


def run() -> Iterator[Result]:
    if not importlib.util.find_spec("fla"):
        print("fla is not installed, so precompiling was not measured.")
        return
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "AUTOTUNE_CACHE_DIR": f"{folder}/winners"}
        in_new_process(first_step, True, AUTOTUNE_RECORD=f"{folder}/calls", **caches)
        in_new_process(compiles, _RECORDED, AUTOTUNE_RECORD=f"{folder}/calls", AUTOTUNE_MODE="cached", **caches)
        summary = in_new_process(precompile, f"{folder}/calls", f"{folder}/binaries", **caches)
        serving = caches | {"AUTOTUNE_MODE": "cached", "AUTOTUNE_BINARIES": f"{folder}/binaries"}
        seconds = in_new_process(first_step, True, **serving | {"TRITON_CACHE_DIR": f"{folder}/empty"})
        lengths = list(range(1, _LONGEST + 1))
        names = in_new_process(compiles, lengths, **serving | {"TRITON_CACHE_DIR": f"{folder}/also-empty"})
    detail = ", ".join(sorted(set(names))) or summary
    yield Result(f"compiles of fla at lengths 1 to {_LONGEST:,}, precompiled", len(names), detail, 0, 0)
    yield compared("first step of fla, precompiled", seconds, 0.03, 0.01)


def precompile(calls: str, out: str) -> str:
    command = [sys.executable, "-m", "autotune", "precompile", calls, "-o", out]
    return (
        subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1].split(" to ")[0]
    )


def compiles(lengths: list[int]) -> list[str]:
    """The kernels and C helpers that are compiled in a step at each of these lengths."""
    import triton
    from triton.runtime import build

    names, listener, build_helper = [], triton.knobs.compilation.listener, build._build

    def counted_kernel(**event: object) -> None:
        names.extend([] if event["cache_hit"] else [event["src"].name])
        if listener:
            listener(**event)

    def counted_helper(name: str, *args: object, **kwargs: object) -> str:
        names.append(name)
        return build_helper(name, *args, **kwargs)

    triton.knobs.compilation.listener, build._build = counted_kernel, counted_helper
    with patch_triton(all_kernels=True):
        for length in lengths:
            first_step(False, length)
    return names
