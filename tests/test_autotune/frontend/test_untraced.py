"""Tuned functions and factories inside code that is under torch.compile."""

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.testing import EagerAndRecordGraphs

from autotune import autotune
from tests.support import InOrder, blocks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def add_one(x, BLOCK):
    for part in x.split(BLOCK):
        part.add_(1)
    return x


def function():
    tuned = autotune(blocks(2, 4), do_bench=InOrder())(add_one)
    return tuned, tuned


def factory():
    tuned = autotune(blocks(2, 4), factory=True, do_bench=InOrder())(lambda n, BLOCK: lambda x: add_one(x, BLOCK))
    return tuned, lambda x: tuned(8)(x)


def interpreted_kernel():
    @autotune(blocks(8, 4), do_bench=InOrder())
    @triton.jit
    def tuned(x, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, tl.load(x + i) + 1)

    def call(x):
        tuned[lambda meta: (8 // meta["BLOCK"],)](x)
        return x

    return tuned, call


@pytest.mark.parametrize("make", [function, factory, pytest.param(interpreted_kernel, marks=pytest.mark.interpreter)])
def test_it_runs_between_graphs_and_tunes_on_real_values(make):
    (tuned, call), backend = make(), EagerAndRecordGraphs()
    model = torch.compile(lambda x: call(x * 2) * 10, backend=backend)
    for _ in range(3):
        assert model(torch.ones(8)).tolist() == [30] * 8
    assert (tuned.report.best["BLOCK"], tuned.report.checked) == (4, "consensus")
    assert [len(graph.graph.find_nodes(op="output")[0].all_input_nodes) for graph in backend.graphs] == [1, 1]
    assert not any("add_" in graph.code for graph in backend.graphs)


@pytest.mark.parametrize("make", [function, factory])
def test_one_graph_needs_a_custom_op_and_the_error_says_so(make):
    tuned, call = make()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="custom_op"):
        torch.compile(lambda x: call(x), backend="eager", fullgraph=True)(torch.ones(8))

    @torch.library.custom_op(f"test::{make.__name__}", mutates_args=["x"])
    def op(x: torch.Tensor) -> None:
        call(x)

    torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(x := torch.ones(8))
    assert (x.tolist(), tuned.report.best["BLOCK"]) == ([2] * 8, 4)


def test_a_compiled_function_can_itself_be_tuned():
    backend = EagerAndRecordGraphs()
    tuned = autotune(blocks(2, 4), do_bench=InOrder())(torch.compile(add_one, backend=backend, dynamic=False))
    assert tuned(torch.ones(8)).tolist() == [2] * 8
    assert backend.graphs[-1].code.count(".add_(") == 2


@pytest.mark.interpreter
def test_where_torch_knows_triton_an_interpreted_kernel_is_in_the_graph(monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    tuned, call = interpreted_kernel()
    assert torch.compile(call, backend="aot_eager", fullgraph=True)(torch.ones(8)).tolist() == [2] * 8
    assert tuned.report.best["BLOCK"] == 4


def test_it_still_tunes_on_a_torch_that_cannot_skip_frames(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    kernel = autotune(blocks(1, 2), do_bench=InOrder())(add_one)
    for _ in range(2):  # The first call generates the warm path.
        assert kernel(torch.zeros(2)).tolist() == [1, 1]
    assert kernel.report.source == "tuned"
