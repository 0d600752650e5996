"""What every backend must do. A test class inherits `BackendContract`, and defines the fixture `case`."""

import dataclasses
import gc
import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune import autotune
from autotune.core.call import Call, call_of_callable
from autotune.core.config import Config

N = 64
SMALL, LARGE, BROKEN = (Config({"BLOCK": size}) for size in (16, 32, -3))


@dataclasses.dataclass
class Case:
    """`kernel` is named twice, and sets out = 2 * x for n elements. A factory takes n, and its callable x and out."""

    kernel: object
    kind: str
    device: str = "cpu"
    count_launches: Callable[[], int] | None = None  # For a device that computes nothing.

    @property
    def backend(self):
        return autotune([SMALL, LARGE], factory=self.kind == "factory")(self.kernel).tuner.spec.backend

    def call(self):
        x, out = torch.arange(N, dtype=torch.float32, device=self.device), torch.zeros(N, device=self.device)
        if self.kind == "factory":
            return call_of_callable(Call((N,), {}, {"n": N}), (x, out), {})
        grid = (lambda meta: (N // abs(meta["BLOCK"]),)) if self.kind == "triton" else None
        return Call((x, out, N), {}, {"x": x, "out": out, "n": N}, grid)

    def has_run(self, call, launches):
        x, out, *_ = call.args
        assert torch.equal(x.cpu(), torch.arange(N, dtype=torch.float32))
        return self.count_launches() == launches if self.count_launches else torch.equal(out, 2 * x * bool(launches))


class BackendContract:
    def test_it_has_its_kind_and_the_kernels_name(self, case):
        assert (case.backend.kind, case.backend.original.__name__) == (case.kind, "twice")
        assert case.backend.fn is case.kernel

    def test_one_made_again_from_the_kernel_has_the_same_identity(self, case):
        backend, call = case.backend, case.call()
        identity = backend.identity(call)
        assert type(backend)(backend.fn).identity(case.call()) == identity
        assert backend.device(call).name in identity.device and identity.compiler

    def test_another_thread_builds_without_running_and_this_one_launches(self, case):
        backend, call = case.backend, case.call()
        backend.identity(call)
        with ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(backend.build, SMALL, call).result()
        compiled.load()
        assert case.has_run(call, launches=0)
        compiled.launch(call.with_names(compiled.parameter_names))
        assert case.has_run(call, launches=1)

    def test_a_build_serves_other_arguments_and_keeps_none(self, case):
        first, second = case.call(), case.call()
        compiled = case.backend.build(SMALL, first)
        compiled.load()
        arguments = [weakref.ref(tensor) for tensor in first.args[:2]]
        del first
        gc.collect()
        assert [argument() for argument in arguments] == [None, None]
        compiled.launch(second) if case.kind == "triton" else compiled.run(*second.args)
        assert case.has_run(second, launches=1)

    def test_what_it_says_of_the_arguments_is_safe(self, case):
        compiled = case.backend.build(SMALL, call := case.call())
        names = set(call.with_names(compiled.parameter_names).named)
        assert {"x", "out"} <= names
        assert compiled.writes is None or {"out"} <= compiled.writes <= names
        assert compiled.reads is None or {"x"} <= compiled.reads <= names
        assert compiled.allocates in (True, False) and compiled.writes_indirectly is False
        assert compiled.is_function or not inspect.isfunction(case.kernel) or case.kind == "factory"

    def test_launch_keys_are_stable_and_tell_different_launches_apart(self, case):
        backend, call = case.backend, case.call()
        small, large = backend.build(SMALL, call), backend.build(LARGE, call)
        assert len({small.launch_key(call), small.launch_key(call), large.launch_key(call)}) == 2

    def test_a_bad_config_raises_and_costs_only_itself(self, case):
        backend, call = case.backend, case.call()
        with pytest.raises(Exception, match="BLOCK must be positive"):
            compiled = backend.build(BROKEN, call)
            compiled.load()
            compiled.launch(call)
        compiled = backend.build(LARGE, call)
        compiled.load()
        compiled.launch(call)
        assert case.has_run(call, launches=1)
