"""What probes let the vote tell apart. The last config is always the fastest."""

import itertools

import numpy as np
import pytest
import torch

from autotune import autotune, mode
from tests.support import InOrder, blocks, statuses, unprobed

with_and_without_probes = pytest.mark.parametrize("wrap", [lambda kernel: kernel, unprobed])


def verdicts(kernel, sizes, *arguments, **options):
    configs = [{"BLOCK": size, "num_warps": warps} for warps, size in enumerate(sizes)]
    report = autotune(configs, do_bench=InOrder(), **options)(kernel).tune(*arguments)
    return statuses(report), report.checked


def row_sum(x, BLOCK, num_warps):
    return x[:, :BLOCK].sum(1)


def row_max(x, BLOCK, num_warps):
    return x[:, :BLOCK].amax(1)


def whole_blocks_only(x, BLOCK, num_warps):
    return x[:, : x.shape[1] // BLOCK * BLOCK].square().sum(1)


@pytest.mark.parametrize(
    ("kernel", "sizes", "right"),
    [
        (row_sum, (256, 64, 64, 64), 256),
        (row_sum, (256, 128, 64, 32), 256),
        (row_max, (256, 64), 256),
        (whole_blocks_only, (50, 64, 64, 64), 50),
    ],
)
def test_configs_that_stop_short_of_the_input_are_wrong_even_as_the_majority(kernel, sizes, right):
    found, _ = verdicts(kernel, sizes, torch.randn(8, 200))
    assert found == {size: "ok" if size == right else "wrong" for size in sizes}


def padded_sum(x, n, BLOCK, num_warps):
    """It has no mask."""
    return x[:, : -(-n // BLOCK) * BLOCK].sum(1)


def test_a_config_that_reads_past_the_length_does_not_overturn_those_that_stop_at_it():
    assert verdicts(padded_sum, (32, 32, 32, 128), torch.randn(4, 128), 96)[0] == {32: "ok", 128: "wrong"}


def test_a_config_that_stops_at_the_length_is_not_outvoted_by_those_that_read_padding(logged):
    found, _ = verdicts(padded_sum, (64, 128, 64, 25), torch.randn(4, 128), 100)
    assert found[25] == "ok" and logged()


def partial_maxima(x, out, BLOCK, num_warps):
    out.copy_(x.view(-1, 4, BLOCK).amax((0, 2)))


def softmax_state(x, out, BLOCK, num_warps):
    """Two splits, whose boundary is rounded to a whole block."""
    for split, part in enumerate(x.split(-(-len(x) // 2 // BLOCK) * BLOCK)):
        out[split], out[2 + split] = part.max(), (part - part.max()).exp().sum()


@pytest.mark.parametrize("sizes", [(16, 16, 16, 64), (64, 64, 64, 16), (8, 16, 32, 64)])
@pytest.mark.parametrize(("kernel", "size"), [(partial_maxima, 512), (softmax_state, 400)])
def test_partial_results_are_another_layout(kernel, size, sizes, logged):
    found, _ = verdicts(kernel, sizes, torch.randn(size), torch.zeros(4))
    assert set(found.values()) == {"ok"} and len(logged()) == 1


def test_partial_maxima_are_not_rejected_where_no_probe_may_run():
    @unprobed
    def kernel(x, BLOCK, num_warps):
        return x.reshape(-1, 8, BLOCK).max((0, 2))

    assert set(verdicts(kernel, (16, 16, 16, 64), np.random.default_rng(0).normal(size=1024))[0].values()) == {"ok"}


def test_partial_sums_must_have_the_total_that_most_layouts_have():
    def kernel(x, BLOCK, num_warps):
        return x.view(-1, 4, BLOCK).sum((0, 2)) * (2 if BLOCK == 64 else 1)

    assert verdicts(kernel, (8, 16, 32, 64), torch.randn(1024))[0] == {8: "ok", 16: "ok", 32: "ok", 64: "wrong"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_ties_may_be_broken_either_way(dtype):
    def argmax(x, BLOCK, num_warps):
        return x.argmax(1) if BLOCK < 64 else x.shape[1] - 1 - x.flip(1).argmax(1)

    found, checked = verdicts(argmax, (8, 16, 32, 64), torch.randint(5, (32, 64)).to(dtype))
    assert (set(found.values()), checked) == ({"ok"}, "none")


@pytest.mark.parametrize(
    "wrong", [lambda x: (x <= 0).to(torch.int8), lambda x: (x > 0).to(torch.int8) + 1], ids=["inverted", "plus one"]
)
def test_a_mask_may_not_be_off_by_one(wrong):
    kernel = lambda x, BLOCK, num_warps: wrong(x) if BLOCK == 4 else (x > 0).to(torch.int8)
    assert verdicts(kernel, (1, 1, 4), torch.randn(512)) == ({1: "ok", 4: "wrong"}, "consensus")


def test_a_steady_error_is_wrong_and_rounding_of_the_same_size_is_not():
    def biased(x, BLOCK, num_warps):
        return x.sum(1) * (1.005 if BLOCK == 64 else 1)

    def rounded(x, BLOCK, num_warps):
        return (x.bfloat16().float() if BLOCK == 64 else x).sum(1)

    x = torch.randn(64, 256)
    assert [verdicts(kernel, (8, 16, 32, 64), x)[0][64] for kernel in (biased, rounded)] == ["wrong", "ok"]


@pytest.mark.parametrize("options", [{}, {"reference": lambda p, g: p - 1e-5 * g}])
@pytest.mark.parametrize("bug", [lambda g: torch.cat([g[:64], 0 * g[64:]]), lambda g: 2 * g], ids=["part", "twice"])
def test_a_small_step_in_place_is_judged_by_the_change(bug, options):
    def step(p, g, BLOCK, num_warps):
        p.sub_(1e-5 * (bug(g) if BLOCK == 64 else g))

    found, _ = verdicts(step, (256, 256, 64), torch.randn(256) / 10, torch.randn(256), **options)
    assert found == {256: "ok", 64: "wrong"}


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("part", [slice(64), slice(None, None, 4), slice(0)], ids=["first", "strided", "none"])
@pytest.mark.parametrize(("dtype", "keep"), [(torch.bfloat16, 0.99), (torch.float16, 0.999)])
def test_a_step_as_small_as_a_rounding_error_may_not_be_left_out(dtype, keep, part, has_reference):
    def decay(p, BLOCK, num_warps):
        p[part if BLOCK == 64 else ...] *= keep

    options = {"reference": lambda p: p.float() * keep} if has_reference else {}
    found = verdicts(decay, (256, 256, 256, 64), torch.randn(256).to(dtype), **options)
    assert found == ({256: "ok", 64: "wrong"}, "reference" if has_reference else "consensus")


@pytest.mark.parametrize("options", [{}, {"reference": lambda p, g: p.float() * 0.997 - 0.003 * g.float()}])
def test_rounding_twice_or_at_random_may_lose_a_small_step(options):
    def step(p, g, BLOCK, num_warps):
        exact = p.float() * 0.997 - 0.003 * g.float()
        noisy = exact.view(torch.int32) + torch.randint(1 << 16, p.shape, dtype=torch.int32) & -(1 << 16)
        p.copy_({16: exact, 32: p * 0.997 - 0.003 * g, 64: noisy.view(torch.float32)}[BLOCK])

    found, _ = verdicts(step, (16, 16, 16, 32, 64), *torch.randn(2, 4096).bfloat16(), **options)
    assert set(found.values()) == {"ok"}


@pytest.mark.parametrize("options", [{}, {"reference": lambda x, out: torch.cat([2 * x, out[64:]])}])
def test_garbage_beside_the_output_does_not_widen_the_tolerance(options):
    def kernel(x, out, BLOCK, num_warps):
        out[:64] = x * (3 if BLOCK == 4 else 2)

    assert verdicts(kernel, (1, 1, 4), torch.randn(64), torch.full((128,), 1e30), **options)[0] == {1: "ok", 4: "wrong"}


def test_overwriting_data_beyond_what_every_block_size_writes_is_wrong():
    def append(new, cache, BLOCK, num_warps):
        cache[: -(-len(new) // BLOCK) * BLOCK] = 0
        cache[: len(new)] = new

    assert verdicts(append, (2, 4, 8, 16), torch.randn(24), torch.randn(64))[0][16] == "wrong"


def test_a_disagreement_of_a_loser_is_not_silent(logged):
    kernel = lambda x, BLOCK, num_warps: x.view(-1, BLOCK).T.flatten()
    assert verdicts(kernel, (64, 8, 8, 8), torch.randn(256)) == ({64: "ok", 8: "ok"}, "consensus")
    (warning,) = logged()
    assert "BLOCK=64" in warning and "disagrees" in warning


@with_and_without_probes
def test_a_local_error_among_rounding_errors_is_no_other_layout(wrap):
    def kernel(x, BLOCK, num_warps):
        out = x.reshape(-1, 256 // BLOCK, BLOCK).sum(2).sum(1)
        out[1:9] -= 50 * (BLOCK == 64)
        return out

    x = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
    x[0] += 1  # This row alone decides the maximum and the log-sum-exp.
    assert verdicts(wrap(kernel), (8, 16, 32, 64), x)[0] == {8: "ok", 16: "ok", 32: "ok", 64: "wrong"}


def test_an_output_that_stops_short_is_wrong_though_another_uses_the_whole_row():
    def quantise(x, BLOCK, num_warps):
        scale = x[:, :BLOCK].abs().amax(1, keepdim=True) / 127
        return (x / scale).round().clamp(-127, 127).to(torch.int8), scale

    assert verdicts(quantise, (256, 512, 1024, 64), torch.randn(16, 200))[0][64] == "wrong"


def test_a_relu_that_hides_a_dependence_is_no_other_layout():
    def kernel(x, w, BLOCK, num_warps):
        return sum((left @ right).relu() for left, right in zip(x.split(BLOCK, 1), w.split(BLOCK), strict=True))

    assert verdicts(kernel, (64, 64, 64, 32), torch.randn(16, 64), torch.randn(64, 16))[0] == {64: "ok", 32: "wrong"}


def test_integers_from_integers_do_not_round():
    def kernel(a, b, BLOCK, num_warps):
        return (a.int() @ b.int()).to(torch.int16 if BLOCK == 64 else torch.int32).int()

    a, b = torch.randint(-100, 100, (16, 32), dtype=torch.int8), torch.randint(-100, 100, (32, 16), dtype=torch.int8)
    assert verdicts(kernel, (8, 16, 32, 64), a, b)[0][64] == "wrong"


def test_a_config_need_not_use_a_workspace_that_most_use():
    def kernel(x, out, workspace, BLOCK, num_warps):
        out.copy_(2 * x if BLOCK == 1 else 2 * workspace.copy_(x))

    assert set(verdicts(kernel, (2, 4, 8, 1), *torch.randn(3, 64))[0].values()) == {"ok"}


def test_two_layouts_that_agree_by_chance_do_not_rule_out_others():
    def kernel(ids, BLOCK, num_warps):
        """Two groups, each padded to whole blocks."""
        out, start = torch.full((256,), -1), -(-25 // BLOCK) * BLOCK
        out[:25], out[start : start + 25] = ids[:25], ids[25:]
        return out

    assert set(verdicts(kernel, (5, 16, 32, 64), torch.arange(50))[0].values()) == {"ok"}


def test_configs_that_keep_only_their_last_block_are_wrong_even_as_the_majority():
    kernel = lambda x, BLOCK, num_warps: x.split(BLOCK)[-1].sum(0)
    found, _ = verdicts(kernel, (256, 32, 64, 128), torch.randn(200, 8))
    assert found == {256: "ok", 32: "wrong", 64: "wrong", 128: "wrong"}


def test_a_constant_result_loses_a_tied_vote():
    kernel = lambda x, BLOCK, num_warps: torch.nn.functional.pad(x, (0, BLOCK - 48)).amin(1)
    assert verdicts(kernel, (48, 48, 64, 128), torch.rand(8, 48) + 1)[0] == {48: "ok", 64: "wrong", 128: "wrong"}


@pytest.mark.parametrize(("rescales", "status"), [(False, "disputed"), (True, "ok")])
def test_a_softmax_that_depends_on_the_order_loses_with_no_majority(rescales, status):
    def attend(scores, values, BLOCK, num_warps):
        top, total, out = torch.tensor(-1e30), 0, 0
        for block, rows in zip(scores.split(BLOCK), values.split(BLOCK), strict=True):
            shrink, top = (top - top.maximum(block.max())).exp(), top.maximum(block.max())
            total = total * shrink + (block - top).exp().sum()
            out = out * (shrink if rescales else 1) + (block - top).exp() @ rows
        return out / total

    found, _ = verdicts(attend, (256, 16, 32, 64), torch.linspace(0, 8, 200) + torch.randn(200), torch.randn(200, 8))
    assert found == {256: "ok", 16: status, 32: status, 64: status}


@pytest.mark.parametrize(("streams", "status"), [(1, "wrong"), (99, "ok")])
def test_blocks_may_have_their_own_random_streams_but_not_the_same(streams, status):
    def dropout(x, seed, BLOCK, num_warps):
        generators = [torch.Generator().manual_seed(seed + block % streams) for block in range(len(x) // BLOCK)]
        return x * torch.cat([torch.rand(BLOCK, generator=each) > 0.5 for each in generators])

    assert verdicts(dropout, (1024, 1024, 256), torch.randn(1024), 7)[0] == {1024: "ok", 256: status}


def test_an_index_within_its_block_is_no_other_layout():
    def argmax(x, BLOCK, num_warps):
        return x.argmax(1) % BLOCK

    found, _ = verdicts(argmax, (256, 512, 32, 64, 128), torch.randn(64, 200))
    assert found == {256: "ok", 512: "ok", 32: "wrong", 64: "wrong", 128: "wrong"}


def test_a_workspace_may_differ_where_no_probe_may_run():
    @unprobed
    def kernel(x, out, workspace, BLOCK, num_warps):
        workspace[:], out[:] = x[:BLOCK].sum(0), x.sum(0)

    x, outputs = np.random.default_rng(0).normal(size=(64, 8)), np.zeros((2, 8))
    assert set(verdicts(kernel, (16, 16, 16, 64), x, *outputs)[0].values()) == {"ok"}


@pytest.mark.parametrize("size", [32, 64])
def test_larger_chunks_may_save_fewer_states(size):
    def scan(x, out, states, BLOCK, num_warps):
        out.copy_(x.cumsum(0))
        states[: len(x) // BLOCK] = out[::BLOCK]

    found, _ = verdicts(scan, (8, 8, 8, size), torch.randn(64, 4), torch.zeros(64, 4), torch.zeros(8, 4))
    assert set(found.values()) == {"ok"}


def bias_in_every_split(x, bias, BLOCK, num_warps):
    return x + bias * max(1, 64 // BLOCK)


def gain_from_next_block(x, gain, BLOCK, num_warps):
    return x * gain.roll(BLOCK)


@pytest.mark.parametrize(
    ("kernel", "sizes", "losers"),
    [
        (bias_in_every_split, (64, 128, 256, 32, 32, 16), {32, 16}),
        (gain_from_next_block, (256, 512, 64, 128), {64, 128}),
    ],
)
def test_a_config_that_differs_from_the_commonest_result_for_no_visible_reason_loses(kernel, sizes, losers, logged):
    found, _ = verdicts(kernel, sizes, torch.randn(8, 256), torch.randn(256))
    assert found == {size: "disputed" if size in losers else "ok" for size in sizes}
    assert "passed over the config" in logged()[0]


def test_a_disputed_config_is_stored_is_not_predicted_and_wins_once_a_reference_clears_it():
    def make(**options):
        configs = [{"BLOCK": size, "num_warps": warps} for warps, size in enumerate((64, 128, 256, 32, 32, 16))]
        return autotune(configs, do_bench=InOrder(), **options)(bias_in_every_split)

    x, bias = torch.randn(8, 256), torch.randn(256)
    assert torch.equal((first := make())(x, bias), x + bias) and first.report.trials[-1].us is not None
    with mode("cached"):
        assert torch.equal((later := make())(x, bias), x + bias) and later.report.trials == first.report.trials
        assert torch.equal(later(x[:4], bias), x[:4] + bias)
    (cleared := make(reference=lambda x, bias: x + 4 * bias))(x, bias)
    assert (cleared.report.best["BLOCK"], cleared.report.checked) == (16, "reference")


def test_under_exact_the_baseline_settles_a_dispute():
    found, _ = verdicts(
        bias_in_every_split, (32, 16, 64, 128, 256, 32), torch.randn(8, 256), torch.randn(256), exact=True
    )
    assert found == {32: "ok", 16: "inexact", 64: "inexact", 128: "inexact", 256: "inexact"}


def test_a_narrow_majority_does_not_make_the_others_wrong():
    def kernel(x, BLOCK, num_warps):
        return x * (2 if BLOCK < 64 else 3)

    assert set(verdicts(kernel, (8, 16, 32, 64, 128), torch.randn(256))[0].values()) == {"ok", "disputed"}
    assert set(verdicts(kernel, (8, 16, 24, 32, 40, 48, 64, 128), torch.randn(256))[0].values()) == {"ok", "wrong"}


def test_a_small_steady_error_loses_if_only_a_block_size_brings_it():
    def kernel(x, BLOCK, num_warps, FAST=False):
        return x * (1.005 if BLOCK == 8 or FAST else 1)

    def last_status(*configs):
        usual = [{"BLOCK": 16, "num_warps": warps, "FAST": False} for warps in (1, 2, 4)]
        report = autotune([*usual, *configs], do_bench=InOrder())(kernel).tune(torch.randn(256))
        return report.trials[-1].status

    assert last_status({"BLOCK": 8, "num_warps": 1, "FAST": False}) == "disputed"
    assert last_status({"BLOCK": 16, "num_warps": 1, "FAST": True}) == "ok"


@pytest.mark.parametrize("sizes", [(8, 96, 128), (96, 128, 64), (8, 16, 128)])
def test_a_random_stream_may_not_repeat_along_any_axis_on_either_side(sizes):
    def kernel(x, seed, BLOCK, num_warps):
        masks = (torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed)) for rows in x.split(BLOCK))
        return x * (torch.cat(list(masks)) > 0.5)

    found, _ = verdicts(kernel, sizes, torch.randn(96, 40), 1)
    assert found == {size: "ok" if size >= 96 else "wrong" for size in sizes}


def test_a_split_that_stops_short_of_the_calls_length_is_wrong_among_other_layouts():
    def kernel(x, out, n, BLOCK, num_warps):
        out[:BLOCK] = x[: n // BLOCK * BLOCK].view(BLOCK, -1).mean(1)

    found, _ = verdicts(kernel, (1, 2, 5, 4), torch.randn(256), torch.zeros(8), 190)
    assert found == {1: "ok", 2: "ok", 5: "ok", 4: "wrong"}


def test_the_commonest_total_needs_no_majority_and_layouts_may_have_one_norm():
    def kernel(x, out, BLOCK, num_warps):
        parts = x.view(BLOCK, -1, 4096).sum(1)
        out[:BLOCK] = parts + (BLOCK in (3, 6, 12)) * 0.1

    found, _ = verdicts(kernel, (1, 2, 4, 3, 6, 12), torch.randn(12, 4096), torch.zeros(12, 4096))
    assert found == {1: "ok", 2: "ok", 4: "ok", 3: "wrong", 6: "wrong", 12: "wrong"}


@with_and_without_probes
def test_a_total_of_zero_does_not_pass_a_gradient_off_as_partial_sums(wrap):
    def kernel(x, BLOCK, num_warps):
        return (x - x.mean()) * (2 if BLOCK == 64 else 1)

    assert verdicts(wrap(kernel), (8, 16, 32, 64), np.random.default_rng(0).normal(size=256))[0][64] == "wrong"


def test_a_stream_may_not_repeat_in_a_last_block_that_is_cut_short():
    def dropout(x, seed, BLOCK, num_warps):
        draws = (torch.rand(len(part), generator=torch.Generator().manual_seed(seed)) for part in x.split(BLOCK))
        return x * (torch.cat(list(draws)) > 0.5)

    assert verdicts(dropout, (4096, 2048), torch.randn(3000), 1)[0] == {4096: "ok", 2048: "wrong"}


@pytest.mark.parametrize(("sizes", "keeps_start"), [((256, 128, 128, 128), False), ((256, 128, 64), True)])
def test_indices_must_point_at_the_extremes_if_another_configs_do(sizes, keeps_start):
    def best_three(x, BLOCK, num_warps):
        order = x.flip(1) if BLOCK == 64 else x  # Ties go the other way.
        places = order.sort(descending=True, stable=True).indices[:, :3]
        places = 255 - places if BLOCK == 64 else places
        return places if keeps_start else places % BLOCK

    found, _ = verdicts(best_three, sizes, torch.randn(6, 256).mul(2).round())
    assert found == {size: "ok" if keeps_start or size == 256 else "wrong" for size in sizes}


@pytest.mark.usefixtures("unprobed_integers")
def test_integers_give_no_rounding_that_would_explain_a_few_percent():
    @autotune(blocks(50, 100, 200, 64), do_bench=InOrder())
    def mean(x, BLOCK):
        return x.sum(1) / (-(-x.shape[1] // BLOCK) * BLOCK)

    report = mean.tune(torch.randint(100, 1000, (8, 1000), dtype=torch.int16))
    assert statuses(report) == {50: "ok", 100: "ok", 200: "ok", 64: "disputed"}


def test_majorities_that_together_outvote_every_config_leave_a_winner(logged):
    def kernel(x, BLOCK, num_warps):
        return tuple(x * (2 if size == BLOCK else 1) for size in (8, 16, 32, 64))

    found, checked = verdicts(kernel, (8, 16, 32, 64), torch.randn(256))
    assert (found, checked) == ({8: "ok"} | dict.fromkeys((16, 32, 64), "disputed"), "none") and logged()


@pytest.mark.parametrize("gains", [(1, 1.03, 2, 3, 4), (1, 1.02, 1.04, 1.06, 1.08)], ids=["a pair", "all"])
def test_configs_that_agree_only_roughly_make_none_wrong_on_that_alone(gains):
    def kernel(x, BLOCK, num_warps):
        return x * gains[num_warps]

    found, checked = verdicts(kernel, (8, 16, 32, 64, 128), torch.randn(256))
    assert "wrong" not in found.values() and checked == "none"


def test_a_majority_that_stops_far_short_of_the_calls_length_is_wrong():
    def two_blocks(x, n, BLOCK, num_warps):
        return x[:, : min(n, 2 * BLOCK)].sum(1)

    assert verdicts(two_blocks, (128, 32, 32, 32), torch.randn(8, 200), 200)[0] == {128: "ok", 32: "wrong"}


def test_a_minority_that_stops_at_the_calls_length_beats_a_majority_that_reads_on():
    assert verdicts(padded_sum, (256, 256, 256, 32), torch.randn(4, 256), 96)[0] == {256: "disputed", 32: "ok"}


def dropout(x, seed, BLOCK):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(seed + BLOCK)) > 0.1)


def test_random_results_outvote_one_with_another_distribution():
    kernel = lambda x, seed, BLOCK, num_warps: dropout(x, seed, BLOCK) * (2 if BLOCK == 256 else 1)
    found, _ = verdicts(kernel, (32, 64, 128, 256), torch.randn(64, 256), 3)
    assert found == {32: "ok", 64: "ok", 128: "ok", 256: "disputed"}


def test_a_stream_may_not_repeat_after_a_few_rows():
    def kernel(x, seed, BLOCK, num_warps):
        return torch.cat([dropout(rows, seed, 0) for rows in x.split(BLOCK)])

    assert verdicts(kernel, (8, 2), torch.randn(8, 300), 1)[0] == {8: "ok", 2: "wrong"}


@pytest.mark.parametrize("seed", range(4))
def test_a_few_random_values_that_are_equal_by_chance_are_no_repeat(seed):
    def kernel(x, seed, BLOCK, num_warps):
        out = dropout(x, seed, BLOCK)
        out[8:16] = x[8:16] * (out[:8] != 0) if BLOCK == 8 else out[8:16]
        out[3], out[11] = 0, 0
        return out

    assert set(verdicts(kernel, (16, 32, 8), torch.randn(4096), seed)[0].values()) == {"ok"}


def test_a_config_that_varies_between_runs_is_not_said_to_ignore_its_input():
    signs = itertools.cycle([100, -100, 300])
    kernel = lambda x, BLOCK, num_warps: x + (0 if BLOCK == 64 else next(signs))
    assert "wrong" not in verdicts(kernel, (256, 64), torch.randn(256))[0].values()


def test_other_random_values_in_half_of_the_places_are_no_layout():
    def kernel(x, seed, out, BLOCK, num_warps):
        rows = len(x) // 2 if BLOCK == 256 else len(x)
        out[:rows] = dropout(x, seed, BLOCK)[:rows]

    found, _ = verdicts(kernel, (32, 64, 128, 256), torch.randn(64, 256), 3, torch.randn(64, 256))
    assert found == {32: "ok", 64: "ok", 128: "ok", 256: "wrong"}


def test_ties_that_noise_does_not_break_are_not_disputed_where_there_is_no_majority():
    def best_of_repeats(x, ids, BLOCK, num_warps):
        """Of equal scores, it picks the one that is first in its block."""
        order = (torch.arange(len(ids)) % BLOCK).argsort(stable=True)
        return order[x[:, ids[order]].argmax(1)]

    found, _ = verdicts(
        best_of_repeats,
        (256, 256, 64, 64, 32, 256, 16),
        torch.randn(64, 128).mul(2).round(),
        torch.randint(128, (256,)),
    )
    assert set(found.values()) == {"ok"}


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool])
@pytest.mark.usefixtures("unprobed_integers")
def test_one_value_a_row_is_no_partial_result_where_no_probe_may_run(dtype):
    found, _ = verdicts(row_sum, (256, 128, 64, 32), torch.randint(3, (8, 200)).to(dtype))
    assert found == {256: "ok"} | dict.fromkeys((128, 64, 32), "disputed")


@pytest.mark.parametrize(
    ("majority", "minority", "status"),
    [((64, 128, 256, 512), (16, 32), "disputed"), ((64, 128, 256, 512), (32, 32), "wrong")],
)
def test_twice_as_many_configs_do_not_prove_unlike_blocks_wrong(majority, minority, status):
    def kernel(x, BLOCK, num_warps):
        return x * (2 if BLOCK in majority else 3)

    found, _ = verdicts(kernel, majority + minority, torch.randn(4096))
    assert found == dict.fromkeys(majority, "ok") | dict.fromkeys(minority, status)


@pytest.mark.parametrize(("length", "status", "others"), [(1280, "ok", "disputed"), (1279, "wrong", "ok")])
def test_a_config_that_updates_more_in_place_is_wrong_only_if_it_goes_past_the_length(length, status, others):
    def kernel(p, n, BLOCK, num_warps):
        part = p[:, : 1280 if BLOCK == 256 else 1279]
        total = part.sum(1)
        part.mul_(0.5)
        return total

    found, _ = verdicts(kernel, (512, 1024, 2048, 4096, 256), torch.randn(4, 1280), length)
    assert found == dict.fromkeys((512, 1024, 2048, 4096), others) | {256: status}
