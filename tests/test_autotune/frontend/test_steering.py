"""Code that steers Triton's tuner steers ours. Each test runs warm, since that is where a change could be missed."""

import copy
import functools
import pickle
import types

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import AutotunerError

from autotune import Space, TuningError, autotune, mode, patch_triton
from autotune.base import bounded
from tests import standin
from tests.support import blocks

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("cuda")]
STOCK_RUN, KEY = Autotuner.run, (64, "torch.float32")


def fill(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 8)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 1.0, i < n)


def fewest_programs(call, quantiles):
    call()
    return [standin.install().last.grid[0]] * 3


def block_launched(kernel, n=64, **keywords):
    """The block size of the last of three launches."""
    for _ in range(3):
        kernel[lambda meta: (1024 // meta["BLOCK"],)](torch.zeros(1024), n, **keywords)
    return 1024 // standin.install().last.grid[0]


class Subclass(Autotuner):
    runs = 0

    def run(self, *args, **kwargs):
        self.runs += 1
        return super().run(*args, **kwargs)


def subclassed(configs, key, reset_to_zero=None, restore_value=None, **options):
    return lambda fn: Subclass(fn, fn.arg_names, configs, key, reset_to_zero, restore_value, **options)


def made(decorator, sizes=(16, 32, 64), **options):
    return decorator(blocks(*sizes), key=["n"], do_bench=fewest_programs, **options)(triton.jit(fill))


@pytest.fixture(params=["decorated", "patched", "subclass", "before the patch"])
def make(request):
    decorators = {"decorated": autotune, "subclass": subclassed, "before the patch": triton.autotune}
    with patch_triton():
        yield lambda *args, **options: made(decorators.get(request.param, triton.autotune), *args, **options)


@pytest.fixture
def kernel(make):
    kernel = make()
    assert block_launched(kernel) == 64
    return kernel


def test_the_winner_is_ours_and_shows_in_tritons_attributes(kernel, cache):
    assert kernel.report.source == "tuned" and list(cache.rglob("*.json"))
    assert kernel.cache == {KEY: kernel.configs[2]} and kernel.best_config is kernel.configs[2]
    assert [times[0] for times in kernel.configs_timings.values()] == [64, 32, 16] and kernel.bench_time > 0


def test_a_config_written_to_the_cache_is_launched_until_it_is_removed(kernel):
    kernel.cache[KEY] = pin = triton.Config({"BLOCK": 128})
    assert block_launched(kernel) == 128 and kernel.best_config is kernel.cache[KEY] is pin
    assert block_launched(kernel, n=65) == 64
    del kernel.cache[KEY]
    assert block_launched(kernel) == 64


@pytest.mark.parametrize("name", ["tune", "retune", "cached", "strict", "off"])
def test_an_assigned_cache_pins_in_every_mode_and_nothing_is_tuned(make, name, cache):
    kernel = make()
    kernel.cache = {KEY: kernel.configs[1]}
    with mode(name):
        assert block_launched(kernel) == 32
    assert not list(cache.rglob("*.json"))


def test_a_pin_is_what_a_warmup_run_compiles(kernel):
    kernel.cache[KEY] = triton.Config({"BLOCK": 16}, num_warps=1)
    assert kernel.run(torch.zeros(1024), 64, grid=(1,), warmup=True).metadata.num_warps == 1


def test_what_a_fallback_put_in_the_cache_is_no_pin(make):
    kernel = make()
    with mode("off"):
        assert block_launched(kernel) == 16
    assert block_launched(kernel) == 64


def test_removing_one_winner_that_is_not_stored_tunes_only_that_one_again():
    timed = []
    timer = lambda call, quantiles: timed.append(1) or fewest_programs(call, quantiles)
    kernel = autotune(blocks(16, 32), ["n"], do_bench=timer, cache_results=False)(triton.jit(fill))
    block_launched(kernel), block_launched(kernel, n=65)
    kernel.cache.pop(KEY)
    block_launched(kernel), block_launched(kernel, n=65)
    assert len(timed) == 6


def test_a_full_cache_drops_our_oldest_winner_and_never_a_pin(make, monkeypatch):
    monkeypatch.setattr(bounded, "LIMIT", 2)
    kernel = make()
    kernel.cache[KEY] = kernel.configs[0]
    for n in 2, 3, 4:
        block_launched(kernel, n)
    assert [key[0] for key in kernel.cache] == [64, 3, 4]


def test_configs_changed_in_place_count_at_the_next_launch(kernel):
    del kernel.configs[1:]
    assert block_launched(kernel) == 16
    kernel.configs.append(triton.Config({"BLOCK": 128}))
    assert block_launched(kernel) == 128
    kernel.configs[1].kwargs["BLOCK"] = 256
    assert block_launched(kernel) == 256
    kernel.configs = blocks(32)
    assert block_launched(kernel) == 32


def test_a_change_of_configs_is_seen_beside_pruning_and_keeps_pins(make):
    kernel = make(prune_configs_by={"early_config_prune": lambda configs, named, **_: configs})
    kernel.cache[65, "torch.float32"] = triton.Config({"BLOCK": 16})
    block_launched(kernel)
    kernel.best_config.kwargs["BLOCK"] = 128
    assert (block_launched(kernel), block_launched(kernel, n=65)) == (128, 16)


class Spy(triton.KernelInterface):
    def __init__(self, fn):
        self.fn, self.arg_names, self.launches = fn, fn.arg_names, 0

    def run(self, *args, warmup, **kwargs):
        self.launches += not warmup
        return self.fn.run(*args, warmup=warmup, **kwargs)


def test_a_wrapper_assigned_to_fn_sees_each_launch_and_the_stored_winner_still_serves(kernel):
    kernel.fn = spy = Spy(kernel.fn)
    assert (block_launched(kernel), spy.launches, kernel.report.source) == (64, 3, "cache")


def test_run_replaced_on_the_instance_is_called(kernel):
    seen, run = [], kernel.run
    kernel.run = lambda *args, **kwargs: seen.append(kwargs["warmup"]) or run(*args, **kwargs)
    assert (block_launched(kernel), seen) == (64, [False] * 3)


def test_run_replaced_on_the_class_is_called(kernel, monkeypatch):
    first = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())
    with monkeypatch.context() as patch:
        patch.setattr(Autotuner, "run", first)
        assert block_launched(kernel) == 16
    assert block_launched(kernel) == 64


@pytest.mark.parametrize("wraps", [functools.wraps(STOCK_RUN), lambda run: run], ids=["named", "anonymous"])
def test_a_wrapper_of_tritons_run_from_before_the_patch_leads_to_us_as_flas_does(wraps, monkeypatch):
    calls = []
    monkeypatch.setattr(Autotuner, "run", wraps(lambda *args, **kwargs: calls.append(1) or STOCK_RUN(*args, **kwargs)))
    kernel = autotune(Space(BLOCK=[16, 64]).where(lambda BLOCK, n: n <= BLOCK), ["n"])(triton.jit(fill))
    assert (block_launched(kernel), len(calls)) == (64, 3)
    with patch_triton():
        assert block_launched(kernel := made(subclassed)) == 64 and kernel.report.source == "tuned"


def test_a_wrapper_that_does_not_say_what_it_wraps_sees_each_launch(kernel):
    spy = Spy(kernel.fn)
    kernel.fn = types.SimpleNamespace(run=spy.run)
    assert (block_launched(kernel), spy.launches) == (64, 3)


def test_a_run_that_is_put_around_the_jit_functions_sees_warm_launches(kernel):
    kernel.fn.run = (spy := Spy(copy.copy(kernel.fn))).run
    assert (block_launched(kernel), spy.launches) == (64, 3)


def test_a_cache_that_is_not_a_plain_dict_is_asked_as_triton_asks_it(kernel):
    class Always(dict):
        __contains__ = lambda self, key: True
        __missing__ = lambda self, key: kernel.configs[0]

    kernel.cache = Always()
    assert block_launched(kernel) == 16


def test_a_pruner_can_read_nargs(make):
    prune = lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] < kernel.nargs["n"]]
    kernel = make(prune_configs_by={"early_config_prune": prune})
    assert block_launched(kernel) == 32 and kernel.nargs is None


