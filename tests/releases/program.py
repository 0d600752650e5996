"""A user's program that uses every public name. It runs under released code, and then under today's.

Stored hashes cover what a kernel and its checks refer to, so the kernels here refer to all of those names.
"""

import inspect
import json
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

import autotune as package
import profiler
from autotune import Report, Space, Trial, TuningError, autotune, mode, patch_triton
from autotune.batch import Column, Op
from autotune.source import FileConflict, tune_source
from autotune_kernels import conv2d, cpu_gemm, fused_moe, gemm, rmsnorm
from profiler import Mismatch, Timing, assert_close, bench, manual_check
from tests import standin

QUICK = {"warmup_iters": 0, "iters": 1}
BUNDLED = {
    gemm: "gemm gemm_kernel SPACE reference Gemm",
    conv2d: "conv2d conv2d_kernel SPACE reference Conv2d",
    fused_moe: "fused_moe grouped_gemm_kernel SPACE reference FusedMoe",
    rmsnorm: "rmsnorm rmsnorm_kernel SPACE reference RmsNorm",
    cpu_gemm: "cpu_gemm SPACE reference CpuGemm",
}
PUBLIC = (
    *(package, autotune, Space, Report, Trial, TuningError, mode, patch_triton, Column, Op, tune_source, FileConflict),
    *(profiler, assert_close, manual_check, bench, profiler.inspect, Mismatch, Timing),
    *(Space(BLOCK=[1]), Column("M"), autotune([]), Report(best={}, trials=(), source="cache", checked="none")),
)


def close(out, ref):
    """A docstring, like those below, was part of the first release's hashes."""
    assert PUBLIC
    assert_close(out, ref)


def scale(x, n, BLOCK):
    """The kernel."""
    assert PUBLIC
    return 2 * x


def fits(BLOCK, n):
    """A filter."""
    return PUBLIC and n >= BLOCK


def helper(value=None):
    """A hook, an argument and a parameter's value, and a part of a timer."""
    return PUBLIC and 1.0


SPACE = Space(BLOCK=[1, 2, 4]).where(fits)
voted = autotune(SPACE, key=["n"], buckets={"n": "pow2"}, **QUICK)(scale)


@autotune(SPACE, ["n"], buckets={"n": [4, 64]}, reference=lambda x: 2 * x, manual_check=close, rtol=1e-3, **QUICK)
def checked(x, n, BLOCK):
    return voted(x, n)


@autotune([{"unroll": 1}, {"unroll": 2}], factory=True, buckets={"factor": lambda factor: factor > 2}, **QUICK)
def multiplier(factor, unroll):
    return lambda x: factor * x


triple = multiplier(3)


@autotune(Space(second=[helper, None]), **QUICK)
def composed(x, first, second):
    return first() * x


@autotune([{"BLOCK": 1}, {"BLOCK": 2}], do_bench=lambda call, quantiles: helper())
def nested(x, BLOCK):
    return triple(x)


STEP = tl.constexpr(1)


@triton.jit
def step(x):
    return x + STEP


with patch_triton() as PATCH:

    @triton.autotune([triton.Config({"BLOCK": n}, pre_hook=lambda _: helper(PATCH)) for n in (32, 64)], ["n"], **QUICK)
    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
    @triton.jit
    def increment(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(x + at, step(tl.load(x + at, at < n)), at < n)


@autotune([{"BLOCK": 1}, {"BLOCK": 2}], check=False, **QUICK)
def launcher(x, BLOCK):
    increment[(1,)](x, 8)


class Scale(Op):
    columns = ("N", Column("dtype", default="float32", choices=("float32",)))
    kernels = (voted, checked)
    devices = ("cpu",)

    def run(self, shape, device):
        """The calls."""
        voted(torch.ones(4), shape.N)
        checked(torch.ones(4), shape.N)

    def flops(self, shape, launch):
        return len(launch.kernel) + len(launch.signature)


def require(value, attributes):
    for name in attributes.split():
        getattr(value, name)


def describe(kernel):
    require(kernel, "warmup best_config configs configs_timings cache keys arg_names fn kernel bench_time")
    require(triple if kernel is multiplier else kernel, "tune")
    require(kernel.report.trials[0], "config status us spread_us metric maximize message checked deviation")
    return {"best": kernel.report.best, "checked": kernel.report.checked, "source": kernel.report.source}


def main():
    standin.install()
    x = torch.arange(8.0)
    for call in voted, checked:
        assert torch.equal(call(x, 8), 2 * x)
    assert torch.equal(triple(x), 3 * x) and torch.equal(nested(x), 3 * x)
    increment[(1,)](x, 8)
    launcher(x)
    composed(x, helper)
    kernels = {"voted": voted, "checked": checked, "multiplier": multiplier, "nested": nested}
    kernels |= {"increment": increment, "launcher": launcher, "composed": composed}

    Path("a.h").write_text("#define TILE 4\n")
    header = tune_source("a.h", {"TILE": [2, 8]}, build="true", run="cat a.h", metric=r"TILE (\d+)")
    assert header.best == {"TILE": 2} and "+#define TILE 2" in header.diff
    for module, names in BUNDLED.items():
        require(module, names)
    require(bench(lambda: None, **QUICK), "median_us p20_us p80_us spread_us quantile samples")
    assert profiler.inspect(increment)["name"] == "increment"

    functions = [item for item in PUBLIC if inspect.isfunction(item)]
    result = {
        "folder": str(Path(package.__file__).parents[1]),
        "kernels": {name: describe(kernel) for name, kernel in kernels.items()},
        "parameters": {function.__name__: list(inspect.signature(function).parameters) for function in functions},
    }
    Path(sys.argv[1]).write_text(json.dumps(result, default=lambda function: function.__name__))


if __name__ == "__main__":
    main()
