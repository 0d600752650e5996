"""Illegal accesses and hangs on a GPU. Each happens in a process of its own, and each kernel ends by itself."""

import os
import signal

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from autotune import autotune
from tests.support import blocks, statuses

pytestmark = [pytest.mark.gpu, pytest.mark.needs("tenacity")]


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 64:
        # Not an offset from `out`, which AMD's buffer instructions would cut to 32 bits.
        tl.store((4 * at + (1 << 42)).to(out.dtype), 0.0)
    if BLOCK == 512 and tl.program_id(0) == 0:
        end = tl.extra.cuda.globaltimer() + 30_000_000_000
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
    assert tune(32, 512, 128, timeout=10) == {32: "ok", 512: "timeout", 128: "ok"}


def test_an_illegal_access_in_process_is_got_past_by_the_next_run(python):
    script = """
        import os, resource
        from autotune import TuningError
        from tests.gpu.test_faults_on_gpu import tune
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            print(tune(32, 64, 128), flush=True)
        except TuningError as error:
            print(error, flush=True)
        os._exit(0)
    """
    process = python(script, wait=False)
    first, _ = process.communicate(timeout=120)
    if torch.version.hip and process.returncode == -signal.SIGABRT:
        assert "Memory access fault" in first
    else:
        assert process.returncode == 0 and "BLOCK=64" in first and "The next run will get past it" in first, first
    assert "64: 'fault'" in python(script)


def test_the_illegal_access_keeps_its_64_bit_address_on_gfx942():
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    under_2_gib = {(index,): [["tt.pointer_range", 32]] for index in (0, 1)}
    source = ASTSource(double, signature, {"BLOCK": 64}, under_2_gib)
    assembly = triton.compile(source, GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]
    assert "global_store_dword" in assembly


@pytest.mark.two_gpus
@pytest.mark.parametrize("current", [0, 1])
def test_the_worker_uses_the_card_that_the_arguments_are_on(current, tmp_path):
    def card(device):
        return str(torch.cuda.get_device_properties(device).uuid)

    @autotune([{"BLOCK": 1}, {"BLOCK": 2}], isolate=True)
    def note_cards(x, BLOCK):
        (tmp_path / f"{os.getpid()}.cards").write_text(f"{card(x.device)} {card(torch.cuda.current_device())}")
        return x + 1

    with torch.cuda.device(current):
        note_cards(torch.ones(8, device="cuda:1"))
    seen = {int(file.stem): file.read_text() for file in tmp_path.glob("*.cards")}
    assert seen.pop(os.getpid()) == f"{card(1)} {card(current)}"  # The winner runs as a plain call would.
    assert [*seen.values()] == [f"{card(1)} {card(1)}"]
    assert statuses(note_cards.report) == {1: "ok", 2: "ok"}
