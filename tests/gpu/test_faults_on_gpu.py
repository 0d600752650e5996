"""Real faults of a real GPU. Each happens in a process of its own, and each kernel ends by itself."""

import pytest
import torch
import triton
import triton.language as tl

from autotune import autotune
from tests.support import blocks, statuses

pytestmark = pytest.mark.gpu


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 64:
        tl.store(out + at + (1 << 42), 0.0)
    if BLOCK == 512 and tl.program_id(0) == 0:
        end = tl.extra.cuda.globaltimer() + 15_000_000_000
        while tl.extra.cuda.globaltimer() < end:
            pass
    tl.store(out + at, 2 * tl.load(x + at, at < n), (at < n) | (BLOCK == 256))  # That one overruns.


def tune(*sizes, **options):
    kernel = autotune(blocks(*sizes), reference=lambda x: 2 * x, **options)(double)
    x, out = torch.randn(1001, device="cuda")[1:], torch.zeros(1004, device="cuda")[4:]
    kernel[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, out, 1000)
    assert torch.equal(out, 2 * x)
    return statuses(kernel.report)


def test_an_illegal_access_and_an_overrun_are_faults_and_the_callers_context_lives():
    assert tune(32, 64, 256, 128, isolate=True) == {32: "ok", 64: "fault", 256: "fault", 128: "ok"}


@pytest.mark.skipif(torch.version.hip is not None, reason="it reads NVIDIA's clock")
def test_a_kernel_that_outlasts_the_timeout_is_a_timeout():
    assert tune(32, 512, 128, timeout=5) == {32: "ok", 512: "timeout", 128: "ok"}


def test_an_illegal_access_in_process_is_got_past_by_the_next_run(python):
    script = """
        from autotune import TuningError
        from tests.gpu.test_faults_on_gpu import tune
        try:
            print(tune(32, 64, 128), flush=True)
        except TuningError as error:
            print(error, flush=True)
        import os
        os._exit(0)
    """
    assert "BLOCK=64" in (first := python(script)) and "The next run will get past it" in first
    assert "64: 'fault'" in python(script)


def test_the_worker_uses_the_callers_card():
    last = torch.cuda.device_count() - 1
    uuid = str(torch.cuda.get_device_properties(last).uuid)

    @autotune([{"BLOCK": 1}, {"BLOCK": 2}], isolate=True)
    def on_card(x, BLOCK):
        assert str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid) == uuid
        return x + 1

    on_card(torch.ones(8, device=f"cuda:{last}"))
    assert statuses(on_card.report) == {1: "ok", 2: "ok"}