def test_a_deep_copy_keeps_what_the_program_added(kernel):
    kernel.notes = ["mine"]
    clone = copy.deepcopy(kernel)
    assert clone.notes == kernel.notes and clone.notes is not kernel.notes and block_launched(clone) == 64


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_replaced_prune_configs_decides_what_is_tried(make, where, monkeypatch):
    kernel = make()
    prune = lambda self, keywords: [c for c in self.configs if c.kwargs["BLOCK"] < self.nargs["n"]]
    if where == "class":
        monkeypatch.setattr(Autotuner, "prune_configs", prune)
    else:
        kernel.prune_configs = prune.__get__(kernel)
    assert (block_launched(kernel), block_launched(kernel, n=17)) == (32, 16)


def test_pruners_hooks_keys_and_timers_that_are_assigned_count_at_the_next_tuning(kernel):
    hooked = []
    kernel.early_config_prune = lambda configs, named, **_: configs[1:]
    kernel.pre_hook = lambda arguments, reset_only=False: hooked.append(arguments["BLOCK"])
    kernel.do_bench = lambda call, quantiles: [1024 / fewest_programs(call, quantiles)[0]] * 3
    kernel.keys = []
    assert (block_launched(kernel, n=65), set(hooked)) == (32, {32, 64})
    assert list(kernel.cache) == [("torch.float32",)]


