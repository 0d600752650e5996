"""Ops whose winner is certain: BLOCK=2. What they do is noted in the folder that $NOTES names."""

import os
import signal
import time
from pathlib import Path

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

# Values of M that go badly.
RAISES, ALL_WRONG, BAD_CONFIGS, CRASHES = 902, 903, 904, 905

latest = {}


def note(name, text):
    with open(Path(os.environ["NOTES"], name), "a") as file:
        file.write(f"{text}\n")


def scripted(call, quantiles):
    started = time.monotonic()
    call()
    time.sleep(float(os.environ.get("TIMING_SECONDS", 0)))
    note("timings", f"{started} {time.monotonic()} {os.getpid()}")
    return [latest["ms"]] * len(quantiles)


def double(x, M, N, BLOCK):
    latest["ms"] = 0.002 + 0.001 * abs(BLOCK - 2)
    if M == BAD_CONFIGS and BLOCK == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    if M == BAD_CONFIGS and BLOCK == 4:
        time.sleep(600)
    return x * (3 if M == ALL_WRONG or BLOCK == 3 else 2)


OPTIONS = {"key": ["M", "N"], "reference": lambda x: 2 * x, "do_bench": scripted}
exact = autotune(Space(BLOCK=[1, 2, 3, 4]), **OPTIONS)(double)
bucketed = autotune(Space(BLOCK=[1, 2, 3, 4]), buckets={"M": "pow2"}, **OPTIONS)(double)


class Double(Op):
    columns = ("M", "N", Column("dtype", default="float32", choices=("float32", "float16")))
    order = ("N", "M")
    kernels = (exact,)
    devices = ("cpu",)

    def run(self, shape, device):
        note("shapes", f"{shape.M} {os.getpid()} {os.getppid()}")
        gate = Path(os.environ["NOTES"], f"hold-{shape.M}")
        while gate.exists():
            time.sleep(0.01)
        if shape.M == CRASHES:
            os.kill(os.getpid(), signal.SIGSEGV)
        if shape.M == RAISES:
            raise MemoryError("too large")
        self.kernels[0](torch.ones(4, dtype=getattr(torch, shape.dtype)), shape.M, shape.N)

    def flops(self, shape, launch):
        return 1e6 * shape.M

    def bytes(self, shape, launch):
        return 1e3 * shape.N


class Bucketed(Double):
    kernels = (bucketed,)


class Clocked(Double):
    kernels = (autotune(Space(BLOCK=[1, 2, 3, 4]), key=["M", "N"], strategy="exhaustive")(double),)


class Idle(Double):
    def run(self, shape, device):
        pass
