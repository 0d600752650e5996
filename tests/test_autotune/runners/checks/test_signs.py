"""Signs of a bug, which overturn a majority without calling it wrong. The last config is always the fastest."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import statuses, tune_blocks, unprobed


def masked_first_block(x, BLOCK, num_warps):
    """A block in which every score is masked gives infinity less infinity."""
    top, total = torch.full((len(x),), -math.inf), 0
    for block in x.masked_fill(torch.arange(200) < 6 * torch.arange(len(x))[:, None], -math.inf).split(BLOCK, 1):
        higher = top.maximum(block.amax(1))
        top, total = higher, total * (top - higher).exp() + (block - higher[:, None]).exp().sum(1)
    return top + total.log()


def positions_restart(x, BLOCK, num_warps):
    return torch.cat([block * torch.arange(block.shape[1]).cos() for block in x.split(BLOCK, 1)], 1)


@unprobed
def first_block_where_no_probe_may_run(x, BLOCK, num_warps):
    out = np.zeros(x.shape, np.float32)
    out[:, :BLOCK] = 2 * x.numpy()[:, :BLOCK]
    return out


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (masked_first_block, "has NaN or infinity"),
        (positions_restart, "the same in every block of 64"),
        (first_block_where_no_probe_may_run, "has values only in its first block"),
    ],
)
def test_a_sign_overturns_a_majority_of_like_blocks(kernel, why, logged):
    report = tune_blocks(kernel, [256, 64, 64, 64, 64], torch.randn(16, 200))
    assert (statuses(report), report.checked) == ({256: "ok", 64: "disputed"}, "none")
    assert why in logged()[0]


@pytest.mark.parametrize("kernel", [masked_first_block, positions_restart])
@pytest.mark.parametrize("sizes", [(256, 64), (64, 256)])
def test_a_sign_decides_between_two_configs(kernel, sizes):
    assert statuses(tune_blocks(kernel, sizes, torch.randn(16, 200))) == {256: "ok", 64: "disputed"}


@pytest.mark.parametrize("sizes", [(256, 64), (256, 64, 64, 64, 64), (256, 128, 64, 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_step_in_place_on_every_few_elements_loses(dtype, sizes):
    def step(p, BLOCK, num_warps):
        p[:: 256 // BLOCK] += 1

    found = statuses(tune_blocks(step, sizes, (torch.randn(1024) * 1000).to(dtype)))
    assert found == {size: "ok" if size == 256 else "disputed" for size in sizes}


def test_an_overflow_loses_though_unlike_blocks_share_it():
    def total(x, BLOCK, num_warps):
        return sum(block.sum(1).float() for block in x.split(BLOCK, 1))

    x = (torch.rand(8, 1024) + torch.tensor([0.0] * 7 + [400.0])[:, None]).half()
    assert statuses(tune_blocks(total, [64, 256, 512, 1024], x)) == {64: "ok"} | dict.fromkeys(
        [256, 512, 1024], "disputed"
    )


def test_minus_infinity_is_no_sign():
    def keep_best(x, BLOCK, num_warps):
        return x.masked_fill(x < (0 if BLOCK == 64 else -1), -math.inf)

    assert statuses(tune_blocks(keep_best, [64, 64, 64, 64, 256], torch.randn(16, 200)))[64] == "ok"


def test_a_block_may_end_with_a_group_that_the_call_names():
    def group_norm(x, group, BLOCK, num_warps):
        return torch.cat([F.layer_norm(part, part.shape[1:]) for part in x.split(max(group, BLOCK), 1)], 1)

    assert statuses(tune_blocks(group_norm, [64, 64, 64, 64, 256], torch.randn(16, 256), 64))[64] == "ok"


def test_padding_that_only_larger_blocks_compute_is_no_sign():
    @unprobed
    def double(x, n, BLOCK, num_warps):
        out, stop = np.zeros(x.shape, np.float32), -(-n // BLOCK) * BLOCK
        out[:stop] = 2 * x.numpy()[:stop]
        return out

    assert statuses(tune_blocks(double, [256, 64, 64, 64], torch.randn(256), 100))[64] == "ok"


@pytest.mark.parametrize(("fourth", "status"), [(16, "ok"), (32, "disputed")])
def test_a_kernel_that_has_a_bug_gets_no_excuses(fourth, status):
    def kernel(x, BLOCK, num_warps):
        return {32: 3 * x, 64: x.flip(0)}.get(BLOCK, x.clone())

    assert statuses(tune_blocks(kernel, [16, 16, 16, fourth, 64], torch.randn(256)))[64] == status


def test_in_a_kernel_that_has_a_bug_other_layouts_may_win_if_they_merge_alike():
    def parts(x, BLOCK, num_warps):
        used = x[: 96 - 32 * (BLOCK == 64)]
        return torch.stack([block.sum(0) for block in used.split(BLOCK)])

    found = statuses(tune_blocks(parts, [16, 16, 16, 16, 64, 32], torch.randn(96, 32)))
    assert found == {16: "ok", 64: "wrong", 32: "ok"}


def test_configs_with_the_same_values_are_probed_once():
    def launches(copies):
        seen = []

        def kernel(x, BLOCK, num_warps):
            seen.append(BLOCK)
            return x * (2 if BLOCK == 64 else 1)

        assert statuses(tune_blocks(kernel, [8, 16, 32] * 4 + [64] * copies, torch.randn(4096)))[64] == "wrong"
        return seen.count(64)

    assert launches(4) < 1.5 * launches(1)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_indices_that_miss_the_extremes_of_long_rows_are_wrong(rows):
    def argmax(x, BLOCK, num_warps):
        return x.argmax(1) % BLOCK

    x = torch.randint(4, (rows, 500)).float().index_fill(1, torch.tensor([300, 400]), 4.0)
    assert statuses(tune_blocks(argmax, [512, 64, 64, 64], x)) == {512: "ok", 64: "wrong"}


def test_chance_does_not_explain_a_store_past_the_end():
    def dropout(x, out, n, seed, BLOCK, num_warps):
        stop = -(-n // BLOCK) * BLOCK
        out[:stop] = x[:stop] * torch.rand(stop, generator=torch.Generator().manual_seed(seed + BLOCK))

    found = statuses(tune_blocks(dropout, [512, 1024, 2048, 4096], torch.randn(8192), torch.randn(8192), 6144, 1))
    assert found == {512: "ok", 1024: "ok", 2048: "ok", 4096: "disputed"}
