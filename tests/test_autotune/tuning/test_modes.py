import dataclasses
import threading

import pytest
import torch

from autotune import Space, TuningError, autotune, mode
from autotune.core.entry import dumps, loads
from autotune.tuning.policy import supervising
from tests.support import Stopwatch

WATCH = Stopwatch()


@pytest.fixture(autouse=True)
def watch():
    WATCH.timed.clear()
    return WATCH


def kernel(configs=(1, 4, 16, 64), **options):
    """The best BLOCK is the one nearest n. Each is a new kernel, as in a new process."""

    @autotune(Space(BLOCK=list(configs)), key=["n"], **{"do_bench": WATCH, **options})
    def fill(out, n, BLOCK):
        WATCH.note(abs(BLOCK - n) + 1)
        out.fill_(n)

    return fill


def block(fill, n):
    fill(torch.zeros(4), n)
    return fill.best_config["BLOCK"]


def files(cache):
    return {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")] if path.exists()}


@pytest.fixture(params=["variable", "block"])
def enter(request, monkeypatch):
    """enter(name) sets the mode for the rest of the test."""
    blocks = []

    def by_block(name):
        blocks.append(mode(name))
        blocks[-1].__enter__()

    yield by_block if request.param == "block" else lambda name: monkeypatch.setenv("AUTOTUNE_MODE", f" {name.upper()}")
    for entered in blocks:
        entered.__exit__(None, None, None)


def test_off_launches_the_first_legal_config_whatever_is_stored(enter, watch):
    block(kernel(), 64)
    watch.timed.clear()
    enter("off")

    @autotune(Space(BLOCK=[1, 2, 3, 4]).where(lambda BLOCK: BLOCK > 1), factory=True)
    def factory(BLOCK):
        assert BLOCK != 2
        return lambda: BLOCK

    fill = kernel()
    assert (block(fill, 64), fill.report.source, factory()(), watch.timed) == (1, "fallback", 3, [])


def test_retune_measures_once_for_each_signature(enter, watch):
    block(kernel(), 16)
    enter("retune")
    fill = kernel()
    for _ in range(2):
        assert block(fill, 16) == 16
        fill.cache.clear()
    assert len(watch.timed) == 8


def test_cached_takes_the_nearest_winner_and_neither_measures_nor_writes(enter, watch, cache):
    block(kernel(), 4), block(kernel(), 64)
    watch.timed.clear()
    before = files(cache)
    enter("cached")
    fill = kernel()
    chosen = [(block(fill, n), fill.report.source) for n in (64, 5, 40)]
    assert chosen == [(64, "cache"), (4, "fallback"), (64, "fallback")]
    assert block(kernel(configs=(1, 4, 16)), 40) == 4
    assert fill.tune(torch.zeros(4), 7).source == "fallback"
    assert (watch.timed, files(cache)) == ([], before)


def test_the_nearest_to_the_last_bucket_is_the_one_before_it():
    buckets = {"n": [1, 4, 16, 64]}
    for n in 1, 4, 64, 16:
        block(kernel(buckets=buckets), n)
    with mode("cached"):
        assert block(kernel(buckets=buckets), 1000) == 64


def test_cached_with_nothing_stored_takes_the_first_config_and_makes_no_folder(enter, cache):
    enter("cached")
    assert block(kernel(), 64) == 1 and not cache.exists()


def test_strict_serves_a_winner_even_if_configs_were_added(enter, watch, cache):
    block(kernel(), 50)
    watch.timed.clear()
    before = files(cache)
    enter("strict")
    assert block(kernel(configs=(1, 4, 16, 50, 64)), 50) == 64
    assert (watch.timed, files(cache)) == ([], before)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("code", "other code: the code of fill has changed"),
        ("device", r"another device \(0123, not"),
        ("compiler", "another compiler: it was tuned with 0123, and this is torch"),
    ],
)
def test_a_strict_miss_says_why_the_nearest_entry_does_not_fit(cache, part, words):
    block(kernel(), 16)
    (path,) = cache.rglob("*.json")
    entry = loads(path.read_bytes())
    path.unlink()
    moved = dataclasses.replace(entry, key=dataclasses.replace(entry.key, **{part: "0123"}))
    path.with_name(f"{moved.key.id}.json").write_text(dumps(moved))
    block(kernel(), 17)
    with mode("strict"), pytest.raises(TuningError, match=rf"fill .*n=16.* for {words}"):
        block(kernel(), 16)


@pytest.mark.parametrize(
    ("options", "n", "why"),
    [
        ({}, 17, r"another signature, \(.*n=16"),
        ({"do_bench": None}, 16, "another timer"),
        ({"configs": (2, 3)}, 16, "still declared"),
        ({"reference": lambda n: torch.full((4,), float(n))}, 16, "not checked as the decorator now asks"),
        ({"cache_results": False}, 16, "Nothing is stored"),
    ],
)
def test_a_strict_miss_names_its_cause(options, n, why):
    block(kernel(), 16)
    with mode("strict"), pytest.raises(TuningError, match=why):
        block(kernel(**options), n)


def test_a_block_reaches_warm_calls_and_other_threads_and_ends_cleanly(watch):
    fill, seen = kernel(), []
    assert block(fill, 16) == 16
    with mode("off"):
        thread = threading.Thread(target=lambda: seen.append(block(fill, 16)))
        thread.start()
        thread.join()
        with mode("tune"):
            seen.append(block(fill, 16))
        seen.append(block(fill, 64))
    assert [*seen, block(fill, 16), block(fill, 64)] == [1, 16, 1, 16, 64]
    assert len(watch.timed) == 8


def test_a_misspelt_mode_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'strict'"), mode("stirct"):
        pass
    monkeypatch.setenv("AUTOTUNE_MODE", "cache")
    with pytest.raises(ValueError, match=r"AUTOTUNE_MODE .* 'cached'"):
        block(kernel(), 1)


def test_a_supervisor_changes_options_and_sees_every_outcome(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODE", "off")
    fill, hopeless = kernel(), kernel(manual_check=lambda out, ref: False)
    with supervising(budget=2) as seen:
        block(fill, 1), block(fill, 1)
        with pytest.raises(TuningError):
            block(hopeless, 2)
    assert [(found.key.signature["n"], bool(found.report.best)) for found in seen] == [(1, True), (2, False)]
    assert len(seen[0].entry.records) == 2


def test_the_winner_records_how_far_it_is_from_the_reference():
    fill = kernel(reference=lambda n: torch.full((4,), n * 1.00001))
    block(fill, 16)
    deviations = {trial.config["BLOCK"]: trial.deviation for trial in fill.report.trials}
    assert deviations == {1: None, 4: None, 16: pytest.approx(1e-5, rel=0.05), 64: None}
