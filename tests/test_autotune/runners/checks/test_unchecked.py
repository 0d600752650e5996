"""A check that could not have failed gives "none" and one warning, and is repeated on data that can fail it."""

import json

import pytest
import torch

from autotune import autotune, mode
from tests.support import Stopwatch, blocks

CHECKS = [{}, {"reference": lambda a, b, bias: a @ b + bias}]


def product(a, b, BLOCK):
    return a[:, :8] @ b[:8] if BLOCK == 8 else a @ b


def linear(**options):
    """The fastest config drops half of K."""

    def kernel(a, b, bias, BLOCK):
        watch.note(BLOCK)
        return product(a, b, BLOCK) + bias

    watch = Stopwatch()
    return autotune(blocks(8, 16, 32, 64), do_bench=watch, **options)(kernel)


def real():
    torch.manual_seed(0)
    return {"a": torch.randn(4, 16), "b": torch.randn(16, 4), "bias": torch.randn(4)}


def with_blank(name, value=0.0):
    return real() | {name: torch.full_like(real()[name], value)}


@pytest.mark.parametrize("options", CHECKS)
@pytest.mark.parametrize(("name", "value"), [("a", 0.0), ("b", 0.0), ("a", torch.nan)])
@pytest.mark.parametrize("same_process", [True, False])
def test_a_warm_up_on_a_blank_input_is_checked_again_on_real_data(same_process, name, value, options, logged):
    kernel = linear(**options)
    for _ in range(3):
        kernel(**with_blank(name, value))
    assert (kernel.report.best, kernel.report.checked) == ({"BLOCK": 8}, "none")
    (warning,) = logged()
    assert "only zeros or NaN" in warning

    kernel, arguments = kernel if same_process else linear(**options), real()
    torch.testing.assert_close(kernel(**arguments), arguments["a"] @ arguments["b"] + arguments["bias"])
    assert kernel.report.best == {"BLOCK": 16} and kernel.report.checked != "none"


