"""The emulation behaves as CUDA does. The tests that also run on a real GPU are what holds it to that."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests import emulation

pytestmark = pytest.mark.gpu

EXPRESSIONS = [
    "(1 - x) * 2 / 3 % 0.5",
    "x.long() & 1",
    "10.0**x",
    "x @ x.T",
    "torch.mm(x, x.T, out=x.new_empty(0))",
    "x[x > 2]",
    "x.clone().index_put_((x > 2,), x.new_ones(()))",
    "x.round().unique()",
    "x.T.sort(descending=True)",
    "x.half().double().cumsum(0)",
    "F.conv2d(x[None, None], x[None, None, :1])",
    "F.rms_norm(x, (3,))",
    "F.logsigmoid(x)",
    "torch._native_batch_norm_legit(x, None, None, x[0] * 0, x[1] * 1, True, 0.1, 1e-5)[0]",
]


@triton.jit
def add(x, y, out, scale, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, (tl.load(x + i, i < n) + tl.load(y + i, i < n)) * scale, i < n)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_operator_gives_what_it_gives_on_the_cpu(expression):
    x = torch.arange(6.0).view(2, 3)
    expected, actual = (eval(expression, {"torch": torch, "F": F, "x": x.to(device)}) for device in ("cpu", "cuda"))
    torch.testing.assert_close(actual, expected, check_device=False)


def test_cudas_operators_refuse_what_they_lack():
    x = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        x @ x
    with pytest.raises(RuntimeError, match="same device"):
        x + x.cpu()


def test_random_numbers_follow_the_devices_generator_and_leave_the_cpus_alone():
    torch.manual_seed(0)
    on_cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(8, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_triton_kernel_computes(dtype):
    x, y, out = torch.randn(3, 100, device="cuda").to(dtype)
    add[(2,)](x, y, out, 0.5, 100, BLOCK=64)
    assert torch.equal(out, (x + y) * 0.5)


def test_a_triton_kernel_takes_descriptors_and_tuples():
    @triton.jit
    def scale(source, pair):
        tl.store(pair[0] + tl.arange(0, 16), tl.sum(source.load([0, 0]), 0) * pair[1])

    x, out = torch.ones(3, 16, device="cuda"), torch.zeros(16, device="cuda")
    scale[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), (out, 5))
    assert out.tolist() == [15] * 16


def test_a_graph_does_its_work_at_each_replay_and_not_before():
    x, total, graph = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    add[(1,)](total, total, total, 1.0, 8, BLOCK=8)
    with torch.cuda.graph(graph):
        add[(1,)](x * 2, total, total, 1.0, 8, BLOCK=8)
    assert total.tolist() == [0] * 8
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert total.tolist() == [22] * 8


@triton.jit
def store_at(out, offset):
    tl.store(out + offset, 0.0)


@pytest.mark.skipif(torch.version.hip is not None, reason="the errors are CUDA's")
def test_reading_a_value_breaks_a_capture_and_an_illegal_access_breaks_the_context(python):
    script = """
        import os, torch
        from tests.gpu.test_emulation import store_at

        def attempt(step):
            try:
                step()
                print("passed", flush=True)
            except RuntimeError as error:
                print(str(error).splitlines()[0], flush=True)

        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            attempt(x.sum().item)
            attempt(graph.capture_end)
        attempt(lambda: store_at[(1,)](x, 1 << 42))
        attempt(torch.cuda.synchronize)
        attempt(x.sum)
        os._exit(0)
    """
    assert python(script).splitlines() == [
        "CUDA error: operation not permitted when stream is capturing",
        "CUDA error: operation failed due to a previous error during capture",
        "passed",
        *["CUDA error: an illegal memory access was encountered"] * 2,
    ]


@pytest.mark.emulated_gpu(reason="a real GPU computes these")
def test_what_cannot_be_computed_is_an_error():
    @triton.jit
    def in_assembly(out):
        tl.store(out, tl.inline_asm_elementwise("mov.b32 $0, 1;", "=r", [], tl.int32, True, 1))

    x = torch.ones(1, 1, 8, 64, dtype=torch.half, device="cuda")
    with pytest.raises(NotImplementedError, match=r"not emulated: aten\._scaled_dot_product"):
        F.scaled_dot_product_attention(x, x, x)
    with pytest.raises(RuntimeError, match=r"not emulated: .*inline_asm"):
        in_assembly[(1,)](x)


@pytest.mark.emulated_gpu(reason="it counts operations")
def test_operations_are_cudas_own_launches_and_copies():
    x = torch.ones(8, device="cuda")
    before = emulation.operations()
    add[(1,)](x.view(2, 4).T, x + 1, torch.empty_like(x), 1.0, 8, BLOCK=8)
    x.cpu()
    assert emulation.operations() - before == 3


def test_memory_runs_out(leave_free):
    leave_free(32)
    assert torch.empty(20 << 20, dtype=torch.uint8, device="cuda").is_cuda
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.emulated_gpu(reason="it sets the size and the mode of the devices")
def test_in_exclusive_mode_a_device_serves_one_process_at_a_time(python, tmp_path):
    other = """
import torch
for device in range(torch.cuda.device_count()):
    try:
        print(torch.cuda.mem_get_info(device)[1] >> 20)
    except RuntimeError as error:
        print(str(error).splitlines()[0])
"""
    holder = f"""
        import os, subprocess, sys, torch
        torch.ones(1, device="cuda")
        subprocess.run([sys.executable, "-c", {other!r}], env={{**os.environ, "CUDA_VISIBLE_DEVICES": "0,1"}})
    """
    variables = {"EMULATED_CUDA_EXCLUSIVE": str(tmp_path), "EMULATED_CUDA_MEMORY_MIB": "64"}
    busy = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    assert python(holder, CUDA_VISIBLE_DEVICES="1", **variables).splitlines() == ["64", busy]
    assert python(other, **variables).splitlines() == ["64", "64"]


@pytest.mark.emulated_gpu(reason="it sets the mode of the devices")
def test_the_driver_reports_the_compute_mode_once_it_has_started(python, tmp_path):
    script = """
        import ctypes
        COMPUTE_MODE, cuda, mode = 20, ctypes.CDLL("libcuda.so.1"), ctypes.c_int(-1)
        too_early = cuda.cuDeviceGetAttribute(ctypes.byref(mode), COMPUTE_MODE, 0)
        assert too_early and not cuda.cuInit(0) and not cuda.cuDeviceGetAttribute(ctypes.byref(mode), COMPUTE_MODE, 0)
        print({0: "default", 3: "exclusive process"}[mode.value])
    """
    assert python(script) == "default"
    assert python(script, EMULATED_CUDA_EXCLUSIVE=str(tmp_path)) == "exclusive process"
    assert not list(tmp_path.glob("*.lock")), "asking must not make a context"
