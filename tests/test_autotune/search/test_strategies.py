"""The strategies on made-up spaces, with no device."""

import math
from statistics import mean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import Space
from autotune.core.call import Call
from autotune.core.config_set import ConfigSet
from autotune.core.entry import Entry, Key, Record
from autotune.core.results import Trial, fastest
from autotune.search.basic import Exhaustive, Limited
from autotune.search.bayesian import BayesianSearch
from autotune.search.domain import in_random_order
from autotune.tuning.search_plan import domain_of, hints_for

POWERS = [16, 32, 64, 128, 256, 512]
TILES = Space(rows=POWERS, columns=POWERS, depth=[1, 2, 3, 4, 5, 6], order=["row", "column", "z"], fused=[False, True])


def bowl(config, rows=64):
    """Microseconds, or None for the large tiles, which fail."""
    if config["rows"] * config["columns"] > 128 * 128:
        return None
    distance = (
        abs(math.log2(config["rows"] / rows)) + abs(math.log2(config["columns"] / 128)) + abs(config["depth"] - 4)
    )
    return 10 + 2 * distance + 3 * (config["order"] != "z") + 2 * (not config["fused"])


def make(strategy, configs, seed=0, **options):
    allowed = ConfigSet(configs, {}).allowed(Call((), {}, {}))
    if strategy == "model":
        return BayesianSearch(domain_of(allowed), seed, **options)
    return Exhaustive(
        allowed if strategy == "exhaustive" else in_random_order(domain_of(allowed), seed), lambda _: True
    )


def run(search, us_of, budget=math.inf, width=1, resources=lambda config: {}):
    search, trials = Limited(search, budget, lambda: False), []
    while configs := search.ask(width):
        for config in configs:
            us = us_of(config)
            trials.append(Trial(config=config, status="error" if us is None else "ok", us=us, **resources(config)))
            search.tell(trials[-1])
    return trials


def history(trials):
    return [(trial.config.encoded, trial.us) for trial in trials]


values = st.lists(
    st.sampled_from([0, 1, 2, 3, 64, -1, 0.5, None, "a", "b", (1, 2), (4, 8), (3,)]), min_size=1, max_size=4
)
products = st.dictionaries(st.sampled_from("xyz"), values, min_size=1).map(lambda axes: Space(**axes))


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "model"])
class TestEveryStrategy:
    @settings(max_examples=40)
    @given(products, products, st.booleans(), st.integers(1, 9), st.integers(1, 99))
    def test_it_tries_allowed_configs_only_and_none_twice_up_to_the_budget(
        self, strategy, a, b, as_list, width, budget
    ):
        space = (a + b).where(lambda **config: len(repr(sorted(config.values(), key=repr))) % 4)
        allowed = {config.id: config for config in ConfigSet(space, {}).allowed(Call((), {}, {}))}
        search = make(strategy, list(allowed.values()) if as_list else space)
        tried = [trial.config.id for trial in run(search, lambda config: len(config.id) % 3 or None, budget, width)]
        assert len(tried) == len(set(tried)) == min(budget, len(allowed))
        assert set(tried) <= allowed.keys()

    def test_the_same_seed_and_timings_give_the_same_trials(self, strategy):
        first, again, other = (run(make(strategy, TILES, seed), bowl, 20, width=2) for seed in (1, 1, 2))
        assert first == again
        assert (first == other) == (strategy == "exhaustive")

    def test_it_fills_the_pool(self, strategy):
        search = make(strategy, TILES)
        for _ in range(3):
            configs = search.ask(16)
            assert len(configs) >= 16
            for config in configs:
                search.tell(Trial(config=config, status="ok", us=bowl(config) or 99))

    def test_a_filter_is_applied_only_as_far_as_needed(self, strategy):
        asked = []
        space = Space(**{name: range(10) for name in "abcdef"}).where(lambda a, b: asked.append(a) or a <= b)
        assert len(run(make(strategy, space), lambda config: 1 + sum(config.values()), 15)) == 15
        assert len(asked) < 5000


