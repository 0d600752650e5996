import os
import threading

import pytest
import torch

import profiler
from autotune import Space, autotune
from tests.support import InOrder, statuses
from tests.test_autotune.backends.contract import BackendContract, Case

pytestmark = pytest.mark.tilelang


@pytest.fixture(scope="module")
def tl(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(tmp_path_factory.mktemp("tilelang")))
        global T
        import tilelang
        import tilelang.language as T

        yield tilelang


def test_a_lazy_kernel_is_a_factory_that_is_checked_deduplicated_and_cached(tl):
    def make():
        space = Space(block=[8, 16, 24], unused=[0]) + Space(block=[8], unused=[1])

        @autotune(space, reference=lambda b, a: a - b, do_bench=InOrder())
        @tl.jit(target="c")
        def subtract(n, block, unused):
            @T.prim_func
            def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32"), c: T.Tensor((n,), "float32")):
                for i in T.serial(n // block):
                    for j in T.serial(block):
                        c[i * block + j] = a[i * block + j] - b[i * block + j]

            return main

        a, b, c = torch.randn(3, 64).unbind()
        subtract(64)(a, b, c)
        assert torch.equal(c, a - b)
        assert profiler.inspect(subtract, "source")["ir"] == {"source": subtract(64).get_kernel_source()}
        return subtract.report

    tuned, loaded = make(), make()
    assert (statuses(tuned, "block"), tuned.checked) == ({8: "ok", 16: "ok", 24: "wrong"}, "reference")
    assert "same binary" in tuned.trials[3].message
    assert (loaded.source, loaded.best) == ("cache", {"block": 16, "unused": 0})


def test_an_eager_kernel_takes_tensors_and_compiles_in_the_pool(tl, monkeypatch):
    @autotune(Space(block=[8, 24]), reference=lambda a: a + a, do_bench=InOrder())
    @tl.jit(target="c")
    def double(a, block):
        n = T.const("n")
        a: T.Tensor[[n], T.float32]
        out = T.empty([n], T.float32)
        with T.Kernel(1):
            for i in T.serial(n // block):
                for j in T.serial(block):
                    out[i * block + j] = a[i * block + j] * 2
        return out

    threads, compile = [], tl.JITKernel._compile_and_create_adapter
    record = lambda *args: threads.append(threading.current_thread().name) or compile(*args)
    monkeypatch.setattr(tl.JITKernel, "_compile_and_create_adapter", record)
    a = torch.randn(64)
    assert torch.equal(double(a), a + a)
    assert statuses(double.report, "block") == {8: "ok", 24: "wrong"}
    assert [name.startswith("autotune-compile") for name in threads] == [True, True]
    assert list(profiler.inspect(double, validate=True)["ir"]) == ["tir", "source"]


def test_a_kernel_and_its_macro_are_built_in_a_worker_where_a_crash_costs_one_config(tl):
    @T.macro
    def negate(a, b, at):
        b[at] = -a[at]

    @autotune(Space(block=[8, 16, 32]), reference=lambda a: -a, isolate=True)
    @tl.jit(target="c")
    def kernel(n, block):
        if block == 16:
            os.abort()

        @T.prim_func
        def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32")):
            for i in T.serial(n // block):
                for j in T.serial(block):
                    negate(a, b, i * block + j)

        return main

    a, b = torch.randn(64), torch.zeros(64)
    kernel(64)(a, b)
    assert torch.equal(b, -a) and statuses(kernel.report, "block") == {8: "ok", 16: "fault", 32: "ok"}


def positive(block):
    if block <= 0:
        raise ValueError("BLOCK must be positive")
    return block


class TestLazyBackend(BackendContract):
    @pytest.fixture
    def case(self, tl):
        @tl.jit(target="c")
        def twice(n, BLOCK):
            blocks = n // positive(BLOCK)

            @T.prim_func
            def main(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
                for i in T.serial(blocks):
                    for j in T.serial(BLOCK):
                        out[i * BLOCK + j] = x[i * BLOCK + j] * 2

            return main

        return Case(twice, "factory")


class TestEagerBackend(BackendContract):
    @pytest.fixture
    def case(self, tl):
        @tl.jit(target="c")
        def twice(x, out, n, BLOCK):
            x: T.Tensor[[n], T.float32]
            out: T.Tensor[[n], T.float32]
            with T.Kernel(1):
                for i in T.serial(n // positive(BLOCK)):
                    for j in T.serial(BLOCK):
                        out[i * BLOCK + j] = x[i * BLOCK + j] * 2

        return Case(twice, "function")