def test_a_config_that_does_not_compile_gets_both_hooks(make):
    events = []
    kernel = make(
        (8, 16),
        pre_hook=lambda arguments, reset_only=False: events.append(("pre", arguments["BLOCK"])),
        post_hook=lambda arguments, exception: events.append((type(exception).__name__, arguments["BLOCK"])),
    )
    assert block_launched(kernel) == 16
    assert [event for event in events if event[1] == 8] == [("pre", 8), ("CompileTimeAssertionFailure", 8)]


def test_what_the_hook_of_a_failed_config_writes_is_undone():
    x = torch.zeros(1024)
    kernel = made(autotune, (8, 16), pre_hook=lambda arguments, reset_only=False: arguments["x"].add_(1))
    kernel[(1,)](x, 64)
    assert not x.any()


def test_pruning_everything_away_raises_with_tritons_words(make):
    kernel = make(prune_configs_by={"early_config_prune": lambda configs, named, **_: []})
    with pytest.raises(AutotunerError, match=r"^Autotuner error: No valid autotuner configs after pruning\. fill"):
        block_launched(kernel)


def test_where_the_two_conflict_a_patched_kernel_follows_triton():
    def named_by(decorator):
        seen = []
        prune = lambda configs, named, **_: seen.append(list(named)) or configs
        kernel = made(decorator, prune_configs_by={"early_config_prune": prune})
        has_attributes = [hasattr(kernel, name) for name in ("best_config", "configs_timings", "bench_time")]
        kernel[(1,)](torch.zeros(1024), n=64)
        return seen[0], has_attributes

    tritons = named_by(triton.autotune)
    with patch_triton():
        assert named_by(triton.autotune) == named_by(subclassed) == tritons == (["x"], [False] * 3)
        assert named_by(autotune) == (["x", "n"], [True] * 3)


def test_a_subclass_keeps_its_behaviour_and_goes_back_to_triton_after_the_patch(cache):
    with patch_triton():
        kernel = made(subclassed)
        assert (block_launched(kernel), kernel.runs, type(kernel)) == (64, 3, Subclass)
    assert Autotuner.run is STOCK_RUN
    assert block_launched(kernel, n=65) == 64 and len(list(cache.rglob("*.json"))) == 1


def test_hooks_that_a_constructor_makes_to_restore_arguments_are_not_the_users():
    class Restoring(Autotuner):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.post_hook = lambda arguments, exception: pytest.fail("it would hide the outputs from the check")

    with patch_triton():
        jit = triton.jit(fill)
        kernel = Restoring(jit, jit.arg_names, blocks(16, 32), ["n"], None, ["x"], do_bench=fewest_programs)
        assert block_launched(kernel) == 32


