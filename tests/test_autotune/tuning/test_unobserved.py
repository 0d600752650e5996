"""Whatever observes the caller's torch operations sees one real launch, and nothing of the tuning."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from autotune import autotune
from tests.support import InOrder, blocks

OPTIONS = [{}, {"reference": lambda a, b: a @ b}, {"manual_check": lambda out, ref, a, b: torch.allclose(out, a @ b)}]


def product(a, b, BLOCK):
    return torch.cat([rows @ b for rows in a.split(BLOCK)])


def tuned(fn=product, **options):
    return autotune(blocks(1, 2, 4), do_bench=InOrder(), **options)(fn)


def operands():
    return torch.randn(4, 8), torch.randn(8, 8)


class Operators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self, seen):
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("modes", [[Operators], [Functions], [Operators, Functions, Operators, Functions]])
def test_modes_see_what_they_would_see_of_one_plain_call(modes, options):
    def seen_of(fn):
        seen, arguments = [], operands()
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode(seen))
            fn(*arguments)
        return seen

    kernel = tuned(**options)
    assert seen_of(kernel) == seen_of(lambda a, b: product(a, b, 4))
    assert kernel.report.source == "tuned" and kernel.report.checked != "none"


def test_the_flop_counter_counts_one_launch_also_of_a_factory():
    kernel = autotune(blocks(1, 2), factory=True)(lambda BLOCK: (w := torch.eye(8) @ torch.eye(8), lambda a: a @ w)[1])
    with FlopCounterMode(display=False) as counter:
        kernel()(torch.randn(4, 8))
    assert counter.get_total_flops() == 2 * 4 * 8 * 8


def test_saved_tensor_hooks_see_only_the_real_launch():
    def with_grad(a, b, BLOCK):
        with torch.enable_grad():
            return product(a, b, BLOCK)

    packed, (a, b) = [], operands()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        tuned(with_grad)(a.requires_grad_(), b)
    assert len(packed) == 1 and packed[0] is b


@pytest.mark.parametrize("options", OPTIONS)
def test_gradients_are_right_under_selective_checkpointing(options):
    kernel, (a, b) = tuned(**options), operands()
    (expected,) = torch.autograd.grad((a.requires_grad_() @ b).sin().matmul(b).cos().sum(), a)
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
    out = checkpoint(lambda a: kernel(a, b).sin().matmul(b).cos(), a, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), a)[0], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_holds_one_launch():
    kernel = tuned(lambda a, b, BLOCK: a.mul_(b[:4]))
    traced = torch.jit.trace(lambda a, b: kernel(a, b), operands(), check_trace=False)
    assert str(traced.graph).count("aten::mul") == 1


def test_trials_keep_the_default_device():
    devices = set()
    with torch.device("meta"):
        tuned(lambda x, BLOCK: devices.add(torch.empty(1).device.type) or x + 1)(torch.arange(2.0, device="cpu"))
    assert devices == {"meta"}


def test_fake_tensors_are_still_not_tuned_on(logged):
    kernel = tuned()
    with FakeTensorMode():
        assert kernel(*operands()).shape == (4, 8)
    assert kernel.report.source == "fallback" and "fake" in logged()[0]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, torch.func.jacrev])
def test_nothing_is_tuned_under_a_transform(transform, logged):
    kernel, x = tuned(lambda x, BLOCK: x.sin()), torch.randn(3, 4)
    assert torch.equal(transform(kernel)(x), transform(torch.sin)(x))
    assert kernel.report.source == "fallback" and "torch.func" in logged()[0]
