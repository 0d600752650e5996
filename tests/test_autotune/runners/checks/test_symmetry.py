"""A config loses if it lacks a symmetry that another has, or reads past an input. The last is always the fastest."""

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, statuses, tune_blocks


def softmax_in_each_block(x, BLOCK, num_warps):
    return torch.cat([block.softmax(1) for block in x.split(BLOCK, 1)], 1)


def mean_of_means(x, BLOCK, num_warps):
    return torch.stack([block.mean(1) for block in x.split(BLOCK, 1)]).mean(0)


def stripes(x, BLOCK, num_warps):
    return x * (torch.arange(200) % (256 // BLOCK) == 0)


@pytest.mark.parametrize("kernel", [softmax_in_each_block, mean_of_means, stripes])
@pytest.mark.parametrize("sizes", [(256, 64), (64, 256), (256, 64, 64, 64, 64)])
def test_a_config_whose_blocks_show_in_its_result_loses_even_as_a_majority(kernel, sizes, logged):
    report = tune_blocks(kernel, sizes, torch.randn(16, 200))
    assert (statuses(report), report.checked) == ({256: "ok", 64: "disputed"}, "none")
    assert "passed over the config BLOCK=64" in logged()[0]


@pytest.mark.parametrize("sizes", [(64, 64, 256, 32), (64, 32, 2048)])
def test_a_loop_with_a_fixed_step_loses_to_the_block_of_that_size(sizes):
    def step(p, g, BLOCK, num_warps):
        for start in range(0, len(p), 64):
            p[start : start + BLOCK] -= 1e-3 * g[start : start + BLOCK]

    found = statuses(tune_blocks(step, sizes, torch.randn(500), torch.randn(500)))
    assert [size for size, status in found.items() if status == "ok"] == [64]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_mask_moves_with_its_data(dtype):
    def mean(x, mask, BLOCK, num_warps):
        """It divides by the count of the last block."""
        return (x * mask[..., None]).sum(1) / mask.split(BLOCK, 1)[-1].sum(1, keepdim=True)

    mask = (torch.rand(4, 100) < 0.8).to(dtype)
    assert statuses(tune_blocks(mean, [128, 64, 64, 64, 64], torch.randn(4, 100, 8), mask)) == {
        128: "ok",
        64: "disputed",
    }


def test_indices_are_never_altered_nor_is_a_mask_beside_them():
    seen, ids, mask = [], torch.randperm(200), torch.rand(200) < 0.5

    def kernel(x, ids, mask, BLOCK, num_warps):
        seen.append((id(x), id(ids), id(mask)))
        return softmax_in_each_block(x[:, ids] * mask, BLOCK, num_warps)

    tune_blocks(kernel, [256, 64, 64], torch.randn(16, 200), ids, mask)
    assert len({*seen}) > 1 and {each[1:] for each in seen} == {(id(ids), id(mask))}


def test_padding_is_not_moved_into_the_data():
    def total(x, n, BLOCK, num_warps):
        return (x if BLOCK == 128 else x[:, :n]).sum(1)

    found = statuses(tune_blocks(total, [32, 64, 128], torch.randn(4, 128), 100))
    assert found == {32: "ok", 64: "ok", 128: "wrong"}


def test_a_majority_that_reads_past_an_input_loses_to_a_config_that_does_not():
    def running_pairs(x, BLOCK, num_warps):
        """A mask that is off by one reads the next row's first element, unless the blocks end with the row."""
        extra = int(x.shape[1] % BLOCK > 0)
        return x.as_strided((len(x), x.shape[1] + extra), x.stride()).cumsum(1).square().sum(1)

    x = torch.randn(4 * 96 + 1)[:-1].view(4, 96)
    configs = [{"BLOCK": size} for size in (32, 64, 128, 256, 512)]
    report = autotune(configs, do_bench=InOrder())(lambda x, BLOCK: running_pairs(x, BLOCK, 4)).tune(x)
    assert statuses(report) == {32: "ok"} | dict.fromkeys([64, 128, 256, 512], "disputed")


def moments(x, BLOCK, counts_padding):
    """Each block's mean and sum of squares, side by side."""
    parts = []
    for block in x.split(BLOCK):
        lanes = torch.nn.functional.pad(block, (0, (BLOCK - len(block)) * counts_padding))
        parts.append(torch.stack([block.mean(), (lanes - block.mean()).square().sum()]))
    return torch.stack(parts)


@pytest.mark.parametrize(("counts_padding", "padded"), [(False, "ok"), (True, "disputed")])
def test_padding_in_moments_shows_when_the_input_is_shifted(counts_padding, padded):
    kernel = lambda x, BLOCK, num_warps: moments(x, BLOCK, counts_padding)
    found = statuses(tune_blocks(kernel, [128, 256, 512, 1024], torch.randn(640) + 1))
    assert found == {128: "ok"} | dict.fromkeys([256, 512, 1024], padded)


@pytest.mark.parametrize(("by_block", "padded"), [(False, "ok"), (True, "disputed")])
def test_a_partial_mean_must_give_a_constant_input_back(by_block, padded, logged):
    def means(x, BLOCK, num_warps):
        return torch.stack([block.sum() / (BLOCK if by_block else len(block)) for block in x.split(BLOCK)])

    assert statuses(tune_blocks(means, [128, 256, 512], torch.randn(640))) == {128: "ok", 256: padded, 512: padded}
    assert ("does not give back the value of a constant x" in logged()[0]) == by_block


OMISSIONS = {
    "activation": lambda x, is_whole: x.relu() if is_whole else x.clone(),
    "scale": lambda x, is_whole: x * (0.125 if is_whole else 1),
    "positions": lambda x, is_whole: x + torch.arange(256).cos() * is_whole,
    "causal mask": lambda x, is_whole: (x.tril() if is_whole else x).sum(1),
    "normalisation": lambda x, is_whole: x.softmax(1) if is_whole else x.exp(),
}


@pytest.mark.parametrize("omitted", OMISSIONS)
@pytest.mark.parametrize("sizes", [(16, 32, 64, 128), (32, 64, 128, 256), (128, 64, 32, 16)])
def test_a_config_that_omits_a_step_does_not_win_by_being_more_symmetric(omitted, sizes):
    kernel = lambda x, BLOCK, num_warps: OMISSIONS[omitted](x, sizes[-1] != BLOCK)
    found = statuses(tune_blocks(kernel, sizes, torch.randn(64, 256)))
    assert [size for size, status in found.items() if status == "ok"] == list(sizes[:-1])


@pytest.mark.parametrize("omitted", ["activation", "scale"])
def test_two_unlike_blocks_prove_an_omission_wrong(omitted):
    kernel = lambda x, BLOCK, num_warps: OMISSIONS[omitted](x, BLOCK != 4)
    assert statuses(tune_blocks(kernel, [1, 2, 4], torch.randn(64, 256))) == {1: "ok", 2: "ok", 4: "wrong"}
