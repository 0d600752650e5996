"""Partial results of any kind, size and arrangement are correct, so every config may win."""

import random

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses, tune_blocks


def softmax_state(part):
    return part.amax(1), (part - part.amax(1, keepdim=True)).exp().sum(1)


STATES = {
    "sum": lambda part: (part.sum(1),),
    "mean": lambda part: (part.mean(1),),
    "maximum": lambda part: (part.amax(1),),
    "magnitude": lambda part: (part.abs().amax(1),),
    "range": lambda part: part.aminmax(dim=1),
    "norm": lambda part: (part.square().sum(1).sqrt(),),
    "log-sum-exp": lambda part: (part.logsumexp(1),),
    "softmax": softmax_state,
    "moments": lambda part: (part.mean(1), (part - part.mean(1, keepdim=True)).square().sum(1)),
    "sums of powers": lambda part: (part.sum(1), part.square().sum(1)),
    "top two": lambda part: part.topk(2).values.unbind(1),
}
BEFORE = [
    lambda x, w: x,
    torch.mul,
    torch.add,
    lambda x, w: (x * w).relu(),
    lambda x, w: w[: len(x) ** 2].view(len(x), -1) @ x,
]


def parts_of(x, block, programs):
    """A part for each block, or for each of a fixed number of programs, which take the blocks in turn."""
    pieces = x.split(block, 1)
    return (
        [torch.cat(pieces[first::programs], 1) for first in range(min(programs, len(pieces)))] if programs else pieces
    )


