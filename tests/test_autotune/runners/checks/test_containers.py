"""A tensor inside a tuple, list, dict or dataclass is probed like a plain argument."""

import collections
import dataclasses

import pytest
import torch

from tests.support import statuses, tune_blocks


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    w: torch.Tensor


Pair = collections.namedtuple("Pair", "x w")
CONTAINERS = {
    "tuple": (lambda x, w: (x, w), tuple),
    "named tuple": (Pair, tuple),
    "list": (lambda x, w: [x, w], tuple),
    "dict": (lambda x, w: {"x": x, "w": w, "step": 3}, lambda batch: (batch["x"], batch["w"])),
    "nested": (lambda x, w: {"inputs": ([x], w)}, lambda batch: (batch["inputs"][0][0], batch["inputs"][1])),
    "dataclass": (Batch, lambda batch: (batch.x, batch.w)),
}
each_container = pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)


def tune(kernel, sizes, *arguments):
    return statuses(tune_blocks(kernel, sizes, *arguments))


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(8, 200), torch.randn(200)


@each_container
def test_a_block_too_small_for_its_row_is_wrong_as_the_majority(pack, unpack, inputs):
    def dot(batch, BLOCK, num_warps):
        x, w = unpack(batch)
        return (x * w)[:, :BLOCK].sum(1)

    before = [tensor.clone() for tensor in inputs]
    assert tune(dot, [256, 64, 64, 64], batch := pack(*inputs)) == {256: "ok", 64: "wrong"}
    assert all(
        now is given and torch.equal(now, old) for now, given, old in zip(unpack(batch), inputs, before, strict=True)
    )


@each_container
def test_so_it_is_where_the_container_also_holds_the_output(pack, unpack, inputs):
    def sums(state, BLOCK, num_warps):
        x, out = unpack(state)
        out.copy_(x[:, :BLOCK].sum(1))

    x, out = inputs[0].clone(), torch.ones(8)
    assert tune(sums, [256, 64, 64, 64], pack(x, out)) == {256: "ok", 64: "wrong"}
    assert torch.equal(x, inputs[0]) and (out == 1).all()


@each_container
def test_partial_maxima_are_another_layout(pack, unpack, inputs):
    def maxima(batch, BLOCK, num_warps):
        x, w = unpack(batch)
        return (x * w)[:, :192].reshape(8, -1, 2, BLOCK).amax((1, 3))

    assert tune(maxima, [16, 16, 16, 32], pack(*inputs)) == {16: "ok", 32: "ok"}


def test_a_container_that_cannot_be_built_again_is_not_taken_to_be_ignored(inputs, logged):
    def dot(batch, BLOCK, num_warps):
        return sum(part.sum(1) for part in (batch["x"] * batch["w"]).split(BLOCK, 1)) + batch["bias"]

    batch = collections.OrderedDict(x=inputs[0], w=inputs[1], bias=torch.zeros(8))
    assert tune(dot, [256, 64], batch) == {256: "ok", 64: "ok"} and not logged()
