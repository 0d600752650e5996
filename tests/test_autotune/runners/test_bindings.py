"""Tensors that a function adds to an object or replaces in it end as after one run, however it reaches the object."""

import collections
import copy
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses
from tests.test_autotune.runners.support import data, tuned

TOTAL = torch.zeros(4)


def swap(state, x):
    torch.add(state.front, x, out=state.back)
    state.front, state.back = state.back, state.front


REBINDINGS = {
    "swapped": swap,
    "in a list": lambda state, x: state.layers.__setitem__(0, torch.cat([state.layers[0], x])),
    "appended": lambda state, x: state.layers.append(x),
    "first None": lambda state, x: setattr(state, "cache", x + (0 if state.cache is None else state.cache)),
}


def called_by_helper(write, state, x):
    helper = torch.no_grad()(lambda x: write(state, x))
    tuned(lambda x, BLOCK: helper(x))(x)


WAYS = {
    "argument": lambda write, state, x: tuned(lambda state, x, BLOCK: write(state, x))(state, x),
    "closure": lambda write, state, x: tuned(lambda x, BLOCK: write(state, x))(x),
    "helper": called_by_helper,
    "factory": lambda write, state, x: tuned(lambda BLOCK: functools.partial(write, state), factory=True)()(x),
}


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("write", REBINDINGS.values(), ids=REBINDINGS)
def test_tensors_are_added_and_replaced_once(write, call):
    state = types.SimpleNamespace(front=data(), back=-data(), layers=[data()], cache=None)
    write(expected := copy.deepcopy(state), data())
    call(write, state, data())
    torch.testing.assert_close(vars(state), vars(expected))


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_an_object_that_holds_a_new_tensor_is_added_once(call):
    cache = types.SimpleNamespace(layers=[])
    call(lambda cache, x: cache.layers.append(types.SimpleNamespace(keys=2 * x)), cache, data())
    assert len(cache.layers) == 1


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_a_modules_buffers_are_replaced_once(call):
    def update(module, x):
        module.keys = torch.cat([module.keys, x])
        module.mean.data = module.mean + x

    module = torch.nn.Module()
    module.register_buffer("keys", data())
    module.register_buffer("mean", data())
    call(update, module, data())
    assert len(module.keys) == 8 and torch.equal(module.mean, 2 * data())


@pytest.mark.parametrize("start", [None, torch.zeros(4)])
def test_a_global_or_closure_variable_is_assigned_once(start, monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", start)
    total, steps = start, 0

    def accumulate(x, BLOCK):
        global TOTAL
        nonlocal total, steps
        TOTAL, total = (x.clone() if each is None else each + x for each in (TOTAL, total))
        steps += 1

    tuned(accumulate)(data())
    assert torch.equal(TOTAL, data()) and torch.equal(total, data()) and steps == 1


@pytest.mark.parametrize(
    "make", [lambda: type("State", (), {}), lambda: types.ModuleType("state")], ids=["class", "module"]
)
def test_the_attributes_of_a_class_or_a_module_are_updated_once(make):
    state = make()
    state.keys, state.layers, state.steps = data(), {}, 0

    def update(x, BLOCK):
        state.keys, state.last = torch.cat([state.keys, x]), getattr(state, "last", 0) + x
        state.layers[len(state.layers)] = 2 * x
        state.steps += 1

    tuned(update)(data())
    assert (len(state.keys), [*state.layers], state.steps) == (8, [0], 1) and torch.equal(state.last, data())


def test_a_numpy_array_that_a_function_names_is_updated_once_and_checked_from_the_same_state():
    total, counts = np.zeros(4), {"positive": np.zeros(4, np.int64)}

    def accumulate(x, BLOCK):
        total[:] += x
        np.add.at(counts["positive"], np.flatnonzero(x > 0), 1)
        return total.copy()

    (kernel := tuned(accumulate))(x := data().numpy())
    assert total.tolist() == x.tolist() and counts["positive"].tolist() == [1, 0, 1, 1]
    assert kernel.report.checked == "consensus"


def test_what_a_function_only_adds_to_is_a_log_of_every_trial():
    log, last, runs = [], {}, {}

    def kernel(x, BLOCK):
        log.append((BLOCK, x.clone()))
        last[BLOCK] = x.clone()
        runs.setdefault(BLOCK, []).append(x.clone())

    tuned(kernel)(data())
    assert {size for size, _ in log} == {*last} == {*runs} == {1, 2, 3}


def test_what_a_function_adds_to_and_reads_is_its_state():
    past, moments = [], {}

    def kernel(x, BLOCK):
        past.append(x.clone())
        moments.setdefault("first", torch.zeros(4)).add_(x)
        return torch.cat(past)

    assert torch.equal(tuned(kernel)(data()), data()) and torch.equal(moments["first"], data())


def test_no_cache_keeps_a_trials_result_which_has_no_gradient():
    def gradients(wrap):
        torch.manual_seed(0)
        layer, memo = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)), {}

        def forward(x, BLOCK=1):
            if "bias" not in memo:
                memo["bias"] = layer.bias.exp()
            return layer(x) + memo["bias"]

        with torch.nn.utils.parametrize.cached():
            wrap(forward)(data()).sum().backward()
        return [each.grad for each in layer.parameters()]

    torch.testing.assert_close(gradients(tuned), gradients(lambda forward: forward))


