import math
import random
from statistics import mean

import pytest

from autotune.core.entry import Key, distance
from autotune.core.times import Times, known
from autotune.prediction.predictor import Predictor

TILES = [known({"p": p, "q": q, "flavour": "x"}) for p in (16, 32, 64, 128) for q in (16, 32, 64, 128)]


def key(**signature):
    return Key(kernel="k", code="c", device="d", compiler="c", signature=signature)


def us(shape, config):
    """A device that runs 90 tiles at a time."""
    p, q = config.encoded["p"], config.encoded["q"]
    return math.ceil(math.ceil(shape[0] / p) * math.ceil(shape[1] / q) / 90) * (p + 8) * (q + 8)


def shapes(count, seed):
    rng = random.Random(seed)
    return [[int(2 ** rng.uniform(5, 11)) for _ in range(2)] for _ in range(count)]


def timed(shape, configs=TILES):
    ranked = sorted(configs, key=lambda config: us(shape, config))
    return Times(key(**{"a.shape": shape, "rows": shape[0]}), ranked, [us(shape, config) for config in ranked])


def scores(tuned):
    """The mean share of the best speed: of the predictor, and of the nearest signature's winner."""
    predictor, ours, nearest = Predictor(tuned), [], []
    for new in map(timed, shapes(100, "new")):
        share = dict(zip((config.id for config in new.configs), new.shares(), strict=True))
        ours.append(share[next(predictor.ranked(new.key.signature)).id])
        nearest.append(share[min(tuned, key=lambda times: distance(new.key, times.key)).winner.id])
    return mean(ours), mean(nearest)


def test_waves_are_found_with_no_name_and_no_device():
    ours, nearest = scores([timed(shape) for shape in shapes(60, 0)])
    assert ours > 0.97 and nearest < 0.9


@pytest.mark.parametrize("count", [1, 2, 3])
def test_with_few_signatures_it_does_as_well_as_the_nearest_winner(count):
    ours, nearest = scores([timed(shape) for shape in shapes(count, 1)])
    assert ours >= nearest - 1e-9


def test_signatures_may_have_tried_different_configs():
    rng = random.Random(0)
    ours, nearest = scores([timed(shape, rng.sample(TILES, 6)) for shape in shapes(80, 0)])
    assert ours > nearest + 0.05


def test_the_order_of_the_entries_does_not_matter():
    tuned = [timed(shape) for shape in shapes(20, 0)]
    first, second = Predictor(tuned), Predictor(tuned[::-1])
    for new in map(timed, shapes(20, 1)):
        assert list(first.ranked(new.key.signature)) == list(second.ranked(new.key.signature))


def test_winners_only_ranks_no_other_config():
    tuned = [timed(shape) for shape in shapes(3, 0)]
    ranked = Predictor(tuned, winners_only=True).ranked({"a.shape": [99, 99]})
    assert {config.id for config in ranked} == {times.winner.id for times in tuned}


def test_every_winner_is_ranked_once_however_many_there_are():
    tuned = [Times(key(n=n), [known({"p": n})], [1.0]) for n in range(1, 601)]
    assert sorted(config.encoded["p"] for config in Predictor(tuned).ranked({"n": 7})) == list(range(1, 601))


def test_any_signature_and_any_outcome_can_be_fitted():
    values = [0, -3, 10**400, ">64", "text", None, 0.5, math.nan, True, [], [4, 4], [[1], 2], {"a": 1}]
    configs = [known({"p": [1, 2]}), known({"p": 4, "q": None}), known({})]
    tuned = [Times(key(x=value, n=n), configs, [1.0, 2.0, "error"]) for n, value in enumerate(values)]
    predictor = Predictor([*tuned, Times(key(), configs[:2], [0.0, 1.0]), Times(key(), configs[:1], ["wrong"])])
    for signature in [{}, {"other": 1}, *({"x": value} for value in values)]:
        assert list(predictor.ranked(signature)) == configs[:2]


def test_waves_are_fitted_only_from_eight_signatures_on():
    tuned = [timed(shape) for shape in shapes(8, 0)]
    assert Predictor(tuned)._terms and not Predictor(tuned[:7])._terms
