"""The times that a tuned file carries, and `--max-configs`."""

import csv
import json
from pathlib import Path

import pytest

from autotune import Space, TuningError, autotune, mode
from autotune.cli import main
from autotune.prediction.subset import best_subsets
from autotune.store.tuned_files import export, index
from autotune.tuning.policy import supervising
from tests.support import Stopwatch

WATCH = Stopwatch()
MS = {
    1: {"small": 1.0, "middle": 1.25, "large": 4.0},
    2: {"small": 1.0, "middle": 1.25, "large": 4.0},
    8: {"small": 2.0, "middle": 1.0, "large": 1.1},
    64: {"small": 4.0, "middle": 1.25, "large": 1.0},
    128: {"small": 4.0, "middle": 1.25, "large": 1.0},
}


def kernel(where=lambda: True, **options):
    space = Space(tile=["small", "middle", "large"]).where(where)

    @autotune(space, key=["n"], do_bench=WATCH, check=False, **options)
    def pick(n, tile):
        WATCH.note(MS.get(n, MS[8])[tile])
        return tile

    return pick


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def ship(*flags, name="tuned.csv"):
        assert main(["export", str(tmp_path / name), *flags]) == 0
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / name))
        return tmp_path / name

    list(map(kernel(), MS))
    return ship


def times_in(path, monkeypatch, name="pick"):
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(path))
    times = (placed.times for placed in index.working_rows(name))
    return [list(zip((config.encoded for config in each.configs), each.outcomes, strict=True)) for each in times]


def test_format_1_of_the_times_is_still_read(monkeypatch):
    assert times_in(Path(__file__).with_name("samples") / "times-1.csv", monkeypatch, "matmul") == [
        [({"BLOCK": 64}, 12.5), ({"BLOCK": 32}, 14), ({"BLOCK": 16, "split": 2}, "wrong")]
    ]


@pytest.mark.parametrize("name", ["tuned.csv", "tuned.tsv", "tuned.json"])
def test_every_format_carries_the_times(ship, monkeypatch, name):
    expected = [({"tile": "middle"}, 1000), ({"tile": "large"}, 1100), ({"tile": "small"}, 2000)]
    assert times_in(ship(name=name), monkeypatch)[2] == expected


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        (None, None),
        ("text", "not a JSON object"),
        ({"format": 2}, "it has format 2"),
        ({"format": 1}, "no list of tables"),
        ({"format": 1, "tables": [[]]}, "names of its parameters"),
        ({"format": 1, "tables": [[["tile"], ["small", -1]]]}, "a time or a status"),
        ({"format": 1, "tables": [[["tile"], [1]]]}, "a value for each parameter"),
    ],
)
def test_rows_with_no_readable_times_serve_and_predict_by_their_winners(ship, logged, cell, why):
    path = ship(name="tuned.json")
    path.write_text(json.dumps([row | {"trial.times": cell} for row in json.loads(path.read_text())]))
    with mode("cached"):
        assert list(map(kernel(cache_results=False), [8, 100])) == ["middle", "large"]
    assert [why in warning for warning in logged() if "trial.times" in warning] == [True] * bool(why)


def test_appending_adds_the_times_to_rows_that_have_none(ship):
    path = ship(name="tuned.json")
    rows = json.loads(path.read_text())
    path.write_text(json.dumps([row | {"trial.times": None} for row in rows]))
    assert json.loads(ship("--append", name="tuned.json").read_text()) == rows


def test_max_configs_prints_the_losses_and_serves_no_other_config(ship, capsys):
    path = ship("--max-configs", "2")
    table = [line.split() for line in capsys.readouterr().out.splitlines()[2:4]]
    assert table == [["1", "16.0%", "20.0%", "0"], ["2", "1.8%", "9.1%", "0"]]
    assert [row["tile"] for row in csv.DictReader(path.read_text().splitlines())] == ["small"] * 2 + ["large"] * 3
    assert kernel()(9) == "middle"  # The cache now has a winner that the file does not keep.
    with mode("cached"):
        assert set(map(kernel(), range(1, 20))) == {"small", "large"}
        assert kernel(lambda tile: tile == "middle")(10) == "middle"
    with mode("strict"):
        assert kernel()(9) == "large"


def test_a_signature_that_no_kept_config_serves_gets_no_row(ship, logged):
    kernel(lambda tile: tile != "small")(10)
    with supervising():  # So that even an only config gets a trial.
        kernel(lambda tile: tile == "small")(9)
    assert len(ship("--max-configs", "1").read_text().splitlines()) == 1 + 6
    assert "no row is written for 1 signature" in logged()[0]
    with mode("strict"), pytest.raises(TuningError, match="--max-configs"):
        kernel()(9)


def test_a_bug_at_a_signature_with_no_row_still_comes_last(tmp_path, monkeypatch):
    def make(**options):
        legal = Space(tile=["fast", "slow", "rare"]).where(lambda n, tile: tile != ("slow" if n == 9 else "rare"))

        @autotune(legal, key=["n"], do_bench=WATCH, reference=lambda: 1.0, **options)
        def pick(n, tile):
            WATCH.note({"fast": 1, "slow": 1.5, "rare": 3}[tile])
            return float(n != 9 or tile != "fast")

        return pick

    list(map(make(), [1, 2, 9]))
    main(["export", str(path := tmp_path / "tuned.json"), "--max-configs", "1"])
    rows = json.loads(path.read_text())
    assert [row["trial.times"].get("elsewhere") for row in rows] == [[[["tile"], ["fast", "wrong"]]], None]
    path.write_text(json.dumps([row | {"tile": "fast"} for row in rows]))
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(path))
    with mode("cached"):
        (served := make(cache_results=False))(5)
    assert served.report.best == {"tile": "slow"}


def test_weights_decide_what_is_kept_and_more_configs_than_help_are_not(ship):
    entries = export.winners("pick")
    heavy = {entry.key.id: 1000 for entry in entries if entry.key.signature["n"] == 1}
    assert ["small" in id for id in next(best_subsets(entries, 1, heavy)).ids] == [True]
    assert [len(subset.ids) for subset in best_subsets(entries, 9)] == [1, 2, 3]
    with pytest.raises(ValueError, match="not negative"):
        next(best_subsets(entries, 1, dict.fromkeys(heavy, -1)))


def test_bad_uses_of_max_configs_name_their_cause(ship, cache, capsys):
    path = ship()
    with pytest.raises(SystemExit):
        main(["export", str(path), "--max-configs", "0"])
    assert main(["export", str(path), "--max-configs", "2", "--format", "vllm"]) == 2
    next(cache.rglob("*.json")).unlink()
    assert main(["export", str(path), "--max-configs", "2", "--append"]) == 2
    errors = capsys.readouterr().err
    assert "at least 1" in errors and "--format vllm" in errors and "cannot replace from the cache" in errors