def draw_case(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    state, programs, form = (
        STATES[draw.choice(list(STATES))],
        draw.choice([0, 2, 4]),
        draw.choice(["new", "out", "packed"]),
    )
    x = torch.randn(draw.choice([1, 3, 16]), draw.choice([256, 384, 500, 1000])) + draw.choice([0, 0, 3, -3])
    x = x.to(draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    sizes = draw.choices([16, 32, 64, 128, 256, 1024], k=draw.randint(2, 5))
    width = programs or -(-x.shape[1] // min(sizes))
    out = torch.full((len(x), width, len(state(x))), draw.choice([0.0, -torch.inf]))

    before, w = draw.choice(BEFORE), torch.randn(x.shape[1])

    def kernel(x, w, first, second, BLOCK, num_warps):
        parts = parts_of(before(x.float(), w), BLOCK, programs)
        fields = [torch.stack(each, 1) for each in zip(*map(state, parts), strict=True)]
        if form == "new":
            return fields
        for target, values in zip(first.unbind(2) if form == "packed" else (first, second), fields, strict=False):
            target[:, : values.shape[1]] = values
        return None

    outputs = (out, None) if form == "packed" else (out[..., 0].clone(), out[..., -1].clone())
    return kernel, [{"BLOCK": size, "num_warps": warps} for warps, size in enumerate(sizes)], (x, w, *outputs)


@pytest.mark.parametrize("seed", range(40))
def test_no_layout_loses(seed):
    kernel, configs, arguments = draw_case(seed)
    report = autotune(configs, do_bench=InOrder())(kernel).tune(*arguments)
    assert set(statuses(report, "num_warps").values()) == {"ok"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_partial_maxima_may_come_with_their_indices(dtype):
    def kernel(x, w, BLOCK):
        best = [block.max(1) for block in (x.float() * w).split(BLOCK, 1)]
        places = [each.indices + at * BLOCK for at, each in enumerate(best)]
        return torch.stack([each.values for each in best]), torch.stack(places)

    torch.manual_seed(0)
    report = autotune(blocks(1024, 128, 32), do_bench=InOrder())(kernel).tune(
        torch.randn(32, 1000).to(dtype), torch.randn(1000)
    )
    assert set(statuses(report).values()) == {"ok"}


@pytest.mark.parametrize("seed", range(5))
def test_means_of_unequal_parts_are_not_wrong_beside_those_of_equal_parts(seed):
    def kernel(x, BLOCK):
        return torch.stack([part.mean(1) for part in parts_of(x, BLOCK, programs=2)], 1)

    torch.manual_seed(seed)
    report = autotune(blocks(16, 32, 64, 256), do_bench=InOrder())(kernel).tune(torch.randn(16, 384))
    assert [trial.status for trial in report.trials if trial.status != "disputed"] in (["ok"] * 3, ["ok"] * 4)


def states_before(k, v, BLOCK, num_warps):
    states = torch.stack([left.T @ right for left, right in zip(k.split(BLOCK), v.split(BLOCK), strict=True)])
    return torch.cat([torch.zeros_like(states[:1]), states[:-1].cumsum(0)])


def states_after(k, v, BLOCK, num_warps):
    states = torch.stack([left.T @ right for left, right in zip(k.split(BLOCK), v.split(BLOCK), strict=True)])
    return torch.cat([states[1:].flip(0).cumsum(0).flip(0), torch.zeros_like(states[:1])])


def indices_of_maxima(k, v, BLOCK, num_warps):
    return k.T.unflatten(1, (-1, BLOCK)).argmax(2) + torch.arange(0, len(k), BLOCK)


def nearest_in_each_block(k, v, BLOCK, num_warps):
    return tuple(torch.cdist(k[:64], v).unflatten(1, (-1, BLOCK)).min(2))


def differences_and_anchors(k, v, BLOCK, num_warps):
    parts = k.unflatten(0, (-1, BLOCK))
    return (parts - parts[:, :1]).flatten(0, 1), parts[:, 0].clone()


def statuses_of(kernel, sizes, *arguments):
    return statuses(tune_blocks(kernel, sizes, *arguments))


each_list = pytest.mark.parametrize("sizes", [(256, 64, 64, 64), (64, 16, 16, 16, 16), (16, 32, 64, 128)])


@each_list
@pytest.mark.parametrize(
    "kernel", [states_before, states_after, indices_of_maxima, nearest_in_each_block, differences_and_anchors]
)
def test_a_layout_may_leave_out_input_that_another_uses(kernel, sizes):
    torch.manual_seed(0)
    assert statuses_of(kernel, sizes, torch.randn(256, 16), torch.randn(256, 16)) == dict.fromkeys(sizes, "ok")


def whole_blocks(x, out, n, BLOCK, num_warps):
    """No mask, since the tensors are padded. Each row of a batch may have a length of its own."""
    is_reached = torch.arange(256) // BLOCK * BLOCK < torch.as_tensor(n)[..., None]
    out.copy_(torch.where(is_reached[..., None], 2 * x, out))


@each_list
@pytest.mark.parametrize("n", [100, torch.tensor([100])])
def test_a_config_may_stop_with_the_block_that_holds_a_length(n, sizes):
    x = torch.randn(1, 256, 24, generator=torch.Generator().manual_seed(0))
    assert statuses_of(whole_blocks, sizes, x, torch.zeros_like(x), n) == dict.fromkeys(sizes, "ok")


@each_list
def test_nor_is_it_wrong_if_each_row_has_its_own_length(sizes):
    x, lengths = torch.randn(4, 256, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([100, 256, 7, 180])
    assert "wrong" not in statuses_of(whole_blocks, sizes, x, torch.zeros_like(x), lengths).values()


def test_a_small_integer_is_no_excuse_for_a_short_block():
    kernel = lambda x, heads, BLOCK, num_warps: x[:, :BLOCK].sum(1) / heads
    assert statuses_of(kernel, (256, 64, 64, 64), torch.randn(8, 200), 12) == {256: "ok", 64: "wrong"}


def test_scales_from_part_of_their_group_are_no_layout():
    def kernel(x, BLOCK, num_warps):
        groups = x.unflatten(0, (-1, BLOCK))
        scales = groups[:, : x.shape[1]].abs().amax(1, keepdim=True)
        return (groups / scales).flatten(0, 1).half(), scales

    found = statuses_of(kernel, (32, 128), torch.randn(256, 48, generator=torch.Generator().manual_seed(0)))
    assert found == {32: "ok", 128: "disputed"}


def test_the_second_greatest_value_of_a_part_need_not_depend_on_all_of_it():
    def kernel(x, BLOCK, num_warps):
        return torch.stack([part.topk(2).values for part in x.split(BLOCK, 1)], 1).unbind(2)

    x = torch.randn(16, 500, generator=torch.Generator().manual_seed(0)).sort(1).values
    assert statuses_of(kernel, (16, 64, 128), x) == dict.fromkeys((16, 64, 128), "ok")


def test_a_majority_that_gives_only_infinity_proves_nothing():
    def kernel(x, out, BLOCK, num_warps):
        out[:, : 384 // BLOCK] = x.unflatten(1, (-1, BLOCK)).sum(2)

    x = torch.randn(16, 384).index_fill(1, torch.arange(0, 384, 3), -torch.inf)
    assert "wrong" not in statuses_of(kernel, (32, 32, 128), x, torch.zeros(16, 12)).values()
