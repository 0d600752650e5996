"""Whole ops and a whole model, unedited, with every Triton launch ours."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from triton.runtime import Autotuner, Heuristics

import profiler
from autotune import patch_triton
from autotune.base import tally
from autotune.tuning.policy import Policy, as_default
from autotune.tuning.tuner import Tuner

pytestmark = [pytest.mark.gpu, pytest.mark.needs("fla", "liger_kernel")]
CONFIGS_KEPT = 3


@pytest.fixture
def reports(monkeypatch):
    """The report of each signature that is tuned. Each config is run and checked in full, and timed once."""
    monkeypatch.setattr(tally, "_kernels", {})
    torch.manual_seed(0)
    found = []
    select = Tuner._select
    monkeypatch.setattr(Tuner, "_select", lambda *args: found.append((args[0].spec.name, s := select(*args))) or s)
    with as_default(Policy("tune", {"warmup_iters": 0, "iters": 1, "do_bench": None})), torch.device("cuda"):
        yield lambda: [(name, selection.report) for name, selection in found]


def assert_all_ours_and_honest(reports, logged, checked, at_least):
    (summary,) = tally.summary()  # Any more lines would name kernels that are unchecked, or not ours.
    tuned = [(name, report) for name, report in reports() if report.source == "tuned"]
    assert len(dict(tuned)) >= at_least, summary
    for name, report in tuned:
        # On a GPU, some of a library's configs need more shared memory than there is.
        statuses = {trial.status for trial in report.trials if "out of resource" not in trial.message}
        assert statuses == {"ok"} and report.checked in checked, f"{name}\n{report}"
    assert logged() == []


@pytest.fixture
def shortened():
    """shortened() leaves each of fla's kernels a few configs, spread over its list."""
    originals = {}

    def shorten():
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
        for value in (value for module in modules for value in vars(module).values()):
            kernel = value.fn if isinstance(value, Heuristics) else value
            if isinstance(kernel, Autotuner) and (count := len(kernel.configs)) > CONFIGS_KEPT:
                originals[kernel] = configs = kernel.configs
                kernel.configs = [configs[step * (count - 1) // (CONFIGS_KEPT - 1)] for step in range(CONFIGS_KEPT)]

    yield shorten
    for kernel, configs in originals.items():
        kernel.configs = configs


def recurrence(q, k, v, decay, beta=None):
    """Linear attention, one token at a time. With `beta`, it is the delta rule."""
    state, outputs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for step in range(q.shape[1]):
        state, key, value = state * decay[:, step, ..., None].exp(), k[:, step, ..., None], v[:, step]
        if beta is not None:
            value = beta[:, step, :, None] * (value - (state * key).sum(-2))
        state = state + key * value[..., None, :]
        outputs.append((state * q[:, step, ..., None]).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1)


def assert_matches(op, reference, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    on_host = [tensor.detach().float().cpu().requires_grad_() for tensor in inputs]
    actual, expected = op(*inputs)[0], reference(*on_host)
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, upstream)
    wanted = torch.autograd.grad(expected, on_host, upstream.float().cpu())
    for got, exact in zip((actual, *gradients), (expected, *wanted), strict=True):
        assert (got.detach().float().cpu() - exact).norm() < 0.02 * exact.norm()


def attention_inputs():
    q, k, v = torch.randn(3, 1, 100, 2, 32)
    return [tensor.half() for tensor in (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v)]


def test_flas_gated_delta_rule_forward_and_backward(reports, logged, shortened):
    with patch_triton(all_kernels=True):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        shortened()
        decay, beta = F.logsigmoid(torch.randn(1, 100, 2) + 2), torch.rand(1, 100, 2).half()
        reference = lambda q, k, v, decay, beta: recurrence(q, k, v, decay[..., None], beta)
        assert_matches(chunk_gated_delta_rule, reference, *attention_inputs(), decay, beta)
    assert_all_ours_and_honest(reports, logged, ("consensus", "baseline"), at_least=7)


def test_flas_gated_linear_attention_forward_and_backward(reports, logged, shortened):
    with patch_triton(all_kernels=True):
        from fla.ops.gla import chunk_gla

        shortened()
        assert_matches(chunk_gla, recurrence, *attention_inputs(), F.logsigmoid(torch.randn(1, 100, 2, 32) + 2))
    assert_all_ours_and_honest(reports, logged, ("consensus", "baseline"), at_least=8)


@pytest.mark.needs("transformers")
def test_a_llama_with_liger_trains_as_it_does_untuned(reports, logged, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take our folder for Hugging Face's package.
    with patch_triton():  # This imports all of Liger's ops, and later tests expect their autotuners to be ours.
        from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import LlamaConfig, LlamaForCausalLM

    apply_liger_kernel_to_llama()
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    untuned = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, attn_implementation="eager"))
    tuned, batches = copy.deepcopy(untuned), torch.randint(96, (2, 1, 8))

    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        for tokens in batches:
            optimizer.zero_grad()
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            seen += [loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())]
            optimizer.step()
        return seen

    expected = train(untuned)
    with patch_triton(all_kernels=True):
        profiler.assert_close(train(tuned), expected)
    assert_all_ours_and_honest(reports, logged, ("baseline",), at_least=6)
