"""Partial results of any kind, size and arrangement are correct, so every config may win."""

import random

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses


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
