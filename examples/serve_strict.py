"""Tune ahead of time, then serve with a promise that no request will ever wait for tuning.

export AUTOTUNE_CACHE_DIR=winners   # Ship this folder. The server only reads it.
python examples/serve_strict.py tune
python examples/serve_strict.py serve
"""

import argparse
import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import triton
import triton.language as tl

import profiler
from autotune import Space, TuningError, autotune, mode

LENGTHS = [256, 1024, 4096]  # Each stands for all the lengths from the one before.


@autotune(Space(BLOCK=[256, 1024]), key=["n"], buckets={"n": LENGTHS}, reference=lambda x: x * x.sigmoid())
@triton.jit
def silu_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n)
    tl.store(out + i, values * tl.sigmoid(values), i < n)


def silu(x):
    out = torch.empty_like(x)
    silu_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out


def tune():
    for length in LENGTHS:
        silu(torch.randn(length, device=DEVICE))
        print(f"up to {length}: {silu_kernel.report.best}")


@mode("strict")  # Or AUTOTUNE_MODE=strict, with no change to the code.
def serve():
    for length in 3, 700, 4000, 5000:
        x = torch.randn(length, device=DEVICE)
        try:
            profiler.assert_close(silu(x), torch.nn.functional.silu(x))
            print(f"length {length}: {silu_kernel.report.best} from the {silu_kernel.report.source}")
        except TuningError as miss:
            print(f"length {length}: refused. {miss}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["tune", "serve"])
    {"tune": tune, "serve": serve}[parser.parse_args().step]()
