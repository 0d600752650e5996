"""A bug that most configs share, and what sets the others apart. The last config is always the fastest."""

import itertools

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, statuses


def tune(kernel, name, values, *arguments):
    configs = [{name: value, "num_warps": warps} for warps, value in enumerate(values)]
    return autotune(configs, do_bench=InOrder())(kernel).tune(*arguments)


def padded_width(x, BLOCK, num_warps):
    return x / (x.abs().sum(1, keepdim=True) / (-(-x.shape[1] // BLOCK) * BLOCK))


def carry_one_short(x, BLOCK, num_warps):
    return x.cumsum(1) * 0.9 ** (torch.arange(x.shape[1]) // BLOCK)


def bias_in_every_split(x, K_SPLIT, num_warps):
    return x + K_SPLIT


def fused_path_inverted(x, FUSED, num_warps):
    return x * ((x < 0) if FUSED else (x >= 0))


@pytest.mark.parametrize(
    ("kernel", "name", "right", "wrong"),
    [
        (padded_width, "BLOCK", [128, 128], [256, 256, 512, 512]),
        (carry_one_short, "BLOCK", [512], [64, 128, 256]),
        (carry_one_short, "BLOCK", [512], [256, 256]),
        (bias_in_every_split, "K_SPLIT", [1], [2, 4]),
        (fused_path_inverted, "FUSED", [False, False], [True, True]),
    ],
)
def test_the_configs_that_lack_a_trigger_win_unchecked(kernel, name, right, wrong, logged):
    report = tune(kernel, name, right + wrong, torch.randn(5, 384))
    assert statuses(report, name) == dict.fromkeys(right, "ok") | dict.fromkeys(wrong, "disputed")
    assert report.checked == "none" and "passed over the config" in logged()[0]


def test_a_large_majority_that_may_share_a_bug_wins_but_makes_no_config_wrong():
    report = tune(padded_width, "BLOCK", [128, 256, 256, 512, 512], torch.randn(5, 384))
    assert statuses(report) == {128: "disputed", 256: "ok", 512: "ok"}


def test_a_majority_that_agrees_across_its_blocks_is_not_overturned_by_a_single_block():
    kernel = lambda x, BLOCK, num_warps: x * (3 if BLOCK == 512 else 2)
    assert statuses(tune(kernel, "BLOCK", [64, 128, 256, 512], torch.randn(5, 384)))[512] == "wrong"


def test_a_trigger_does_not_take_the_check_from_a_majority_that_differs_by_rounding():
    kernel = lambda x, BLOCK, num_warps: x.bfloat16().float() if BLOCK == 512 else x.clone()
    report = tune(kernel, "BLOCK", [512, 256, 256], torch.randn(5, 384))
    assert (set(statuses(report).values()), report.checked) == ({"ok"}, "consensus")


def test_a_store_past_the_end_of_a_partly_filled_block_loses():
    def kernel(x, out, BLOCK, num_warps):
        out[: -(-len(x) // BLOCK) * BLOCK] = 0
        out[: len(x)] = x

    report = tune(kernel, "BLOCK", [32, 32, 64, 128], torch.randn(96), torch.randn(256))
    assert statuses(report) == {32: "ok", 64: "disputed", 128: "disputed"}


def test_a_race_that_never_gives_the_answer_loses():
    runs = itertools.count(1)

    def kernel(x, BLOCK, num_warps):
        lost = torch.arange(len(x)) // 32 == next(runs) % 8
        return x * ~lost if BLOCK == 64 else x.clone()

    assert statuses(tune(kernel, "BLOCK", [8, 16, 32, 64], torch.randn(256)))[64] == "disputed"


def test_ties_may_be_many_if_noise_on_the_inputs_ends_them():
    def argmax(x, y, BLOCK, num_warps):
        return (x + y).argmax(1) if BLOCK < 64 else 3 - (x + y).flip(1).argmax(1)

    x, y = torch.randint(3, (2, 256, 4)).float()
    assert set(statuses(tune(argmax, "BLOCK", [8, 16, 32, 64], x, y)).values()) == {"ok"}


def test_an_amount_that_may_be_zero_is_a_trigger():
    kernel = lambda x, OVERLAP, num_warps: x * (2 if OVERLAP else 1)
    found = statuses(tune(kernel, "OVERLAP", [0, 0, 2, 4, 8], torch.randn(5, 384)), "OVERLAP")
    assert found == {0: "ok"} | dict.fromkeys([2, 4, 8], "disputed")


@pytest.mark.usefixtures("unprobed_integers")
def test_the_likeliest_result_does_not_lose_to_the_commonest_where_no_probe_may_run():
    kernel = lambda x, BLOCK, num_warps: x[:, :BLOCK].sum(1)
    assert statuses(tune(kernel, "BLOCK", [256, 64, 64], torch.randint(99, (8, 200)))) == {256: "ok", 64: "disputed"}
