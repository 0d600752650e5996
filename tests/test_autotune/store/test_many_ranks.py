import collections
import errno
import json
import pathlib

import pytest
import torch

from autotune import Space, autotune, mode
from autotune.store import query

RANKS = """
    import json, os, random, signal, sys, time, torch
    from autotune import Space, autotune
    from autotune.tuning import tuner

    tuner._MANY_TUNINGS = SIGNATURES + 1  # Else a rank that gets ahead of the others would suggest buckets.

    def noise(call, quantiles):
        return random.random()  # Two ranks that tuned one signature would disagree.

    @autotune(Space(BLOCK=[1, 2, 3, 4]), key=["n"], do_bench=noise, check=False, workers=1)
    def fill(out, n, BLOCK):
        out.fill_(n)

    def start(rank):
        if (pid := os.fork()) == 0:
            random.seed(rank)
            with open(f"rank-{rank}", "a", buffering=1) as results:
                for n in random.sample(range(SIGNATURES), SIGNATURES):
                    fill(torch.zeros(1), n)
                    print(json.dumps([n, fill.best_config["BLOCK"], fill.report.source]), file=results)
            os._exit(0)
        return pid

    torch.set_num_threads(1)
    ranks, chance = [start(rank) for rank in range(RANKS)], random.Random(0)
    for kill in range(KILLS):
        time.sleep(chance.uniform(0.01, 0.1))
        os.kill(ranks[victim := chance.randrange(RANKS)], signal.SIGKILL)
        os.waitpid(ranks[victim], 0)
        ranks[victim] = start(RANKS + kill)
    assert [os.waitpid(pid, 0)[1] for pid in ranks] == [0] * RANKS
"""


def launches(python, folder, ranks, signatures, kills):
    assert python(f"    RANKS, SIGNATURES, KILLS = {ranks}, {signatures}, {kills}{RANKS}") == ""
    return [json.loads(line) for path in folder.glob("rank-*") for line in path.read_text().splitlines()]


def test_eight_ranks_tune_each_signature_once_and_launch_its_winner(python, tmp_path):
    seen = launches(python, tmp_path, 8, 10, 0)
    assert len({(n, block) for n, block, _ in seen}) == 10
    assert collections.Counter(source for *_, source in seen) == {"tuned": 10, "cache": 70}


def test_sixteen_ranks_that_are_killed_at_random_lose_nothing_and_never_disagree(python, tmp_path, cache):
    seen = launches(python, tmp_path, 16, 200, 12)
    entries = [entry for _, entry in query.entries(cache)]
    assert len(entries) == len(list(cache.rglob("*.json"))) == 200
    assert all([record.status for record in entry.records] == ["ok"] * 4 for entry in entries)
    stored = {(e.key.signature["n"], r.config["BLOCK"]) for e in entries for r in e.records if r.id == e.winner}
    assert {(n, block) for n, block, _ in seen} == stored


def kernel():
    @autotune(Space(BLOCK=[1, 2]), key=["n"], strategy="model")
    def fill(out, n, BLOCK):
        out.fill_(n)

    return fill


@pytest.mark.parametrize("number", [errno.ESTALE, errno.ENOENT])
@pytest.mark.parametrize(("name", "source"), [("tune", "tuned"), ("cached", "fallback")])
def test_a_file_that_goes_stale_or_vanishes_is_a_miss(monkeypatch, number, name, source):
    for n in 1, 2:
        kernel()(torch.zeros(1), n)
    real_open = pathlib.Path.open

    def stale(path, *args, **kwargs):
        if path.suffix == ".json":
            raise OSError(number, "gone")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(pathlib.Path, "open", stale)
    with mode(name):
        (fill := kernel())(out := torch.zeros(1), 2)
    assert (out.item(), fill.report.source) == (2, source)


def test_a_copied_cache_is_served_with_no_measuring_and_no_writes(cache, tmp_path, monkeypatch):
    kernel()(torch.zeros(1), 1)
    image = cache.rename(tmp_path / "image")
    for lock in image.rglob("*.lock"):
        lock.unlink()
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(image))
    before = {path: path.stat().st_mtime_ns for path in [image, *image.rglob("*")]}
    (fill := kernel())(torch.zeros(1), 1)
    assert fill.report.source == "cache"
    assert {path: path.stat().st_mtime_ns for path in [image, *image.rglob("*")]} == before
