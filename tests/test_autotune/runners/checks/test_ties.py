"""Indices of scores that the kernel computes, where many scores are equal."""

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, statuses

SIZES = 256, 128, 64, 16


def in_lane_order(scores, block):
    """The scores in the order in which a loop over blocks of lanes settles ties, and where each came from."""
    order = (torch.arange(scores.shape[1]) % block).argsort(stable=True)
    return scores[:, order], order


def best(scores, block):
    scores, order = in_lane_order(scores, block)
    return order[scores.argmax(1)]


def best_four(scores, block):
    scores, order = in_lane_order(scores, block)
    return order[scores.sort(dim=1, descending=True, stable=True).indices[:, :4]].int()


def tune(pick, dtype, seed):
    torch.manual_seed(seed)
    configs = [{"BLOCK": size, "num_warps": warps} for size in SIZES for warps in (2, 4, 8)[: 1 + 2 * (size == 256)]]

    @autotune(configs, do_bench=InOrder())
    def nearest(queries, keys, BLOCK, num_warps):
        return pick((queries.float() @ keys.float().T / 4).round(), BLOCK)

    return statuses(nearest.tune(torch.randn(40, 8).to(dtype), torch.randn(200, 8).to(dtype)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pick", [best, best_four])
def test_every_order_of_settling_ties_may_win(pick, dtype, seed):
    assert tune(pick, dtype, seed) == dict.fromkeys(SIZES, "ok")


BUGS = {
    "index within the block": lambda indices: indices % 16,
    "off by one": lambda indices: (indices - 1).abs(),
    "a quarter of the rows": lambda indices: indices.where(torch.arange(40) % 4 > 0, 3),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_indices_of_worse_scores_are_not_ties(bug, seed):
    found = tune(lambda scores, block: (bug if block == 16 else torch.clone)(best(scores, block)), torch.float32, seed)
    assert found[256] == "ok" and found[16] != "ok"
