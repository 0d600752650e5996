"""Real ways for a config to go wrong, and a kernel that does them."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch

from autotune import Space, autotune
from tests.support import Stopwatch


def misbehave(how, x=None, out=None):
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "abort":
        print("LLVM ERROR: cannot select", file=sys.stderr)
        os.abort()
    elif how == "exit":
        os._exit(3)
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "illegal access":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    elif how == "overrun":
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
    elif how == "underrun":
        ctypes.memset(x.data_ptr() - 4, 0, 4)
    elif how == "loop":
        while True:
            time.sleep(1)
    elif how == "keep the GIL":
        ctypes.PyDLL(None).pause()
    elif how == "Ctrl-C":
        raise KeyboardInterrupt
    elif how == "out of memory":
        torch.empty(1 << 60, dtype=torch.uint8)
    else:
        assert how is None, how


def note(log, *words):
    with open(log, "a") as file:
        print(*words, file=file)


def notes(log, first=None):
    lines = [line.split() for line in Path(log).read_text().splitlines()] if Path(log).exists() else []
    return [line[1:] for line in lines if first in (None, line[0])]


def doubler(log, bad=None, *, when="run", count=6, **options):
    """`bad` maps a BLOCK to what it does, in its "build", "run" or "time". The highest BLOCK is the fastest.

    It is read from the environment, so that the code stays the same. The log gets each step's BLOCK and process.
    """
    watch = Stopwatch()
    os.environ["VILLAINS"] = repr((str(log), when, bad or {}))

    def reach(stage, BLOCK, x=None, out=None):
        log, when, bad = eval(os.environ["VILLAINS"])
        note(log, stage, BLOCK, os.getpid())
        if stage == when:
            misbehave(bad.get(BLOCK), x, out)

    def do_bench(call, quantiles):
        ms = watch(call, quantiles)
        reach("time", 100 - watch.latest)
        return ms

    options = {"reference": lambda x: 2 * x, "do_bench": do_bench, "workers": 2, **options}

    @autotune(Space(BLOCK=list(range(count))), factory=True, **options)
    def double(BLOCK):
        reach("build", BLOCK)

        def run(x, out):
            watch.note(100 - BLOCK)
            torch.mul(x, 2, out=out)
            reach("run", BLOCK, x, out)

        return run

    return double()


def call(kernel):
    x, out = torch.arange(64.0), torch.zeros(64)
    kernel(x, out)
    assert torch.equal(x, torch.arange(64.0)) and torch.equal(out, 2 * x)
    return kernel.report


def failures(report):
    return {trial.config["BLOCK"]: trial.status for trial in report.trials if trial.status != "ok"}


def blocks_in(log, stage):
    return [int(block) for block, _ in notes(log, stage)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
