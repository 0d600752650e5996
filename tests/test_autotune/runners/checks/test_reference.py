"""A config that fails `reference` or `manual_check` never wins. Under InOrder the last config is the fastest."""

import numpy as np
import pytest
import torch

import profiler
from autotune import TuningError, autotune
from tests.support import InOrder, blocks, statuses

LAST_IS_WRONG = {1: "ok", 2: "ok", 3: "wrong"}


def tuned(fn, **options):
    return autotune(blocks(1, 2, 3), do_bench=InOrder(), **options)(fn)


def data():
    return torch.arange(1.0, 9)


def two_outputs(x, low, high, BLOCK):
    low.copy_(x - 1)
    high.copy_(x + (1 if BLOCK < 3 else 2))


def test_fastest_config_loses_when_its_output_is_wrong():
    kernel = tuned(lambda x, BLOCK: x * (2 if BLOCK < 3 else 2.01), reference=lambda x: x * 2)
    assert torch.equal(kernel(data()), data() * 2)
    assert (statuses(kernel.report), kernel.report.checked) == (LAST_IS_WRONG, "reference")
    assert "8 of 8 elements differ" in kernel.report.trials[2].message


@pytest.mark.parametrize("options", [{"rtol": 0.01}, {"atol": 0.1}, {"check": False}])
def test_the_tolerance_can_be_loosened(options):
    kernel = tuned(lambda x, BLOCK: x * (2 if BLOCK < 3 else 2.01), reference=lambda x: x * 2, **options)
    assert kernel.tune(data()).best == {"BLOCK": 3}


def test_max_mismatch_lets_a_fraction_off():
    kernel = tuned(lambda x, BLOCK: x * (x > BLOCK), reference=lambda x: x, max_mismatch=0.25)
    assert statuses(kernel.tune(data())) == LAST_IS_WRONG


@pytest.mark.parametrize(
    "options",
    [
        {"reference": lambda x: (x - 1, x + 1)},
        {"reference": lambda x: (x + 1, x - 1), "outputs": ["high", "low"]},
        {"reference": lambda x: x + 1, "outputs": ["high"]},
        {"reference": lambda x: {"high": x + 1}},
        {"reference": lambda x: {"high": x + 1, "low": x}, "outputs": ["high"]},
        {"reference": lambda **all: (all["x"] - 1, all["x"] + 1)},
        {
            "reference": lambda x: (x - 1, x + 1),
            "manual_check": lambda out, ref: profiler.manual_check(out, ref, index=np.s_[:2]),
        },
        {"reference": lambda x: {"high": x + 1}, "manual_check": lambda out, ref: out["high"][0] == ref["high"][0]},
        {"manual_check": lambda out, ref, x: ref is None and torch.equal(out["high"] - out["low"], x * 0 + 2)},
        {"manual_check": lambda out, ref, BLOCK: BLOCK < 3},
    ],
)
def test_several_outputs_are_matched_to_the_reference(options):
    assert statuses(tuned(two_outputs, **options).tune(data(), torch.zeros(8), torch.zeros(8))) == LAST_IS_WRONG


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": lambda x: x + 1}, r"the outputs are: low, high. Name them with outputs="),
        ({"reference": lambda x: (x, x), "outputs": ["low"]}, "returned 2 value"),
        ({"reference": lambda x: {"hihg": x}}, "Did you mean 'high'"),
        ({"reference": lambda x: {"low": x}, "outputs": ["high"]}, "gives nothing for it"),
        ({"reference": lambda x: {"low": x[:2]}}, r"shape \(2,\) for the output 'low', which has shape \(8,\)"),
        ({"reference": lambda x: None}, "reference returned None"),
    ],
)
def test_a_reference_that_does_not_fit_the_outputs_says_how_to_name_them(options, message):
    low = torch.zeros(8)
    with pytest.raises(ValueError, match=message):
        tuned(two_outputs, **options)(data(), low, torch.zeros(8))
    assert not low.any()


@pytest.mark.parametrize("option", ["reference", "manual_check"])
def test_a_bug_in_the_users_check_propagates(option):
    callback = {"reference": lambda x: x.nope, "manual_check": lambda out, ref: out.nope}[option]
    with pytest.raises(AttributeError, match="nope"):
        tuned(lambda x, BLOCK: x + 1, **{option: callback})(data())


def test_a_manual_check_may_use_a_reference_for_just_a_slice():
    def kernel(x, out, BLOCK):
        out.copy_(x * (2 if BLOCK < 3 else 3))

    check = lambda out, ref, rows=2: profiler.assert_close(out[:rows], ref)
    report = tuned(kernel, reference=lambda x: x[:2] * 2, manual_check=check).tune(data(), torch.zeros(8))
    assert (statuses(report), report.checked) == (LAST_IS_WRONG, "manual")


@pytest.mark.parametrize("size", [8, 10_000_000])
def test_the_reference_runs_once_without_grad_or_autocast_and_cannot_change_the_arguments(size):
    modes = []

    def reference(x):
        modes.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return x.mul_(2).unsqueeze_(0)[0, :8]

    x = torch.ones(size)
    with torch.autocast("cpu"):
        assert tuned(lambda x, BLOCK: x[:8] * 2, reference=reference)(x).tolist() == [2] * 8
    assert (modes, x.shape, x.sum().item()) == ([(False, False)], (size,), size)


