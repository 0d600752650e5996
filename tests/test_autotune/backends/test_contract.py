"""The package's backends, held to the contract. TileLang's are in its own tests, and NVRTC's in tests/gpu."""

import pytest
import torch
import triton
import triton.language as tl

from tests.test_autotune.backends.contract import BackendContract, Case


class TestFunction(BackendContract):
    @pytest.fixture
    def case(self):
        def twice(x, out, n, BLOCK):
            assert BLOCK > 0, "BLOCK must be positive"
            torch.mul(x, 2, out=out)

        return Case(twice, "function")


class TestFactory(BackendContract):
    @pytest.fixture
    def case(self):
        def twice(n, BLOCK):
            assert BLOCK > 0, "BLOCK must be positive"
            return lambda x, out: torch.mul(x, 2, out=out)

        return Case(twice, "factory")


@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 0, "BLOCK must be positive")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@pytest.mark.standin
class TestCompiledTriton(BackendContract):
    @pytest.fixture
    def case(self, cuda):
        return Case(twice, "triton", count_launches=lambda: cuda.launches[0])


@pytest.mark.interpreter
class TestInterpretedTriton(BackendContract):
    @pytest.fixture
    def case(self):
        return Case(twice, "triton")
