"""State that is not plainly an argument also ends as if the winner had run once."""

import array
import copy
import ctypes
import dataclasses
import itertools
import threading
from concurrent import futures

import numpy as np
import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses
from tests.test_autotune.runners.support import data, tuned

TOTAL = torch.zeros(4)
POOL = futures.ThreadPoolExecutor(1)


def add_through_address(tensor, x):
    np.ctypeslib.as_array((ctypes.c_float * 4).from_address(tensor.data_ptr()))[:] += x.numpy()


class State:
    def __init__(self):
        self.mean, self.array, self.steps = torch.zeros(4), np.zeros(4, np.float32), 0
        self.large = torch.zeros(10_000_000)


WRITES = {
    "in place": lambda state, x: state.mean.lerp_(x, 0.5),
    "through a view": lambda state, x: state.large[5:9].add_(x),
    "with out=": lambda state, x: torch.add(state.mean, x, out=state.mean),
    "to a list": lambda state, x: torch._foreach_add_([state.mean, state.large[:4]], [x, x]),
    "by assignment": lambda state, x: vars(state).update(mean=state.mean + x, steps=state.steps + 1),
    "to .data": lambda state, x: setattr(state.mean, "data", state.mean + x),
    "by NumPy": lambda state, x: np.add(state.array, x.numpy(), out=state.array),
    "through an address": lambda state, x: add_through_address(state.large[:4], x),
}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_an_objects_attribute_happens_once(write, check):
    tuned(lambda state, x, BLOCK: write(state, x) is None or None, check=check)(state := State(), data())
    write(expected := State(), data())
    assert all(np.array_equal(value, vars(expected)[name]) for name, value in vars(state).items())
    assert state.mean._version == expected.mean._version


@pytest.mark.parametrize("write", [torch.Tensor.add_, add_through_address])
def test_a_write_to_a_global_happens_once(write):
    TOTAL.zero_()
    tuned(lambda x, BLOCK: write(TOTAL, x) is None or None)(data())
    assert torch.equal(TOTAL, data())


def test_a_reference_that_writes_a_global_leaves_no_trace():
    TOTAL.zero_()
    kernel = tuned(lambda x, BLOCK: 2 * x, reference=lambda x: TOTAL.add_(2 * x))
    kernel(data())
    assert kernel.report.checked == "reference" and not TOTAL.any()


@pytest.mark.parametrize("passed", [True, False])
def test_a_training_step_happens_once(passed):
    def step(model, optimizer, x):
        with torch.enable_grad():
            model(x).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), torch.randn(8, 4)
    twin = copy.deepcopy(model)
    optimizer, other = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin))
    if passed:
        tuned(lambda model, optimizer, x, BLOCK: step(model, optimizer, x))(model, optimizer, x)
    else:
        tuned(lambda x, BLOCK: step(model, optimizer, x))(x)
    step(twin, other, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_every_timed_run_starts_from_the_same_hidden_state():
    position, ring = torch.zeros((), dtype=torch.int64), torch.zeros(2, 4)

    def append(x, BLOCK):
        ring.index_copy_(0, position[None], x[None])
        position.add_(1)

    kernel = tuned(append, iters=5)
    kernel(data())
    assert set(statuses(kernel.report).values()) == {"ok"} and position == 1 and not ring[1].any()


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("second", ctypes.c_double))


BUFFERS = {
    "bytearray": (lambda: bytearray(2), lambda b: b.__setitem__(0, b[0] + 1)),
    "growing": (bytearray, lambda b: b.extend(b"ab")),
    "array": (lambda: array.array("d", [1]), lambda b: b.append(b[-1] * 2)),
    "strided view": (lambda: memoryview(bytearray(4))[::2], lambda b: b.__setitem__(1, b[1] + 1)),
    "ctypes array": (lambda: (ctypes.c_float * 2)(), lambda b: b.__setitem__(1, b[1] + 1)),
    "structure": (Pair, lambda b: setattr(b, "second", b.second + 1)),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("make", "write"), BUFFERS.values(), ids=BUFFERS)
def test_a_write_to_a_buffer_happens_once(make, write, nested):
    buffer, expected = make(), make()
    tuned(lambda value, BLOCK: write(value["at"][0] if nested else value))({"at": [buffer]} if nested else buffer)
    write(expected)
    assert bytes(buffer) == bytes(expected)


def test_a_write_through_a_ctypes_pointer_happens_once():
    tuned(lambda pointer, BLOCK: pointer.__setitem__(0, pointer[0] + 1))(ctypes.pointer(count := ctypes.c_int()))
    assert count.value == 1


@pytest.mark.parametrize("options", [{}, {"outputs": ["x"]}])
@pytest.mark.parametrize("in_place", [False, True])
def test_code_outside_torch_is_never_given_altered_inputs(in_place, options):
    seen = set()

    def kernel(x, BLOCK):
        seen.add(tuple(x.tolist()))
        if in_place:
            x.mul_(2 if BLOCK < 3 else 3)

    tuned(kernel, **options if in_place else {})(data())
    assert seen == {tuple(data().tolist())}