def copy_some(x, out, BLOCK):
    written = {1: 8, 2: 4, 3: 0}[BLOCK]
    out[:written] = (x * 2)[:written]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("order", [(1, 2, 3), (3, 2, 1)])
@pytest.mark.parametrize("manual", [None, lambda out, ref: torch.equal(out, ref)])
def test_a_config_that_writes_half_or_nothing_is_wrong_whatever_the_output_held(dtype, stale, order, manual):
    x = data().to(dtype)
    kernel = autotune(blocks(*order), reference=lambda x: x * 2, manual_check=manual)(copy_some)
    report = kernel.tune(x, x * 2 * stale)
    assert (statuses(report), report.checked != "none") == ({1: "ok", 2: "wrong", 3: "wrong"}, True)


def test_a_stale_output_is_found_for_a_manual_check_with_no_reference():
    kernel = autotune(blocks(1, 2, 3), manual_check=lambda out, ref: torch.equal(out, data() * 2))(
        lambda out, x, BLOCK: copy_some(x, out, BLOCK)
    )
    assert statuses(kernel.tune(data() * 2, data())) == {1: "ok", 2: "wrong", 3: "wrong"}


def test_a_returned_argument_is_poisoned_too():
    kernel = tuned(lambda x, out, BLOCK: copy_some(x, out, BLOCK) or out, reference=lambda x: x * 2)
    assert statuses(kernel.tune(data(), data() * 2)) == {1: "ok", 2: "wrong", 3: "wrong"}


def test_a_new_output_does_not_inherit_the_answer_from_the_allocator():
    def kernel(x, BLOCK):
        out = torch.empty_like(x)
        out[: len(x) // (1 if BLOCK < 3 else 2)] = 2
        return out

    report = tuned(kernel, reference=lambda x: x * 2).tune(torch.ones(4096))
    assert statuses(report) == LAST_IS_WRONG
    assert "2048 of them are NaN" in report.trials[2].message


HONEST = {
    "writes a few rows": (lambda x, out, BLOCK: out[:2].copy_(x[:2]), lambda x, out: torch.cat([x[:2], out[2:]])),
    "accumulates": (lambda x, out, BLOCK: out.add_(x * (x > 4)), lambda x, out: out + x * (x > 4)),
    "clamps in place": (lambda x, out, BLOCK: out.clamp_(max=14), lambda out: out.clamp(max=14)),
    "keeps a maximum": (lambda x, out, BLOCK: out.copy_(torch.fmax(out, x * 2)), lambda x, out: out.maximum(x * 2)),
}


@pytest.mark.parametrize("name", HONEST)
def test_poison_does_not_reject_a_kernel_that_needs_the_outputs_old_values(name):
    kernel, reference = HONEST[name]
    report = tuned(kernel, reference=reference, outputs=["out"]).tune(data(), data() + 10 - data() % 2 * 9)
    assert (set(statuses(report).values()), report.checked) == ({"ok"}, "reference")


def test_poison_spares_an_output_that_another_is_computed_from():
    def swap(x, state, old, BLOCK):
        old.copy_(state)
        state.copy_(x)

    report = tuned(swap, reference=lambda x, state: (x, state)).tune(data(), -data(), data())
    assert set(statuses(report).values()) == {"ok"}


@pytest.mark.parametrize("kernel", [lambda x, out, BLOCK: copy_some(x, out, 1), lambda x, out, BLOCK: x * 2])
def test_a_check_that_doing_nothing_would_pass_is_not_called_one(kernel, logged):
    assert tuned(kernel, reference=lambda x: x * 2).tune(torch.zeros(8), torch.zeros(8)).checked == "none"
    (warning,) = logged()
    assert "a kernel that did nothing" in warning


@pytest.mark.parametrize("options", [{"reference": lambda x: x * 2}, {}])
@pytest.mark.parametrize("period", [3, 4])
def test_a_winner_that_is_wrong_on_some_runs_is_caught(options, period):
    runs = []

    def racy(x, BLOCK):
        runs.append(BLOCK)
        return x * (5 if BLOCK == 3 and runs.count(3) % period == 0 else 2)

    assert statuses(tuned(racy, **options).tune(data())) == LAST_IS_WRONG


def test_results_need_not_be_tensors():
    kernel = tuned(lambda text, BLOCK: text.upper() if BLOCK < 3 else text, reference=lambda text: text.upper())
    assert (kernel("a"), statuses(kernel.report)) == ("A", LAST_IS_WRONG)


def test_a_config_that_returns_nothing_is_wrong():
    kernel = tuned(lambda x, BLOCK: x * 2 if BLOCK < 3 else None, reference=lambda x: x * 2)
    assert statuses(kernel.tune(data())) == LAST_IS_WRONG
    with pytest.raises(TuningError, match="the shape is"):
        tuned(lambda x, BLOCK: x[1:], reference=lambda x: x)(data())


def test_zeros_in_a_stale_answer_have_to_be_written_too():
    def relu(x, out, BLOCK):
        out.copy_(x.relu() if BLOCK < 3 else torch.where(x > 0, x, out))

    x = data() - 4
    assert statuses(tuned(relu, reference=lambda x: x.relu()).tune(x, x.relu())) == LAST_IS_WRONG
