"""fla-core and liger-kernel as installed, under `patch_triton()`, in the interpreter. `make test-libraries` runs these.

Each op must match PyTorch forward and backward, with every one of the library's configs tried and none rejected.
"""

import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.runtime.autotuner import Autotuner

import profiler
from autotune import patch_triton
from autotune.frontend.kernel import TunedKernel
from profiler.timing import Schedule

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.interpreter,
    pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs the libraries; run make test-libraries"),
    pytest.mark.filterwarnings("ignore:Triton is not supported on current platform"),
]


@pytest.fixture(autouse=True)
def patched():
    torch.manual_seed(0)
    with patch_triton():
        yield


@pytest.fixture
def tuned(logged):
    """tuned() gives the names of the kernels that this test tuned, having seen that no config of theirs failed."""
    for kernel in our_kernels():
        kernel.cache.clear()
    before = {kernel: kernel.report for kernel in our_kernels()}

    def names():
        fresh = [kernel for kernel in our_kernels() if kernel.report is not before.get(kernel)]
        for kernel in fresh:
            report = kernel.report
            # On a GPU, some of a library's configs need more shared memory, or more registers, than there are.
            too_large = "OutOfResources: out of resource", "it would spill"
            fitting = [trial.status for trial in report.trials if not (trial.message or "").startswith(too_large)]
            assert len(report.trials) == len(set(kernel.configs)) <= 2 * len(fitting), str(report)
            assert set(fitting) == {"ok"}, str(report)
            assert (report.source, report.checked) == ("tuned", "consensus"), str(report)
        assert logged() == []
        return {kernel.base_fn.__name__ for kernel in fresh}

    return names


@pytest.fixture
def timed_once(monkeypatch):
    """In place of the race, which takes minutes over Liger's configs. All are still run and checked."""
    monkeypatch.setattr("autotune.runners.timers.schedule_of", lambda options: Schedule(warmup_iters=0, iters=1))


def our_kernels():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("fla.", "liger_kernel."))]
    values = [value for module in modules for value in vars(module).values()]
    values += [value.fn for value in values if isinstance(value, triton.runtime.Heuristics)]
    return {value for value in values if isinstance(value, TunedKernel)}


def randn(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def assert_matches(op, reference, *inputs):
    expected = reference(*inputs)
    upstream = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, inputs, upstream)
    actual = op(*inputs)
    profiler.assert_close(actual.detach(), expected.detach(), rtol=1e-4)
    profiler.assert_close(torch.autograd.grad(actual, inputs, upstream.clone()), wanted, rtol=1e-4)


def test_flas_rotary_in_place_rotates_once(tuned):
    from fla.modules.rotary.ops import rotary_embedding, rotary_embedding_inplace_kernel

    angles = torch.randn(24, 8)
    cos, sin = angles.cos(), angles.sin()

    def reference(x):
        (first, second), c, s = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([first * c - second * s, first * s + second * c], -1)

    def in_place(x):
        given = x.clone()
        rotated = rotary_embedding(given, cos, sin, inplace=True)
        assert rotated.data_ptr() == given.data_ptr()
        return rotated

    assert_matches(in_place, reference, randn(1, 24, 2, 16))
    assert tuned() == {"_rotary_embedding_kernel"}
    assert (rotary_embedding_inplace_kernel.restore_value, len(rotary_embedding_inplace_kernel.cache)) == (["x"], 1)


def test_flas_rms_norm(tuned):
    from fla.modules.norm.layernorm import rms_norm

    reference = lambda x, weight: F.rms_norm(x, (48,), weight, eps=1e-5)
    assert_matches(lambda x, weight: rms_norm(x, weight, None), reference, randn(2, 50, 48), randn(48))
    assert tuned() == {"layer_norm_fwd_kernel", "layer_norm_bwd_kernel"}


def test_flas_layer_norm_of_long_rows_with_a_residual(tuned):
    from fla.modules.norm.layernorm import layer_norm

    reference = lambda x, weight, bias, residual: F.layer_norm(x + residual, (600,), weight, bias)
    assert_matches(layer_norm, reference, randn(5, 600), randn(600), randn(600), randn(5, 600))
    assert tuned() == {"layer_norm_fwd_kernel_row", "layer_norm_bwd_kernel_row"}


def test_flas_gated_rms_norm(tuned):
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    reference = lambda x, gate, weight: F.rms_norm(x, (48,), weight, eps=1e-6) * F.silu(gate)
    assert_matches(lambda *inputs: rms_norm_gated(*inputs, None), reference, randn(70, 48), randn(70, 48), randn(48))
    assert len(tuned()) == 2


