"""With no reference: no honest kernel is rejected, and plain bugs are. The odd one out is always the fastest."""

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, statuses

N = 1024


def generator(seed):
    return torch.Generator().manual_seed(seed)


def vote(kernel, *outputs, sizes=(64, 64, 64, 256), outputs_named=None, **options):
    configs = [{"BLOCK": size, "variant": variant} for variant, size in enumerate(sizes)]
    options["outputs"] = outputs_named
    tuned = autotune(configs, do_bench=InOrder(), **options)(lambda x, a, b, BLOCK, variant: kernel(x, a, b, BLOCK))
    a, b = (*outputs, torch.zeros(N), torch.zeros(N))[:2]
    return tuned.tune(torch.randn(N, generator=generator(0)), a, b)


def split_sum_in_fp16(x, out, _, BLOCK):
    terms = (x[:, None] * x[None, :].roll(1)).half() * x.sign().half().roll(7)
    out.copy_(sum(part.sum(1) for part in terms.split(BLOCK, 1)))


def partial_sums_in_scratch(x, out, scratch, BLOCK):
    scratch[: N // BLOCK] = x.view(-1, BLOCK).sum(1)
    out.fill_(scratch[: N // BLOCK].sum())


def scratch_for_small_blocks_only(x, out, scratch, BLOCK):
    out.copy_(x)
    if BLOCK == 64:
        scratch.copy_(x * 2)


def tiled_layout(x, out, _, BLOCK):
    out.copy_(x.view(-1, BLOCK).T.flatten())


def tile_counter(x, out, counter, BLOCK):
    out.copy_(x)
    counter[0] += N // BLOCK


def flag_for_each_block(x, out, flags, BLOCK):
    out.copy_(x)
    flags[: N // BLOCK] = 1


def dropout_by_block(x, out, _, BLOCK):
    out.copy_(x * (torch.rand(N, generator=generator(BLOCK)) > 0.3))


def int8_rounding(x, out, _, BLOCK):
    out.copy_((x * 20).round() if BLOCK == 64 else (x * 20).floor())


def padding_to_a_whole_block(x, out, _, BLOCK):
    out[: -(-520 // BLOCK) * BLOCK] = 7
    out[:520] = x[:520]


def a_threshold_tips(x, out, _, BLOCK):
    out.copy_(1.0 + (x > x[0] - 1e-6 * (BLOCK == 256)))


def unrepeatable(x, out, _, BLOCK, runs=[0]):  # noqa: B006
    runs[0] += 1
    out.copy_(x if BLOCK == 64 else x + runs[0] ** 2 * (-1) ** runs[0])


def result_per_block(x, a, b, BLOCK):
    return x.view(-1, BLOCK).sum(1)


ints = lambda dtype=torch.int32: torch.zeros(N, dtype=dtype)


@pytest.mark.parametrize("sizes", [(64, 64, 64, 256), (256, 256, 256, 64)])
@pytest.mark.parametrize(
    ("kernel", "outputs"),
    [
        (split_sum_in_fp16, ()),
        (partial_sums_in_scratch, ()),
        (partial_sums_in_scratch, (torch.ones(N), torch.randn(N))),
        (scratch_for_small_blocks_only, ()),
        (tiled_layout, ()),
        (tile_counter, (torch.zeros(N), ints())),
        (flag_for_each_block, (torch.zeros(N), ints())),
        (dropout_by_block, ()),
        (int8_rounding, (ints(torch.int8),)),
        (a_threshold_tips, ()),
        (unrepeatable, ()),
        (result_per_block, ()),
    ],
)
def test_an_honest_kernel_is_never_rejected(kernel, outputs, sizes):
    assert set(statuses(vote(kernel, *outputs, sizes=sizes), "variant").values()) == {"ok"}


def test_writing_more_padding_than_the_others_is_honest():
    assert set(statuses(vote(padding_to_a_whole_block), "variant").values()) == {"ok"}


BUGS = {
    "writes half": lambda x, out: out[: N // 2].copy_(x[: N // 2] * 2),
    "misses the last element": lambda x, out: out[:-1].copy_(x[:-1] * 2),
    "writes nothing": lambda x, out: None,
    "writes zeros": lambda x, out: out.zero_(),
    "wrong factor": lambda x, out: out.copy_(x * 3),
    "wrong sign": lambda x, out: out.copy_(x * -2),
    "wrong offset": lambda x, out: out.copy_(x * 2 + 1),
    "one wrong block": lambda x, out: out.copy_(x * 2)[64:96].add_(5),
    "one NaN": lambda x, out: out.copy_(x * 2)[5:6].fill_(torch.nan),
    "a missing term": lambda x, out: out.copy_(x * 2 - x.roll(1) / 2),
}


@pytest.mark.parametrize("before", ["zeros", "garbage", "the answer"])
@pytest.mark.parametrize("sizes", [(64, 64, 256), (256, 64, 64)])
@pytest.mark.parametrize("bug", BUGS)
def test_a_config_that_clearly_disagrees_is_wrong_with_a_warning(bug, sizes, before, logged):
    def kernel(x, out, _, BLOCK):
        BUGS[bug](x, out) if BLOCK == 256 else out.copy_(x * 2)

    out = torch.randn(N, generator=generator(int(before == "garbage"))) * 2 * (before != "zeros")
    report = vote(kernel, out, sizes=sizes)
    assert [trial.status for trial in report.trials] == ["wrong" if size == 256 else "ok" for size in sizes]
    assert report.checked == "consensus"
    (warning,) = logged()
    assert "BLOCK=256" in warning


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint32,
        torch.int64,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.complex64,
        torch.float4_e2m1fn_x2,
    ],
)
def test_outputs_of_any_dtype_are_voted_on(dtype, stale):
    size = dtype.itemsize
    answer = torch.ones(N * size, dtype=torch.uint8) if dtype is torch.bool else torch.arange(N * size).byte() % 32 + 32

    def kernel(x, out, _, BLOCK):
        written = N * size // (2 if BLOCK == 256 else 1)
        out.view(torch.uint8)[:written] = answer[:written]

    report = vote(kernel, (answer * stale).view(dtype), outputs_named=["a"])
    assert statuses(report) == {64: "ok", 256: "wrong"}


def test_a_bug_is_caught_beside_scratch_that_differs():
    def kernel(x, out, scratch, BLOCK):
        partial_sums_in_scratch(x, out, scratch, BLOCK)
        out *= 1 + (BLOCK == 256)

    assert statuses(vote(kernel, sizes=(32, 64, 128, 256))) == {32: "ok", 64: "ok", 128: "ok", 256: "wrong"}


def test_a_wrong_count_is_caught_when_it_is_the_only_output():
    def count(x, out, _, BLOCK):
        out[0] += 1000 // BLOCK * BLOCK

    assert statuses(vote(count, ints(), sizes=(10, 20, 256))) == {10: "ok", 20: "ok", 256: "wrong"}


def test_configs_that_do_nothing_have_no_vote_however_many():
    def kernel(x, out, _, BLOCK):
        if BLOCK == 64:
            out.copy_(x)

    report = vote(kernel, sizes=(64, 64, 1, 2, 3))
    assert statuses(report) == {64: "ok", 1: "wrong", 2: "wrong", 3: "wrong"}


@pytest.mark.parametrize("sizes", [(1, 2), (1, 1, 2, 2), (1, 2, 3)])
def test_with_no_majority_the_fastest_wins_unchecked_with_one_warning(sizes, logged):
    report = vote(lambda x, a, b, BLOCK: x * BLOCK, sizes=sizes)
    assert (report.best["BLOCK"], report.checked) == (sizes[-1], "none")
    (warning,) = logged()
    assert "no majority" in warning


def test_a_tolerance_given_by_the_user_applies_to_the_vote():
    kernel = lambda x, a, b, BLOCK: x * (1.01 if BLOCK == 256 else 1)
    assert [statuses(vote(kernel, **options))[256] for options in ({}, {"rtol": 1e-3})] == ["ok", "wrong"]


def test_partial_sums_over_a_fixed_grid_are_honest():
    def partial_sums(x, out, _, BLOCK):
        out[:4] = x.view(-1, 4, BLOCK).sum((0, 2))

    assert set(statuses(vote(partial_sums), "variant").values()) == {"ok"}


def test_a_softmax_with_the_wrong_scale_is_not_taken_for_partial_sums():
    assert statuses(vote(lambda x, a, b, BLOCK: (x * BLOCK / 64).softmax(0)))[256] == "wrong"


@pytest.mark.parametrize(
    ("kernel", "second"), [(scratch_for_small_blocks_only, torch.zeros(N)), (tile_counter, ints())]
)
def test_nothing_named_in_outputs_is_taken_for_scratch(kernel, second):
    assert statuses(vote(kernel, torch.zeros(N), second, outputs_named=["a", "b"]))[256] == "wrong"


def test_a_winner_that_was_only_excused_is_unchecked_with_a_warning(logged):
    assert vote(tiled_layout).checked == "none"
    (warning,) = logged()
    assert "BLOCK=256" in warning and "wins unchecked" in warning


def test_agreeing_on_zeros_is_no_check():
    assert vote(lambda x, a, b, BLOCK: a * 2).checked == "none"
