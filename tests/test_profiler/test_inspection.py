import pytest
import torch
import triton
import triton.language as tl

import profiler
from autotune import autotune
from tests.support import InOrder, blocks

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("cuda")]


def square(x, BLOCK: tl.constexpr, K: tl.constexpr = 32, PRECISION: tl.constexpr = "tf32"):
    rows = tl.arange(0, BLOCK)[:, None]
    left = tl.load(x + rows * K + tl.arange(0, K)[None, :])
    tl.store(x + rows * BLOCK + tl.trans(rows), tl.dot(left, tl.trans(left + 1), input_precision=PRECISION))


def compiled(**options):
    return triton.jit(square).warmup(torch.float32, grid=(1,), **options)


def test_every_stage_and_the_resources_of_a_healthy_kernel():
    facts = profiler.inspect(compiled(BLOCK=32), validate=True)
    assert {"ttir", "ttgir", "llir", "ptx"} <= facts["ir"].keys()
    assert facts["registers"] > 8 and facts["shared_memory"] > 0
    assert (facts["name"], facts["spills"], facts["problems"]) == ("square", 0, [])


def test_one_stage_can_be_chosen_and_printed(capsys):
    facts = profiler.inspect(compiled(BLOCK=32), "ptx", print_ir=True)
    assert (list(facts["ir"]), "problems" in facts) == (["ptx"], False)
    assert facts["ir"]["ptx"] in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"no stage 'asm'.*ttgir"):
        profiler.inspect(compiled(BLOCK=32), "asm")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"BLOCK": 16, "PRECISION": "ieee"}, "no tensor cores"),
        ({"BLOCK": 16, "K": 2048, "num_warps": 16}, "shared memory"),
        ({"BLOCK": 32, "K": 256, "num_warps": 1, "maxnreg": 32}, "spills"),
    ],
)
def test_validation_names_the_problem(options, problem):
    assert any(problem in found for found in profiler.inspect(compiled(**options), "ttir", validate=True)["problems"])


def test_a_tuned_kernel_gives_its_winner():
    kernel = triton.heuristics({})(autotune(blocks(16, 32), do_bench=InOrder())(triton.jit(square)))
    with pytest.raises(ValueError, match="has been called"):
        profiler.inspect(kernel)
    launched = kernel[(1,)](torch.ones(1))
    assert profiler.inspect(kernel)["ir"]["ptx"] == launched.asm["ptx"]


def test_a_jit_function_with_one_binary_gives_that():
    kernel = triton.jit(square)
    launched = kernel[(1,)](torch.ones(1), 16)
    assert profiler.inspect(kernel)["ir"]["ptx"] == launched.asm["ptx"]