def test_the_model_finds_the_best_of_1296_in_40_trials_and_learns_where_configs_fail():
    model, chance = ([run(make(name, TILES, seed), bowl, 40) for seed in range(5)] for name in ("model", "random"))
    assert [fastest(trials).us for trials in model] == [10] * 5
    assert mean(fastest(trials).us for trials in chance) > 12
    failures = [sum(trial.us is None for trials in runs for trial in trials[8:]) for runs in (model, chance)]
    assert failures[0] < failures[1]  # Though what fails is otherwise unexplored, and so promising.


MATMULS = Space(m=POWERS, n=POWERS, k=POWERS, stages=range(1, 9), warps=[2, 4, 8, 16, 32])


def matmul(config):
    """Larger tiles are faster until they spill, and half of all configs need too much memory."""
    m, n, k, stages, warps = (config[name] for name in ("m", "n", "k", "stages", "warps"))
    if (m + n) * k * stages > 80_000:
        return None
    return (1 + 64 / m + 64 / n + 8 / k + 1 / stages + warps / 8) * (10 if m * n / warps > 4096 else 1)


def share_failed(runs):
    return mean(trial.us is None for trials in runs for trial in trials)


@pytest.mark.parametrize("width", [1, 8])
def test_the_model_stays_under_a_limit_on_size_and_finds_fast_configs_beside_it(width):
    best = min(filter(None, map(matmul, MATMULS)))
    model, chance = (
        [run(make(name, MATMULS, seed), matmul, 40, width) for seed in range(5)] for name in ("model", "random")
    )
    assert share_failed(model) < 0.3 < 0.4 < share_failed(chance)
    assert mean(best / fastest(trials).us for trials in model) > 0.9


def test_the_model_finds_a_best_that_is_large_at_the_ends_of_the_ranges_and_no_power_of_two():
    space = Space(a=range(16, 241, 16), b=range(16, 241, 16), c=range(1, 7))
    us_of = lambda config: None if config["a"] * config["b"] < 20_000 else 1e6 / math.prod(config.values())
    for seed in range(3):
        assert fastest(run(make("model", space, seed), us_of, 40)).config == {"a": 240, "b": 240, "c": 6}


def test_the_model_gives_no_meaning_to_names():
    renamed = Space(BLOCK_M=POWERS, num_warps=POWERS, num_stages=range(1, 9))
    plain = Space(a=POWERS, b=POWERS, c=range(1, 9))
    us_of = lambda config: None if math.prod(config.values()) > 50_000 else 1 + 1 / sum(config.values())
    first, second = ([[*t.config.values()] for t in run(make("model", space), us_of, 20)] for space in (renamed, plain))
    assert first == second


def test_shared_bytes_spare_the_model_configs_that_cannot_fit():
    space = Space(a=POWERS, b=POWERS, c=POWERS, split=POWERS, other=POWERS)
    shared = lambda config: config["a"] * config["b"] * config["c"] // config["split"]
    us_of = lambda config: None if shared(config) > 8192 else 1 + 64 / config["a"] + 64 / config["b"] + 64 / config["c"]
    told, untold = (
        [run(make("model", space, seed), us_of, 30, 2, resources)[8:] for seed in range(6)]
        for resources in (lambda config: {"shared_bytes": shared(config)}, lambda config: {})
    )
    assert share_failed(told) < share_failed(untold) / 2


def test_of_equally_fast_configs_the_model_prefers_those_that_compile_quickly():
    space = Space(rows=POWERS, columns=POWERS, depth=range(1, 7), unroll=[1, 2, 4, 8, 16])
    us_of = lambda c: 9 + abs(math.log2(c["rows"] / 64)) + abs(math.log2(c["columns"] / 128)) + abs(c["depth"] - 4)
    told, untold = (
        [trial for seed in range(8) for trial in run(make("model", space, seed), us_of, 24, 2, resources)[8:]]
        for resources in (lambda config: {"compile_s": config["unroll"]}, lambda config: {})
    )
    assert mean(trial.config["unroll"] for trial in told) < 0.75 * mean(trial.config["unroll"] for trial in untold)
    assert fastest(told).us == 9