def test_a_subclass_that_times_configs_its_own_way_is_left_to_triton(logged):
    class OwnTimer(Autotuner):
        def _bench(self, *args, config, **meta):
            return [config.kwargs["BLOCK"]]

    with patch_triton():
        jit = triton.jit(fill)
        assert block_launched(OwnTimer(jit, jit.arg_names, blocks(16, 32), ["n"], None, None)) == 16
    assert logged() == ["fill is left to Triton's autotuner: it has a _bench of its own"]


def test_under_strict_a_miss_of_a_subclass_is_left_to_triton_unless_all_kernels_are_ours(logged, cache):
    with patch_triton(), mode("strict"):
        assert block_launched(made(subclassed)) == 64
    (warning,) = logged()
    assert "no stored winner" in warning and "left to Triton" in warning and not list(cache.rglob("*.json"))
    with patch_triton(all_kernels=True), mode("strict"), pytest.raises(TuningError, match="no stored winner"):
        block_launched(made(subclassed))


def test_under_strict_a_stored_winner_serves_a_subclass(logged):
    with patch_triton():
        block_launched(made(subclassed))
        with mode("strict"):
            assert block_launched(kernel := made(subclassed)) == 64
    assert kernel.report.source == "cache" and not any("left to Triton" in warning for warning in logged())


@pytest.mark.parametrize("name", ["cached", "strict"])
def test_while_serving_warmup_builds_only_the_winner(kernel, name):
    winner = kernel[(16,)](torch.zeros(1024), 64)
    with mode(name):
        assert [each.hash for each in kernel.warmup(torch.zeros(1024), 64, grid=(1,))] == [winner.hash]
    assert len(kernel.warmup(torch.zeros(1024), 64, grid=(1,))) == 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_a_copy_has_the_pins_and_the_stored_winners_and_is_independent(duplicate, kernel):
    kernel.cache[65, "torch.float32"] = triton.Config({"BLOCK": 16})
    clone = duplicate(kernel)
    assert type(clone) is type(kernel) and list(clone.cache) == [(65, "torch.float32")] and KEY in kernel.cache
    assert (block_launched(clone, n=65), block_launched(clone), clone.report.source) == (16, 64, "cache")
    del clone.configs[1:]
    assert (block_launched(clone), block_launched(kernel)) == (16, 64)


@autotune(blocks(16, 32))
@triton.jit
def importable(x, BLOCK: tl.constexpr):
    pass


def test_a_kernel_that_can_be_imported_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(importable)) is importable


@triton.autotune(blocks(16, 32), key=[])
@triton.jit
def importable_from_before(x, BLOCK: tl.constexpr):
    pass


def test_an_adopted_kernel_is_pickled_by_name_but_copied_and_tritons_class_is_restored():
    before = set(vars(Autotuner))
    with patch_triton():
        assert pickle.loads(pickle.dumps(importable_from_before)) is importable_from_before
        assert copy.copy(importable_from_before) is not importable_from_before
    assert set(vars(Autotuner)) - {"__slotnames__"} <= before


def test_a_subclass_keeps_its_attributes_in_a_pickle_and_its_own_reduce():
    class ByNumber(Subclass):
        def __reduce__(self):
            return int, (7,)

    with patch_triton():
        block_launched(kernel := made(subclassed, restore_value=["x"]))
        clone = pickle.loads(pickle.dumps(kernel))
        assert clone.runs == 3 and block_launched(clone, n=70) == 64 and (clone.runs, kernel.runs) == (6, 3)
        kernel.__class__ = ByNumber
        assert pickle.loads(pickle.dumps(kernel)) == 7


def test_a_shallow_copy_of_a_subclass_gets_a_tuner_of_its_own():
    with patch_triton():
        block_launched(kernel := made(subclassed))
        clone = copy.copy(kernel)
        clone.configs, clone.cache = blocks(16, 32), {}
        assert (block_launched(clone), block_launched(kernel)) == (32, 64)
