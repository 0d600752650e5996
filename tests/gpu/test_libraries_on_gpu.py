"""fla-core and liger-kernel under `patch_triton()`, on `cuda` tensors, with nothing in `torch.cuda` replaced."""

import pytest
import torch
import torch.nn.functional as F
import triton.testing

import profiler
from tests.test_libraries import (  # noqa: F401 (pytest finds these fixtures and tests here, under this file's marks)
    patched,
    test_flas_gated_recurrence,
    test_flas_rms_norm,
    test_flas_rotary_in_place_rotates_once,
    tuned,
)

pytestmark = [pytest.mark.gpu, pytest.mark.needs("fla", "liger_kernel")]


@pytest.fixture(autouse=True)
def on_gpu():
    with torch.device("cuda"):
        yield


def test_ligers_mlp_forward_and_backward(tuned):  # noqa: F811
    from liger_kernel.ops.mlp import LigerMLPFunction

    shapes = (1, 70, 32), (48, 32), (48, 32), (32, 48)
    inputs = [(torch.randn(shape, dtype=torch.half) / 2).requires_grad_() for shape in shapes]
    x, gate, up, down = wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    expected = (F.silu(x @ gate.T) * (x @ up.T)) @ down.T
    upstream = torch.randn_like(inputs[0])

    actual = LigerMLPFunction.apply(*inputs)
    profiler.assert_close(actual.detach(), expected.detach())
    profiler.assert_close(
        torch.autograd.grad(actual, inputs, upstream), torch.autograd.grad(expected, wide, upstream.float())
    )
    assert tuned() == {"_swiglu_kernel_forward", "_swiglu_kernel_backward_dI"}


def test_flas_wrapper_of_tritons_timer_leaves_the_timing_to_the_race(tuned, monkeypatch):  # noqa: F811
    from fla.modules.norm.l2norm import l2norm
    from fla.utils import autotune_cache_kwargs

    assert autotune_cache_kwargs["do_bench"]
    monkeypatch.delattr(triton.testing, "do_bench")
    x = torch.randn(2, 600)
    profiler.assert_close(l2norm(x), F.normalize(x, dim=1))
    assert tuned() == {"l2norm_fwd_kernel_row"}