def test_flas_swiglu(tuned):
    from fla.modules.activations.ops import swiglu

    assert_matches(swiglu, lambda x, y: F.silu(x) * y, randn(9, 100), randn(9, 100))
    assert tuned() == {"swiglu_fwd_kernel", "swiglu_fwdbwd_kernel"}


def test_flas_gated_recurrence(tuned):
    from fla.ops.hgrn import fused_recurrent_hgrn

    def reference(x, gate):
        states = [torch.zeros_like(x[:, 0])]
        for step in range(x.shape[1]):
            states.append(gate[:, step].exp() * states[-1] + x[:, step])
        return torch.stack(states[1:], 1)

    gate = F.logsigmoid(torch.randn(1, 6, 40)).requires_grad_()
    assert_matches(lambda x, gate: fused_recurrent_hgrn(x, gate)[0], reference, randn(1, 6, 40), gate)
    assert tuned() == {"fused_recurrent_hgrn_fwd_kernel", "fused_recurrent_hgrn_bwd_kernel"}


def test_ligers_fused_moe_which_sums_with_atomics(tuned, timed_once):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tokens, hidden, inner, experts = 6, 72, 72, 2
    chosen = torch.rand(tokens, experts).argsort(-1).int()

    def reference(x, gate_up, down, weights):
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen], weights)

    assert_matches(
        lambda x, gate_up, down, weights: LigerFusedMoEFunction.apply(x, gate_up, down, chosen, weights),
        reference,
        randn(tokens, hidden),
        randn(experts, 2 * inner, hidden, scale=0.1),
        randn(experts, hidden, inner, scale=0.1),
        randn(tokens, 2),
    )
    assert {"_fused_up_proj_swiglu_kernel", "_moe_bwd_down_proj_kernel", "_moe_bwd_dW1_kernel"} < tuned()


def test_ligers_mlp_which_shapes_descriptors_in_hooks_and_reads_best_config(tuned, timed_once):
    mlp = importlib.import_module("liger_kernel.ops.mlp")
    x, gate, up, down = randn(1, 70, 32), randn(48, 32, scale=0.2), randn(48, 32, scale=0.2), randn(32, 48, scale=0.2)
    expected = F.silu(x @ gate.T) * (x @ up.T)
    upstream = torch.randn_like(x)
    (wanted,) = torch.autograd.grad(expected @ down.T, x, upstream)

    # The steps of its autograd function, which itself insists on a GPU.
    with torch.no_grad():
        saved, best = mlp.gemm_swiglu(x, gate, up, 1.0)
        profiler.assert_close(saved[..., :48], expected, rtol=1e-4)
        mlp.swiglu_backward_dGU(upstream, down, saved, best, 1.0, 1.0)
        profiler.assert_close(mlp.swiglu_backward_dI(gate, up, saved), wanted, rtol=1e-4)
    assert best in mlp._swiglu_kernel_forward.configs
    assert len(tuned()) == 2


def test_flas_own_subclass_of_tritons_autotuner_keeps_working(tuned, monkeypatch):
    norm = importlib.import_module("fla.modules.norm.l2norm")
    theirs = [norm.l2norm_fwd_kernel, norm.l2norm_bwd_kernel]
    for kernel in theirs:
        assert type(kernel).__bases__ == (Autotuner,)
        # Triton's own timer needs a GPU.
        monkeypatch.setitem(vars(kernel), "do_bench", lambda call, quantiles: call() or [1.0] * 3)
    assert_matches(norm.l2norm, lambda x: F.normalize(x, dim=-1), randn(20, 48))
    assert all(kernel.cache for kernel in theirs)
    assert tuned() == set()


def test_the_kernel_under_one_of_flas_can_be_launched_with_a_config_of_the_callers(tuned):
    from fla.modules.activations.ops import sigmoid_fwd_kernel

    x, y = torch.randn(4, 8), torch.empty(4, 8)
    sigmoid_fwd_kernel.fn[(1,)](x, y, 8, 8, T=32, D=8, B=32)
    profiler.assert_close(y, x.sigmoid())
    assert tuned() == set()


def test_fla_finds_the_parameters_that_it_looks_for():
    from fla.utils import autotune_cache_kwargs

    assert autotune_cache_kwargs == {"cache_results": True, "do_bench": None}
