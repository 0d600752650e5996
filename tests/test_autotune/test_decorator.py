import dataclasses
import inspect
import pickle
import re

import pytest
import torch
import triton

from autotune import Space, TuningError, autotune
from tests.support import InOrder, Stopwatch, blocks, statuses

TWO = [{"BLOCK": 1}, {"BLOCK": 2}]


def scale(x, n_elements, BLOCK):
    """Doubles."""
    return x * 2


def test_importing_the_package_or_its_cli_imports_neither_torch_nor_triton(python):
    heavy = python("import sys, autotune, autotune.cli; print([m for m in ('torch', 'triton') if m in sys.modules])")
    assert heavy == "[]"


def test_a_users_own_profiler_module_is_named_in_the_error(python, tmp_path):
    (tmp_path / "profiler.py").write_text("raise SystemExit('this must not run')")
    printed = python("""
        from autotune import autotune
        try:
            autotune([{"n": 1}])(lambda n: n)
        except ImportError as error:
            print(error)
    """)
    assert f"{tmp_path / 'profiler.py'} shadows" in printed


def test_tritons_parameters_come_first_and_ours_are_keyword_only():
    ours = list(inspect.signature(autotune).parameters.values())
    theirs = list(inspect.signature(triton.autotune).parameters.values())
    assert [p.name for p in ours[:12]] == [p.name for p in theirs]
    assert [p.name for p, q in zip(ours, theirs, strict=False) if p.default != q.default] == ["key", "cache_results"]
    assert {p.kind for p in ours[12:]} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": ["n_elemnts"]}, "key names 'n_elemnts'.*Did you mean 'n_elements'"),
        ({"key": "n_elements"}, re.escape("write key=['n_elements']")),
        ({"key": [1]}, "key is a list of argument names, as strings"),
        ({"configs": [{"BLOK": 1}]}, "a config names 'BLOK'.*Did you mean 'BLOCK'"),
        ({"configs": {"BLOCK": [1, 2]}}, re.escape("Space(**values)")),
        ({"configs": [64]}, r"configs\[0\] must be"),
        ({"configs": []}, "configs is empty"),
        ({"configs": scale}, "with the brackets"),
        ({"configs": Space(BLOCK=[1]).where(lambda block: True)}, "where names 'block'.*Did you mean 'BLOCK'"),
        ({"buckets": {"n": "pow2"}}, "buckets names 'n'"),
        ({"buckets": {"n_elements": "pow3"}}, 'must be "pow2"'),
        ({"buckets": {"n_elements": [8, 4]}}, "ascending"),
        ({"key": ["x"], "buckets": {"n_elements": "pow2"}}, "add it to key"),
        ({"outputs": ["y"]}, "outputs names 'y'"),
        ({"outputs": []}, "check=False"),
        ({"reset_to_zero": ["X"]}, "reset_to_zero names 'X'.*Did you mean 'x'"),
        ({"restore_value": ["BLOCK"]}, "restore_value names 'BLOCK'"),
        ({"reference": lambda xs: xs}, "reference names 'xs'.*Did you mean 'x'"),
        ({"reference": lambda x, BLOCK: x}, "runs once, for all configs"),
        ({"reference": torch.ones(1)}, "reference must be a function"),
        ({"reference": torch.matmul}, "wrap it in a lambda"),
        ({"manual_check": lambda out: True}, re.escape("must take (out, ref)")),
        ({"manual_check": lambda out, ref, m: True}, "manual_check names 'm'"),
        ({"check": print}, "goes in manual_check"),
        ({"prune_configs_by": {"early_prune": print}}, "Did you mean 'early_config_prune'"),
        ({"prune_configs_by": {"perf_model": print, "top_k": 1.5}}, "top_k"),
        ({"rtol": -1}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
        ({"max_mismatch": 1}, "max_mismatch is a fraction"),
        ({"iters": 0}, "iters must be"),
        ({"warmup_iters": 1.5}, "warmup_iters must be"),
        ({"strategy": "modle"}, "Did you mean 'model'"),
        ({"budget": 0}, "budget is a number of configs"),
        ({"max_seconds": 0}, "max_seconds is a time"),
        ({"seed": "a"}, "seed is a whole number"),
        ({"rep": -1}, "rep is a time"),
        ({"workers": 0}, "workers is a number"),
        ({"do_bench": 3}, "do_bench must be a function"),
    ],
)
def test_bad_options_are_refused_at_decoration_with_the_fix(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autotune(**{"configs": TWO, **options})(scale)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1,), {}, "missing the argument 'n_elements'"),
        ((1, 2), {"BLOCK": 1}, "Conflicting meta-parameters: BLOCK"),
        ((1, 2, 3, 4), {}, "takes 3 positional arguments"),
        ((1, 2), {"x": 1}, "two values for the argument 'x'"),
        ((1,), {"n_element": 1}, "Did you mean 'n_elements'"),
    ],
)
def test_a_bad_call_is_the_callers_error_and_not_a_configs(args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autotune(TWO)(scale)(*args, **kwargs)


def test_the_fastest_config_wins_and_the_report_tells_all():
    watch = Stopwatch()

    @autotune([{"ms": 3}, {"ms": 1}, {"ms": 2}], do_bench=watch)
    def kernel(x, ms):
        watch.note(ms)
        return x + 1

    assert kernel.report is None
    assert kernel(torch.ones(2)).tolist() == [2, 2]
    report = kernel.report
    assert (report.best, report.source, report.checked) == ({"ms": 1}, "tuned", "consensus")
    assert [(trial.config, trial.us) for trial in report.trials] == [({"ms": ms}, ms * 1e3) for ms in (3, 1, 2)]
    assert watch.timed == [3, 1, 2]
    assert str(report).splitlines()[1].split()[:3] == ["*", "1", "1000"]
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.best = {}
    with pytest.raises(TypeError, match="cannot be changed"):
        report.trials[1].config["ms"] = 9


def test_the_wrapper_stands_in_for_the_function_and_keeps_tritons_attributes():
    configs = blocks(1, 2, num_warps=8)
    kernel = autotune(configs, ["n_elements"], do_bench=InOrder())(scale)
    kernel(torch.ones(2), 7)
    assert (kernel.__name__, kernel.__doc__, kernel.fn) == ("scale", "Doubles.", scale)
    assert (kernel.keys, kernel.arg_names, kernel.configs) == (["n_elements"], ["x", "n_elements", "BLOCK"], configs)
    assert kernel.best_config is configs[1]
    assert kernel.cache == {(7, "torch.float32"): configs[1]}
    assert list(kernel.configs_timings) == configs
    assert kernel.report.best == {"BLOCK": 2}
    assert [built(torch.ones(1), 1).item() for built in kernel.warmup(torch.ones(1), 1)] == [2, 2]


def test_a_method_can_be_tuned():
    class Layer:
        factor = 3

        @autotune(TWO)
        def forward(self, x, BLOCK):
            return x * self.factor

    assert Layer().forward(torch.ones(1)).item() == 3


def test_a_functions_arguments_may_have_any_name():
    kernel = autotune(TWO, reference=lambda self, args: self + args)(lambda self, config, key, args, BLOCK: self + args)
    for _ in range(2):
        assert kernel(self=torch.ones(1), config=1, key=2, args=3).item() == 4


def test_an_error_costs_only_its_config():
    @autotune(blocks(0, 1, 2), do_bench=InOrder(step=1))
    def kernel(x, BLOCK):
        return x * (BLOCK // BLOCK)

    kernel(torch.ones(1))
    assert statuses(kernel.report) == {0: "error", 1: "ok", 2: "ok"}
    assert "ZeroDivisionError" in kernel.report.trials[0].message
    assert kernel.report.trials[0].us is None


def test_when_no_config_survives_the_reasons_are_grouped_and_nothing_is_cached(cache):
    @autotune(blocks(1, 2, 3, 4), reference=lambda x: x)
    def kernel(x, BLOCK):
        if BLOCK < 4:
            raise MemoryError(f"needs {BLOCK} GiB")
        return x + 1

    with pytest.raises(TuningError) as raised:
        kernel(torch.ones(1))
    assert str(raised.value).count("MemoryError: needs") == 1
    assert "BLOCK=1 and 2 more" in str(raised.value)
    assert "wrong in BLOCK=4" in str(raised.value)
    assert statuses(pickle.loads(pickle.dumps(raised.value)).report) == {1: "error", 2: "error", 3: "error", 4: "wrong"}
    assert not list(cache.rglob("*.json"))


def test_a_lone_config_just_launches_unless_a_check_is_given(cache):
    calls = []

    def kernel(x, BLOCK):
        calls.append(BLOCK)
        return x + 1

    lone = autotune([{"BLOCK": 1}])(kernel)
    lone(torch.ones(1))
    assert (calls, lone.report.source, cache.exists()) == ([1], "fallback", False)
    with pytest.raises(TuningError):
        autotune([{"BLOCK": 1}], reference=lambda x: x)(kernel)(torch.ones(1))


def test_tune_measures_again_touches_nothing_and_moves_warm_calls_to_the_new_winner():
    watch, ran = Stopwatch(), []

    @autotune(TWO, do_bench=watch)
    def kernel(x, times, BLOCK):
        watch.note(times[BLOCK])
        ran.append(BLOCK)
        x += 1

    x = torch.zeros(1)
    kernel(x, {1: 1.0, 2: 2.0})
    kernel(x, {1: 1.0, 2: 2.0})
    assert kernel.tune(x, {1: 2.0, 2: 1.0}).best == {"BLOCK": 2}
    assert x.item() == 2
    kernel(x, {1: 1.0, 2: 2.0})
    assert ran[-1] == 2


def test_clearing_the_cache_or_assigning_configs_takes_effect():
    timer = InOrder()
    kernel = autotune(TWO, do_bench=timer, cache_results=False)(scale)
    kernel(torch.ones(1), 1)
    kernel.cache.clear()
    kernel(torch.ones(1), 1)
    assert timer.calls == 4
    kernel.configs = [{"BLOCK": 4}, {"BLOCK": 8}]
    kernel(torch.ones(1), 1)
    assert kernel.best_config == {"BLOCK": 8}
    kernel.configs.append({"BLOCK": 16})
    kernel(torch.ones(2), 2)
    assert kernel.best_config == {"BLOCK": 16}


def test_meta_tensors_get_a_fallback_that_is_not_remembered(logged, cache):
    kernel = autotune(TWO, do_bench=InOrder())(scale)
    for _ in range(2):
        assert kernel(torch.ones(4, device="meta"), 4).is_meta
    assert (kernel.report.source, len(logged()), cache.exists()) == ("fallback", 1, False)
    kernel(torch.ones(4), 4)
    assert (kernel.report.source, kernel.report.best) == ("tuned", {"BLOCK": 2})


def test_configs_changed_before_the_first_call_are_the_ones_used():
    configs, hooked = blocks(1, 2), []
    kernel = autotune(configs, do_bench=InOrder(), check=False)(lambda BLOCK: BLOCK)
    configs[1].kwargs["BLOCK"], configs[1].pre_hook = 8, hooked.append
    assert (kernel(), hooked[-1]) == (8, {"BLOCK": 8})
