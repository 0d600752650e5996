import gc
import weakref

import pytest
import torch

from autotune import Space, TuningError, autotune
from tests.support import InOrder, blocks, statuses


def scaler(builds, configs=None, **options):
    @autotune(configs or blocks(1, 2, 4), factory=True, do_bench=InOrder(), **options)
    def scale(factor, BLOCK):
        builds.append((factor, BLOCK))

        def kernel(x, out):
            out.copy_(x * factor + (BLOCK == 4))

        return kernel

    return scale


def test_a_factory_tunes_at_the_first_call_of_its_callable_and_builds_each_config_once():
    scale, x, out = scaler(builds := []), torch.ones(4), torch.zeros(4)
    kernel = scale(3)
    assert builds == []
    for _ in range(3):
        scale(3)(x, out)
    assert (sorted(builds), out.tolist()) == ([(3, 1), (3, 2), (3, 4)], [3] * 4)
    assert scale(3) is kernel
    assert kernel.report is scale.report
    assert statuses(kernel.report) == {1: "ok", 2: "ok", 4: "wrong"}


def test_a_second_process_builds_only_the_winner():
    scaler([])(3)(torch.ones(4), torch.zeros(4))
    scaler(builds := [])(3)(torch.ones(4), torch.zeros(4))
    assert builds == [(3, 2)]


def test_the_factorys_own_arguments_are_in_the_signature_whatever_the_key():
    scale = scaler([], key=[])
    for factor in 2, 2.5, 2:
        scale(factor)(torch.ones(4), out := torch.zeros(4))
        assert out[0] == factor
    assert len(scale.cache) == 2


def test_a_bucket_shares_the_winner_but_not_the_build():
    scale = scaler(builds := [], buckets={"factor": "pow2"})
    scale(7)(torch.ones(4), out := torch.zeros(4))
    scale(6)(torch.ones(4), out)
    assert (builds[3:], out[0]) == ([(6, 2)], 6)


def test_tune_is_on_the_callable_and_leaves_the_arguments_untouched():
    kernel, out = scaler(builds := [])(3), torch.zeros(4)
    assert (kernel.tune(torch.ones(4), out).best, out.any()) == ({"BLOCK": 2}, False)
    kernel(torch.ones(4), out)
    assert len(builds) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"reference": lambda x, factor: x * factor},
        {"reference": lambda factor, data: data * factor},
        {"reference": lambda x, factor: {"out": x * factor}, "outputs": ["out"], "reset_to_zero": ["out"]},
        {"manual_check": lambda out, ref, first, factor: torch.equal(out, first * factor)},
    ],
)
def test_callbacks_take_the_callables_arguments_by_name_or_else_by_position(options):
    report = scaler([], blocks(1, 4), **options)(3).tune(torch.ones(4), torch.zeros(4))
    assert statuses(report) == {1: "ok", 4: "wrong"}


def test_where_and_key_may_name_the_callables_arguments():
    space = Space(BLOCK=[1, 2, 3]).where(lambda x, BLOCK: len(x) % BLOCK == 0)
    scale = scaler(builds := [], space, key=["x"])
    assert statuses(scale(3).tune(torch.ones(4), torch.zeros(4))) == {1: "ok", 2: "ok"}
    assert builds == [(3, 1), (3, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": ["ouy"]}, "key names 'ouy'.*Did you mean 'out'"),
        ({"outputs": ["otu"]}, "outputs names 'otu'.*Did you mean 'out'"),
        ({"reference": lambda x, out, factr: x}, "reference names 'factr'.*Did you mean 'factor'"),
    ],
)
def test_a_bad_name_is_an_error_at_the_first_call(options, message):
    kernel = scaler([], **options)(3)
    with pytest.raises(ValueError, match=message):
        kernel(torch.ones(4), torch.zeros(4))


def test_a_factory_that_returns_no_callable_is_told_so():
    with pytest.raises(TuningError, match="must return a callable"):
        autotune(blocks(1, 2), factory=True)(lambda BLOCK: 3)()()


def test_configs_that_build_the_same_callable_are_measured_once():
    timer = InOrder()
    factory = autotune(blocks(1, 2, 3), factory=True, do_bench=timer, check=False)(
        lambda BLOCK: torch.relu if BLOCK < 3 else torch.abs
    )
    trials = factory().tune(torch.ones(1)).trials
    assert (timer.calls, trials[1].us, trials[1].message) == (2, trials[0].us, "same binary and launch as BLOCK=1")


def test_a_stored_winner_that_no_longer_builds_is_tuned_again():
    @autotune(blocks(1, 2, 4), factory=True, buckets={"n": "pow2"}, do_bench=InOrder(), check=False)
    def factory(n, BLOCK):
        assert n % BLOCK == 0
        return lambda: BLOCK

    assert [factory(8)(), factory(6)()] == [4, 2]
    assert statuses(factory.report) == {1: "ok", 2: "ok", 4: "error"}


def test_losers_are_released_and_the_winner_is_kept():
    built = {}

    @autotune(blocks(1, 2), factory=True, do_bench=InOrder())
    def factory(BLOCK):
        kernel = lambda: None
        built[BLOCK] = weakref.ref(kernel)
        return kernel

    factory()()
    gc.collect()
    assert (built[1](), built[2]()) == (None, factory().kernel)


def test_unhashable_factory_arguments_and_tensors_are_told_apart():
    factory = autotune(blocks(1, 2), factory=True)(lambda shifts, weight, BLOCK: lambda x: x * weight + sum(shifts))
    one, two = torch.ones(1), torch.full((1,), 2.0)
    assert [factory(s, w)(one).item() for s, w in (([1], one), ([2], one), ([1], two), ([1], one))] == [2, 3, 3, 2]


def test_warmup_builds_every_config_and_runs_none():
    space = Space(BLOCK=[1, 2, 4]).where(lambda factor, BLOCK: factor > BLOCK)
    assert len(scaler(builds := [], space).warmup(3)) == len(builds) == 2


def test_a_settings_object_that_was_changed_gets_another_callable():
    class Settings:
        factor = None

    factory, settings = autotune(blocks(1, 2), factory=True)(lambda s, BLOCK: s.factor.__mul__), Settings()
    for settings.factor in 2, 5:
        assert factory(settings)(1) == settings.factor
