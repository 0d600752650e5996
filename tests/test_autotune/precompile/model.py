"""A program to record and serve: `python model.py LENGTH...`. It prints what was compiled, and the kernels' configs."""

import json
import sys

import autotune  # isort: skip

import torch
import triton
import triton.language as tl
from triton.runtime import build

compiled = []
earlier = triton.knobs.compilation.listener


def listener(**event):
    compiled.extend([] if event["cache_hit"] else [event["src"].name])
    if earlier:
        earlier(**event)


def counted_build(name, *args, run=build._build, **kwargs):
    compiled.append(name)
    return run(name, *args, **kwargs)


triton.knobs.compilation.listener, build._build = listener, counted_build
autotune.patch_triton(all_kernels=True)
if torch.cuda.is_available():
    DEVICE = "cuda"
else:
    from tests import standin

    DEVICE, _ = "cpu", standin.install()
timed = []


def last_is_best(launch, quantiles):
    timed.append(launch())
    return [1000.0 - len(timed)] * 3


@autotune.autotune([{"BLOCK": 32}, {"BLOCK": 64}, {"BLOCK": 128}], ["n"], buckets={"n": "pow2"}, do_bench=last_is_best)
@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


@triton.jit(do_not_specialize=["n"])
def left_alone(x, n):
    tl.atomic_add(x, n)


for n in map(int, sys.argv[1:]):
    x = torch.arange(abs(n) + 1.0, device=DEVICE)
    x = x[:-1] if n > 0 else x[1:]  # A negative length gives an unaligned pointer.
    add_one[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, abs(n))
    total = x.sum().item()
    left_alone[(1,)](torch.zeros(1, device=DEVICE), abs(n))
print(json.dumps({"compiled": compiled, "block": add_one.report.best["BLOCK"], "total": total}))
