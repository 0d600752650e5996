"""A function that uses NumPy or reads values into Python is probed only if it has nowhere to keep them."""

import functools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import cat

from autotune.runners.purity import is_pure
from tests.support import statuses, tune_blocks

SCALES, LOG, STATE = (1.0, 2.0), [], types.SimpleNamespace()
remember = LOG.append


def tune(kernel, *arguments):
    return statuses(tune_blocks(kernel, [256, 64, 64, 64], *arguments))


def first_block(x, BLOCK):
    return x[:, :BLOCK].sum(1)


@pytest.mark.parametrize(
    ("kernel", "convert"),
    [
        (lambda x, BLOCK, num_warps: first_block(x, BLOCK), torch.Tensor.numpy),
        (lambda x, BLOCK, num_warps: first_block(x.T, BLOCK), lambda x: x.numpy().T),
        (lambda x, BLOCK, num_warps: torch.from_numpy(first_block(x.numpy(), BLOCK)), torch.clone),
        (lambda x, BLOCK, num_warps: first_block(x, BLOCK) * (x.abs().max().item() > 0), torch.clone),
        (lambda x, BLOCK, num_warps: math.fsum(first_block(x, BLOCK).tolist()), torch.clone),
    ],
)
def test_a_block_too_small_for_its_row_is_wrong_as_the_majority(kernel, convert):
    x = convert(torch.randn(8, 200, generator=torch.Generator().manual_seed(0)))
    before = x.tolist()
    assert tune(kernel, x) == {256: "ok", 64: "wrong"} and x.tolist() == before


def test_what_numpy_writes_during_probes_is_undone():
    def kernel(x, totals, BLOCK, num_warps):
        totals += first_block(x, BLOCK)

    rng = np.random.default_rng(0)
    x, totals = rng.normal(size=(8, 200)), rng.normal(size=8)
    before = totals.copy()
    assert tune(kernel, x, totals) == {256: "ok", 64: "wrong"} and np.array_equal(totals, before)


@pytest.mark.parametrize("convert", [lambda x: x[:, ::-1], lambda x: x.astype(">f8"), lambda x: x + 1j * x])
def test_an_array_that_torch_cannot_stand_in_for_is_not_replaced(convert):
    x = convert(np.random.default_rng(0).normal(size=(8, 200)))
    assert set(tune(lambda x, BLOCK, num_warps: first_block(x, BLOCK), x).values()) == {"ok", "disputed"}


def test_a_running_maximum_sees_only_the_callers_data():
    def kernel(x, state, BLOCK, num_warps):
        state["top"] = max(state["top"], (total := first_block(x, BLOCK)).max().item())
        return total

    x, state = torch.rand(8, 200, generator=torch.Generator().manual_seed(0)), {"top": 0.0}
    tune(kernel, x, state)
    assert state["top"] == x.sum(1).max().item()


def mathematics(x, scales=SCALES):
    for scale in scales:
        x = cat([F.relu(part) for part in x.split(2) if len(part)]) * math.sqrt(scale) * np.float32(2)
    return mathematics(x, ()) if scales else x.to(torch.float16)


def assigns_a_global(x):
    global LATEST
    LATEST = x


def imports(x):
    import logging

    logging.info(x)


def converges(x):
    while x.norm() > 1:
        x = x * x
    return x


def test_mathematics_is_pure():
    assert is_pure(functools.partial(mathematics, scales=(3.0,)), [(torch.ones(2), np.ones(2)), 3, "relu", None])


@pytest.mark.parametrize(
    "run",
    [
        lambda x: LOG.append(x),
        lambda x: remember(x),
        lambda x: setattr(mathematics, "latest", x),
        lambda x: STATE.update(x),
        lambda x: print(x),
        lambda x: pytest.skip(x),
        lambda x: assigns_a_global(x),
        lambda x, log=[]: [*log, x],
        functools.partial(mathematics, scales=[1.0]),
        functools.wraps(F.relu)(lambda x: remember(x)),
        torch.no_grad()(assigns_a_global),
        torch.nn.ReLU(),
        imports,
        converges,
    ],
)
def test_a_function_that_could_keep_a_value_or_never_end_is_not(run):
    assert not is_pure(run, [torch.ones(2)])


@pytest.mark.parametrize("argument", [[], {}, STATE, (torch.ones(2), []), remember, assigns_a_global])
def test_nor_is_one_that_is_given_such_a_place(argument):
    assert not is_pure(mathematics, [argument])
