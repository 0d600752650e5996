"""examples/nvrtc_saxpy.py adds a backend for CUDA C, with no change to the package."""

import importlib.util
import threading

import pytest
import torch

from autotune import Space, autotune, mode
from autotune.core import toolchains
from tests import emulation
from tests.native import ROOT
from tests.test_autotune.backends.contract import BackendContract, Case

pytestmark = [pytest.mark.gpu, pytest.mark.needs("cuda")]

DOUBLE = """
extern "C" __global__ void twice(const float *x, float *out, int n) {
  static_assert(BLOCK > 0, "BLOCK must be positive");
  int at = blockIdx.x * BLOCK + threadIdx.x;
  if (at < n) out[at] = 2 * x[at];
}
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(toolchains, "_loaders", dict(toolchains._loaders))
    spec = importlib.util.spec_from_file_location("nvrtc_saxpy", ROOT / "examples" / "nvrtc_saxpy.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    compile_cubin, module.compiled_in = module.compile_cubin, []

    def compile_and_note(source, macros, arch):
        module.compiled_in.append(threading.current_thread().name)
        cubin = compile_cubin(source, macros, arch)
        if emulation.ACTIVE:
            from tests.emulation import cuda_c

            cuda_c.register(cubin, source, macros)
        return cubin

    module.compile_cubin = compile_and_note
    return module


def doubler(example, source=DOUBLE, threads=lambda block: block):
    @example.cuda_c(source)
    def twice(x, out, n, BLOCK):
        return -(-n // BLOCK), threads(BLOCK)

    return twice


def test_the_example_is_compiled_in_the_pool_checked_launched_once_a_call_and_cached(example, capsys):
    example.main(n=3000)  # It asserts that y got both calls' updates, and no trial's.
    assert "source: tuned, checked: reference" in capsys.readouterr().out
    for trial in example.saxpy.report.trials:
        assert trial.status == ("error" if trial.config["THREADS"] == 2048 else "ok")
        assert trial.status == "ok" or "at most 1024 threads" in trial.message
    assert len(example.compiled_in) == 6 and all("autotune-compile" in name for name in example.compiled_in)

    example.saxpy.cache.clear()
    with mode("strict"):
        example.main(n=3000)
    assert "source: cache, checked: reference" in capsys.readouterr().out


def test_a_wrong_config_is_outvoted_and_an_edit_of_the_source_is_tuned_again(example):
    x, out = torch.randn(500, device="cuda"), torch.zeros(500, device="cuda")
    too_few_threads, edited = lambda block: min(block, 128), DOUBLE.replace("2 * x[at]", "x[at] + x[at]")
    for source, origin in (DOUBLE, "tuned"), (DOUBLE, "cache"), (edited, "tuned"):
        kernel = autotune(Space(BLOCK=[32, 64, 128, 256]), ["n"])(doubler(example, source, too_few_threads))
        kernel(x, out, 500)
        assert [trial.status for trial in kernel.report.trials] == ["ok", "ok", "ok", "wrong"]
        assert (kernel.report.source, kernel.report.checked) == (origin, "consensus")
        assert torch.equal(out, 2 * x)


class TestNvrtcBackend(BackendContract):
    @pytest.fixture
    def case(self, example):
        return Case(doubler(example), "function", device="cuda")
