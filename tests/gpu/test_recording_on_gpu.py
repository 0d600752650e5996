import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from autotune import autotune
from tests.support import blocks
from tests.test_autotune.recording.conftest import recorded  # noqa: F401

pytestmark = pytest.mark.gpu


def add_one(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def test_a_capture_is_counted_and_copies_nothing_until_a_call_outside_it(recorded):  # noqa: F811
    kernel, x = autotune(blocks(64), ["n"])(triton.jit(add_one)), torch.randn(64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(2):
            kernel[grid](x, 64)
    graph.replay()
    with pytest.raises(LookupError, match="graph capture"):
        recorded.rebuilt()
    before = x.clone()
    kernel[grid](x, 64)
    assert torch.equal(recorded.rebuilt()[1].args[0], before) and recorded.read().signatures[0].calls == 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_launches_in_a_compiled_graph_are_counted(recorded, backend):  # noqa: F811
    kernel, x = autotune(blocks(64), ["n"])(triton.jit(add_one)), torch.zeros(64, device="cuda")
    compiled = torch.compile(lambda x: (kernel[grid](x, 64), x * 2)[1], backend=backend, fullgraph=True)
    torch.compiler.reset()
    for _ in range(3):
        compiled(x)
    assert x[0].item() == 3 and recorded.read().signatures[0].calls == 3


FLA = """
    import sys, torch, triton, autotune
    autotune.patch_triton(all_kernels=True)
    from fla.ops.simple_gla import chunk_simple_gla

    for module in [module for name, module in sys.modules.items() if name.startswith("fla.")]:
        for kernel in vars(module).values():
            kernel = kernel.fn if isinstance(kernel, triton.runtime.Heuristics) else kernel
            if isinstance(kernel, triton.runtime.Autotuner):
                kernel.configs = kernel.configs[:: len(kernel.configs) - 1 or 1]  # The first and the last.
    torch.manual_seed(0)
    # No gate, which fla refuses on an H100 before Triton 3.7.1.
    inputs = [tensor.cuda().requires_grad_() for tensor in (torch.randn(3, 1, 70, 1, 16) / 2).half()]
    (out := chunk_simple_gla(*inputs)[0]).square().sum().backward()
    torch.save([out.detach().cpu(), *(tensor.grad.cpu() for tensor in inputs)], "results.pt")
    print(*autotune.base.tally.summary())
"""


@pytest.mark.needs("fla")
def test_an_fla_op_is_recorded_forward_and_backward_tuned_and_served(python, tmp_path):
    python(FLA, AUTOTUNE_RECORD="calls", AUTOTUNE_MODE="off")
    expected = torch.load(tmp_path / "results.pt")
    command = [sys.executable, "-m", "autotune", "run", "calls", "-o", "tuned.csv", "--gpus", "0", "--timeout", "300"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "chunk_bwd" in done.stdout and "unchecked" not in done.stderr, (
        done.stdout + done.stderr
    )
    served = python(FLA, AUTOTUNE_CONFIGS="tuned.csv", AUTOTUNE_MODE="strict", AUTOTUNE_CACHE_DIR="empty")
    assert " 0 tuned, " in served and " 0 loaded" not in served and served.endswith("0 unchecked")
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, rtol=2e-2, atol=2e-2)
