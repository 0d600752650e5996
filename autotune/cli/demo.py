"""`autotune demo`: tune a GEMM, on the GPU if there is one."""

import argparse
import functools
import importlib.metadata
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from autotune.base import settings
from autotune.core.results import Report
from autotune.decorator import require_own_profiler

_LARGEST_SIZE = 32768  # Its operands and their float32 reference take 18 GiB.


@dataclass(frozen=True, kw_only=True)
class Demo:
    """A kernel to demonstrate. An entry point in `jit_autotune.demos` is a context manager that yields a `Demo`."""

    title: str
    device: str
    flops: int
    run: Callable[[], Report]  # Calls the tuned kernel.
    pinned_to: Callable[[Mapping[str, Any]], Callable[[], object]]  # The same call under one config.
    peer_name: str
    peer: Callable[[], object]


def add_to(commands: Any) -> None:
    summary = "tune a GEMM, on the GPU if there is one, and compare the winner with torch"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--size", type=_size, metavar="N", help="the GEMM's side (default: 4096 on a GPU, else 512)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    require_own_profiler()
    import torch

    with _find("gpu" if torch.cuda.is_available() else "cpu", arguments.size) as demo:
        print(f"{demo.title}\n", flush=True)
        started = time.perf_counter()
        report = demo.run()
        seconds = time.perf_counter() - started
        print(f"{report}\n")
        _print_speeds(demo, report)
    if report.source == "cache":
        print(f"\nThe winner came from the cache, with no tuning: the first call took {seconds:.2f} s.")
    else:
        print(f"\nTuned {len(report.trials)} configs in {seconds:.1f} s. Run it again, and it will not tune.")
    print(f"The winners are kept in {settings.cache_dir()} ({settings.CACHE_DIR} moves them).")
    return 0


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _LARGEST_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_LARGEST_SIZE}")
    return int(text)


def _find(name: str, size: int | None) -> AbstractContextManager[Demo]:
    for entry_point in importlib.metadata.entry_points(group="jit_autotune.demos", name=name):
        demo = entry_point.load()
        return demo() if size is None else demo(size)  # type: ignore[no-any-return]
    raise ImportError("the demo's kernels were not found; install the package with pip first")


def _print_speeds(demo: Demo, report: Report) -> None:
    import profiler

    first = next(trial.config for trial in report.trials if trial.status == "ok")
    calls = {"winner": demo.pinned_to(report.best), "first config": demo.pinned_to(first), demo.peer_name: demo.peer}
    bench = functools.partial(profiler.bench, device=demo.device)
    rounds = [[bench(call).median_us for call in calls.values()] for _ in range(3)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, us in zip(calls, times, strict=True):
        print(f"{name:<20}{us:>10.0f} us{demo.flops / us / 1e3:>12.1f} GFLOP/s{times[0] / us:>8.2f}x")