def test_probes_never_write_to_a_read_only_input():
    x, versions = torch.randn(64), set()

    def kernel(values, BLOCK):
        versions.add(x._version)
        return values[: 16 * BLOCK].sum()

    original = x.clone()
    assert (
        statuses(tuned(kernel, blocks(1, 4, 8), do_bench=InOrder(), iters=None, warmup_iters=None).tune(x))[1]
        == "wrong"
    )
    assert versions == {0} and torch.equal(x, original)


HOOKS = {
    "resizes": lambda parts, size: parts.resize_(size),
    "replaces": lambda parts, size: parts.set_(torch.empty(size)),
    "assigns data": lambda parts, size: setattr(parts, "data", torch.empty(size)),
    "frees and allocates": lambda parts, size: (parts.untyped_storage().resize_(0), parts.set_(torch.empty(size))),
}


@pytest.mark.parametrize("start", [0, 1, 8])
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_may_change_an_arguments_storage(hook, start):
    def maxima(x, parts, BLOCK):
        parts.copy_(x.view(-1, BLOCK).amax(1))

    configs = blocks(8, 16, 32, pre_hook=lambda args: hook(args["parts"], 64 // args["BLOCK"]))
    kernel, x, parts = autotune(configs, do_bench=InOrder())(maxima), torch.randn(64), torch.arange(float(start))
    assert set(statuses(kernel.tune(x, parts)).values()) == {"ok"}
    assert torch.equal(parts, torch.arange(float(start)))
    kernel(x, parts)
    assert torch.equal(parts, x.view(2, 32).amax(1))


def test_arguments_and_results_may_refer_back_to_themselves():
    node = dataclasses.make_dataclass("Node", ["value", "links"], eq=False)(data(), [])
    node.links += [node, node.links]

    def double(node, BLOCK):
        (result := [node.value.mul_(2)]).append(result)
        return result

    kernel = tuned(double)
    kernel(node)
    assert torch.equal(node.value, 2 * data()) and kernel.report.checked == "consensus"


@pytest.mark.parametrize("isolate", [False, True])
def test_a_function_that_calls_itself_does_so_with_the_config_under_trial(isolate, logged):
    @autotune(blocks(2, 4, 8), key=[], reference=lambda x: x.sum(), do_bench=InOrder(), isolate=isolate)
    def total(x, BLOCK):
        if len(x) <= BLOCK:
            return x.sum() + (len(x) == 8)  # Only the last config reaches a block of 8, and is wrong.
        return total(x[: len(x) // 2]) + total(x[len(x) // 2 :])

    assert total(torch.arange(16.0)) == 120
    assert statuses(total.report) == {2: "ok", 4: "ok", 8: "wrong"} and not logged()


def test_a_compiled_function_is_checked_as_compiled():
    def backend_for(BLOCK):
        return lambda graph, inputs: lambda x: [graph(x)[0] + (BLOCK == 3)]  # The last config's compiler is wrong.

    torch.compiler.reset()
    make = lambda BLOCK: torch.compile(lambda x: x * 2, backend=backend_for(BLOCK))
    kernel = autotune(blocks(1, 3), factory=True, reference=lambda x: x * 2, do_bench=InOrder())(make)
    assert statuses(kernel().tune(data())) == {1: "ok", 3: "wrong"}


def test_a_sparse_gradient_is_added_once():
    @torch.enable_grad()
    def backward(table, ids, BLOCK):
        table(ids).sum().backward()

    table, ids = torch.nn.Embedding(3, 1, sparse=True), torch.tensor([1])
    backward(table, ids, 1)
    tuned(lambda table, ids, BLOCK: backward(table, ids, BLOCK))(table, ids)
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 2, 0]


def test_a_lazy_module_may_be_an_argument():
    module = torch.nn.LazyLinear(3)
    assert torch.equal(tuned(lambda module, x, BLOCK: module(x))(module, data()), module(data()))


def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


def in_a_new_pool(work):
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work)


def in_a_lasting_pool(work):
    POOL.submit(work).result()


@pytest.mark.parametrize("start", [in_a_thread, in_a_new_pool, in_a_lasting_pool])
def test_what_a_functions_threads_write_is_undone_and_never_comes_from_altered_inputs(start):
    x, total, got = data(), torch.zeros(4), []

    def kernel(x, BLOCK):
        start(lambda: got.append(total.add_(x).tolist()))
        return x * BLOCK

    autotune(blocks(1, 2, 3), do_bench=InOrder())(kernel)(x)
    assert torch.equal(total, x)
    assert all(each == x.tolist() for each in got)


@pytest.mark.parametrize("given", [lambda each: each, lambda each: itertools.chain(each), lambda each: iter([*each])])
def test_an_iterator_is_left_for_the_real_launch(given, logged):
    @autotune(blocks(1, 2, 3), do_bench=InOrder())
    def step(groups, BLOCK):
        for parameter in groups[0]["params"]:
            parameter.data += 1

    expected = (model := torch.nn.Linear(2, 2)).bias + 1
    step([{"params": given(model.parameters())}])
    assert torch.equal(model.bias, expected) and step.report.source == "fallback"
    assert ["groups holds an iterator" in warning for warning in logged()] == [True]
