import pytest

from autotune.store.query import Filter, survey
from tests.test_autotune.store.stored import key, store, trial


def stale(root):
    return [each.path for each in survey(root) if each.stale]


def test_an_entry_is_stale_once_newer_code_has_a_winner_for_its_signature(cache):
    replaced = store(cache, days_old=2)
    store(cache, signature={"n": 16}, days_old=2)
    store(cache, code="v2", days_old=1)
    assert stale(cache) == [replaced]


@pytest.mark.parametrize(
    "newer",
    [
        {"device": "A100"},
        {"compiler": "triton 3.10"},
        {"kernel": "mul"},
        {"signature": {"n": 16}},
        {"trials": [trial(status="fault", BLOCK=1)]},
        {"days_old": 400 - 0.9 / 24},
    ],
    ids=["device", "compiler", "kernel", "signature", "no winner", "same hour"],
)
def test_age_alone_or_another_machines_entry_makes_nothing_stale(cache, newer):
    store(cache, days_old=400)
    store(cache, code="v2", **newer)
    assert stale(cache) == []


def test_code_that_somebody_still_tunes_is_not_stale(cache):
    store(cache, days_old=3)
    store(cache, code="v2", days_old=2)
    store(cache, signature={"n": 16}, days_old=1)
    assert stale(cache) == []


def test_signatures_are_in_the_order_of_their_values_whatever_their_types(cache):
    values = [8, 16, 100, [2, 8], [2, 16], None, "fast"]
    for value in reversed(values):
        store(cache, signature={"n": value})
    assert [each.entry.key.signature["n"] for each in survey(cache)] == values


@pytest.mark.parametrize(
    ("wanted", "admitted"),
    [
        (Filter(), True),
        (Filter(kernel="add", device="a100", compiler="triton 3.10"), True),
        (Filter(device="(sm_80,"), True),
        (Filter(kernel="ad"), False),
        (Filter(device="A10"), False),
        (Filter(device=".*"), False),
        (Filter(compiler="triton 3.1"), False),
        (Filter(ids=("x",)), False),
    ],
)
def test_filters_match_whole_words(wanted, admitted):
    assert wanted.admits(key(device="NVIDIA A100-SXM4 (sm_80, 108 CUs)", compiler="triton 3.10.0+ab")) is admitted