def test_real_data_is_noticed_soon_after_a_long_warm_up():
    kernel, blank, arguments = linear(), with_blank("a"), real()
    for _ in range(1000):
        kernel(**blank)
    for _ in range(1000 // 8):
        kernel(**arguments)
    assert kernel.report.checked == "consensus"


def test_another_warm_up_does_not_repeat_the_vote():
    linear()(**with_blank("a"))
    (kernel := linear())(**with_blank("a"))
    assert (kernel.report.source, kernel.report.checked) == ("cache", "none")


@pytest.mark.parametrize("options", CHECKS)
def test_a_bias_of_zeros_hides_nothing(options):
    report = linear(**options).tune(**with_blank("bias"))
    assert report.best == {"BLOCK": 16} and report.checked != "none"


@pytest.mark.parametrize("padding", [{"slots": torch.full((8,), -1)}, {"count": 0}])
def test_a_padded_call_that_stores_nothing_is_checked_again(padding, logged):
    @autotune(blocks(2, 4, 8), key=[], iters=1)
    def store(x, cache, slots, count, BLOCK):
        used = slots[:count] >= 0
        cache[slots[:count][used]] = x[:count][used]

    arguments = {"x": torch.randn(8), "cache": torch.randn(8), "slots": torch.randperm(8), "count": 8}
    store(**arguments | padding)
    assert store.report.checked == "none" and len(logged()) == 1
    store(**arguments)
    assert store.report.checked == "consensus" and len(logged()) == 1


@pytest.mark.parametrize(("kernel", "checked"), [(torch.Tensor.sigmoid_, "none"), (lambda x: x.fill_(3), "consensus")])
def test_zeros_in_the_only_argument_matter_if_the_kernel_reads_them(kernel, checked):
    tuned = autotune(blocks(1, 2), iters=1)(lambda x, BLOCK: kernel(x) is None or None)
    assert tuned.tune(torch.zeros(8)).checked == checked


@pytest.mark.parametrize("options", CHECKS)
@pytest.mark.parametrize("name", ["cached", "strict"])
def test_a_mode_that_never_measures_serves_an_unchecked_entry_with_one_warning(name, options, logged):
    linear(**options)(**with_blank("a"))
    with mode(name):
        kernel = linear(**options)
        for _ in range(2):
            kernel(**real())
    assert (kernel.report.source, kernel.report.checked) == ("cache", "none")
    assert ["stored unchecked" in warning for warning in logged()] == [False, True]


def test_the_entry_names_the_placeholders_only_while_it_is_unchecked(cache):
    for arguments, names in (with_blank("a"), ["a"]), (real(), None):
        linear()(**arguments)
        (path,) = cache.rglob("*.json")
        assert json.loads(path.read_text()).get("recheck_on") == names


@pytest.mark.parametrize("options", CHECKS)
@pytest.mark.parametrize("warm_up", [lambda a: a * 0, lambda a: a[:0]], ids=["signed zeros", "no rows"])
def test_other_placeholders_are_checked_again_too(warm_up, options):
    kernel, arguments = linear(key=[], **options), real()
    kernel(**arguments | {"a": warm_up(arguments["a"])})
    assert kernel.report.checked == "none"
    kernel(**arguments)
    assert kernel.report.best == {"BLOCK": 16} and kernel.report.checked != "none"


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("same_process", [True, False])
@pytest.mark.parametrize(("pack", "unpack"), [(tuple, tuple), (lambda pair: dict(enumerate(pair)), dict.values)])
def test_a_blank_input_inside_a_container_is_checked_again(pack, unpack, same_process, has_reference, logged):
    def kernel(pair, bias, BLOCK):
        watch.note(BLOCK)
        return product(*unpack(pair), BLOCK) + bias

    watch, (a, b, bias) = Stopwatch(), real().values()
    options = {"reference": lambda pair, bias: product(*unpack(pair), 0) + bias} if has_reference else {}
    make = lambda: autotune(blocks(8, 16, 32, 64), do_bench=watch, **options)(kernel)
    (tuned := make())(pack([0 * a, b]), bias)
    assert tuned.report.checked == "none" and len(logged()) == 1
    tuned = tuned if same_process else make()
    torch.testing.assert_close(tuned(pack([a, b]), bias), a @ b + bias)
    assert tuned.report.checked != "none"


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_call_that_is_masked_out_entirely_is_checked_again(dtype, has_reference, logged):
    def kernel(a, b, mask, BLOCK):
        watch.note(BLOCK)
        return product(a, b, BLOCK).where(mask.bool(), -1.0)

    watch, (a, b, _), mask = Stopwatch(), real().values(), torch.tensor([1, 1, 0, 1]).to(dtype)
    expected = lambda a, b, mask: (a @ b).where(mask.bool(), -1.0)
    tuned = autotune(blocks(8, 16, 32, 64), do_bench=watch, reference=expected if has_reference else None)(kernel)
    tuned(a, b, torch.zeros_like(mask))
    assert tuned.report.checked == "none" and len(logged()) == 1
    torch.testing.assert_close(tuned(a, b, mask), expected(a, b, mask))
    assert tuned.report.checked != "none"


def attention(q, kv, scale):
    return (q @ kv.T * scale).softmax(1) @ kv


def embedding_bags(ids, table, scale):
    return table[ids if scale == 1 else ids[:, :1].expand_as(ids)].sum(1)


WARM_UPS = {
    "queries": (attention, torch.float32),
    "a gate": (lambda x, y, scale: (x * scale).sigmoid() * y, torch.bfloat16),
    "a summand": (lambda x, residual, scale: x * scale + residual, torch.float32),
    "the input of one output": (lambda x, y, scale: (x * scale, y + 1), torch.float32),
    "token ids": (embedding_bags, torch.int64),
    "counts": (lambda counts, y, scale: counts[:, :: int(1 / scale)].sum(1) + 1, torch.int32),
}


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize(("function", "dtype"), WARM_UPS.values(), ids=WARM_UPS)
def test_zeros_in_the_main_input_prove_nothing_even_if_the_other_inputs_show(function, dtype, has_reference, logged):
    reference = (lambda x, y: function(x, y, 1)) if has_reference else None

    @autotune(blocks(1, 2, 3, 4), do_bench=(watch := Stopwatch()), reference=reference)
    def kernel(x, y, BLOCK):
        watch.note(BLOCK)
        return function(x, y, 0.5 if BLOCK == 1 else 1)

    x, y = (3 * torch.rand(16, 16)).to(dtype), torch.randn(16, 16)
    kernel(torch.zeros_like(x), y)
    assert (kernel.report.best, kernel.report.checked, len(logged())) == ({"BLOCK": 1}, "none", 1)
    kernel(x, y)
    assert kernel.report.best == {"BLOCK": 2} and kernel.report.checked != "none"


def test_a_bias_of_zeros_may_come_first():
    kernel = autotune(blocks(1, 2), iters=1)(lambda bias, a, b, BLOCK: torch.addmm(bias, a, b))
    assert kernel.tune(**with_blank("bias")).checked == "consensus"