class Slotted:
    __slots__ = ("last", "mean")


class WithHistory(Slotted):
    __slots__ = ("history",)


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_slots_and_deques_are_updated_once(call):
    def update(state, x):
        state.mean, state.last = state.mean + x, getattr(state, "last", 0) + x
        state.history.append(2 * x)

    state = WithHistory()
    state.mean, state.history = data(), collections.deque([data()], maxlen=2)
    call(update, state, data())
    torch.testing.assert_close([state.mean, state.last, *state.history], [2 * data(), data(), data(), 2 * data()])


def test_what_another_thread_replaces_outside_the_arguments_stays():
    server, new = types.SimpleNamespace(weights=data()), data()

    def kernel(x, BLOCK):
        (thread := threading.Thread(target=setattr, args=(server, "weights", new))).start()
        thread.join()
        return x + 1

    tuned(kernel).tune(data())
    assert server.weights is new


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_a_generator_advances_once(call):
    generator, other = (torch.Generator().manual_seed(0) for _ in range(2))
    call(lambda generator, x: x + torch.randn(4, generator=generator), generator, data())
    torch.randn(4, generator=other)
    assert torch.equal(generator.get_state(), other.get_state())


GENERATORS = [np.random.default_rng, np.random.RandomState, random.Random]


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", GENERATORS, ids=["Generator", "RandomState", "Random"])
def test_numpys_and_pythons_generators_advance_once(make, call):
    generator, other = make(0), make(0)
    call(lambda generator, x: x + generator.random(), generator, data())
    other.random()
    assert generator.random() == other.random()


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (np.random.seed, lambda: np.random.rand()),
        (np.random.seed, np.random.standard_normal),
        (random.seed, lambda: random.gauss(0, 1)),
        (random.seed, random.random),
    ],
)
def test_a_seeded_program_gets_the_global_random_numbers_that_it_gets_untuned(seed, draw):
    seed(0)
    expected = data() + draw(), draw()
    seed(0)
    torch.testing.assert_close((tuned(lambda x, BLOCK: x + draw())(data()), draw()), expected)


def test_a_config_that_is_wrong_on_some_draws_is_still_found():
    generator = random.Random(0)  # Its first two draws are over a half, and the third is not.
    flaky = lambda x, BLOCK: x + (BLOCK == 3 and generator.random() < 0.5)
    kernel = autotune(blocks(1, 2, 3), reference=lambda x: x, do_bench=InOrder())(flaky)
    assert statuses(kernel.tune(data())) == {1: "ok", 2: "ok", 3: "wrong"}


def test_a_global_generator_that_the_function_does_not_name_is_left_to_other_threads():
    drawn = []

    def timer(call, quantiles):  # As another thread would, between trials.
        drawn.append(random.random())
        return InOrder()(call, quantiles)

    autotune(blocks(1, 2, 3), do_bench=timer)(lambda x, BLOCK: x + 1)(data())
    assert random.random() not in drawn


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("base", [object, torch.nn.Module])
@pytest.mark.parametrize("method", ["step", "forward"])
def test_what_an_objects_methods_keep_in_its_class_or_in_globals_is_updated_once(call, base, method, monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", torch.zeros(4))

    class Shared(base):
        keys = []  # noqa: RUF012
        last = torch.zeros(4)

        def step(self, x):
            global TOTAL
            TOTAL = TOTAL + x
            self.keys.append(2 * x)
            type(self).last = self.last + x

        def forward(self, x):
            self.step(x)

        if base is object:
            __call__ = forward

    call((lambda layer, x: layer.step(x)) if method == "step" else (lambda layer, x: layer(x)), Shared(), data())
    torch.testing.assert_close((TOTAL, Shared.keys, Shared.last), (data(), [2 * data()], data()))


def test_what_another_thread_adds_stays():
    def kernel(server, x, BLOCK):
        if BLOCK == 2 and not server.queue:
            (thread := threading.Thread(target=lambda: server.queue.append(data()))).start()
            thread.join()
        return x + 1

    autotune(blocks(1, 2), do_bench=InOrder(), check=False)(kernel).tune(
        server := types.SimpleNamespace(queue=[]), data()
    )
    assert len(server.queue) == 1


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {"fused": True})]
)
@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_an_optimizers_first_step_happens_once(kind, options, call):
    def stepped(step):
        (weight := torch.nn.Parameter(data())).grad = data()
        step(optimizer := kind([weight], 0.1, **options))
        return weight, optimizer.state[weight]

    tuned_step = lambda optimizer: call(lambda optimizer, x: optimizer.step(), optimizer, data())
    torch.testing.assert_close(stepped(tuned_step), stepped(kind.step))