@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.booleans())
@pytest.mark.filterwarnings("error")
def test_the_model_accepts_resources_that_are_zero_or_known_for_only_some_trials(rng, any_works):
    resources = lambda config: {"shared_bytes": rng.choice([None, 0, 9, 10**6]), "compile_s": rng.choice([None, 0, 60])}
    trials = run(make("model", TILES), bowl if any_works else lambda config: None, 16, 2, resources)
    assert len({trial.config.id for trial in trials}) == 16


def test_the_model_follows_the_numbers_inside_tuples():
    space = Space(tile=[(rows, columns) for rows in range(1, 31) for columns in range(1, 31)])
    us_of = lambda config: 1 + ((config["tile"][0] - 21) ** 2 + (config["tile"][1] - 11) ** 2) / 100
    assert mean(fastest(run(make("model", space, seed), us_of, 40)).us for seed in range(3)) < 1.03


def test_the_model_does_not_propose_what_is_known_and_builds_on_it():
    earlier = run(make("random", TILES), bowl, 30)
    later = run(make("model", TILES, known=history(earlier)), bowl, 8)
    assert not {trial.config.id for trial in earlier} & {trial.config.id for trial in later}
    assert fastest(later).us < fastest(earlier).us


def test_a_neighbours_trials_lead_to_a_nearby_best_in_a_few():
    hints = [history(run(make("model", TILES), bowl, 40))]
    shifted = lambda config: bowl(config, rows=128)
    assert [fastest(run(make("model", TILES, seed, hints=hints), shifted, 15)).us for seed in range(3)] == [10] * 3


@pytest.mark.parametrize("hints", [[[]], [[({"other": 1}, 1.0)]], [[(next(iter(TILES)), None)]]])
def test_neighbours_with_nothing_to_offer_change_nothing(hints):
    assert run(make("model", TILES, hints=hints), bowl, 12) == run(make("model", TILES), bowl, 12)


def test_neighbours_are_ordered_by_how_alike_their_signature_and_device_are():
    def entry(n, dtype="float16", device="H100"):
        key = Key(kernel="k", code="c", device=device, compiler="t", signature={"x.shape": [n, 8], "x.dtype": dtype})
        record = Record(config={}, status="ok", us=n, spread_us=None, metric=None, message="", check="", checked="none")
        blank = dict.fromkeys(("timer", "space", "declared_count", "declared", "seconds", "winner", "revision"))
        return Entry(key=key, records=(record,), **blank)

    entries = [entry(4096), entry(64, device="A100"), entry(32), entry(65, "float32", "A100"), entry(80)]
    assert [us for ((_, us),) in hints_for(entry(64).key, entries)] == [80, 32, 64, 65, 4096]


@given(products, products, st.integers(2, 5))
def test_remembered_verdicts_change_neither_the_configs_nor_their_random_order(first, second, modulus):
    space = (first + second).where(lambda x=0, y=0, z=0: len(repr((x, y, y, z, z, z))) % modulus)
    config_set, call = ConfigSet(space, {}), Call((), {}, {})
    fresh = list(in_random_order(domain_of(ConfigSet(space, {}).allowed(call)), 0))
    assert list(config_set.allowed(call)) == list(dict.fromkeys(config_set))
    assert list(in_random_order(domain_of(config_set.allowed(call)), 0)) == fresh


def test_verdicts_are_kept_for_each_device_and_spare_the_search_the_rejected_points():
    asked = []
    config_set = ConfigSet(Space(a=range(9), b=range(9)).where(lambda a, b: asked.append(a) or a + b < 2), {})
    for device in "A", "B", "A":
        assert len(list(allowed := config_set.allowed(Call((), {}, {}), device))) == 3
    assert len(asked) == 2 * 81
    assert len(list(domain_of(allowed).shuffled(np.random.default_rng(0)))) == 3
