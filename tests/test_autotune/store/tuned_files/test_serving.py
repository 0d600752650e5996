import csv
import json
import shutil

import pytest
import torch

from autotune import Space, TuningError, autotune, mode
from autotune.cli import main
from tests.support import Stopwatch, blocks

BLOCKS = [1, 2, 4]


def kernel_with(configs=None, **options):
    watch = Stopwatch()

    def double(x, n, BLOCK, scale=1.0):
        watch.note(abs(BLOCK - 2) + 1)
        return 2 * x

    options = {"key": ["n"], "reference": lambda x: 2 * x, "do_bench": watch, **options}
    return autotune(configs or Space(BLOCK=BLOCKS), **options)(double), watch


def chosen(n=8, **options):
    """The BLOCK that a new kernel takes, or None if it had to measure."""
    kernel, watch = kernel_with(**options)
    assert kernel(torch.ones(2), n).tolist() == [2, 2]
    return None if watch.timed else kernel.report.best["BLOCK"]


@pytest.fixture
def ship(tmp_path, cache, monkeypatch):
    """Tunes, exports, empties the cache, and serves the file with some of its cells changed."""

    def ship(name="tuned.csv", options=None, **cells):
        monkeypatch.delenv("AUTOTUNE_CONFIGS", raising=False)
        chosen(**options or {})
        path = tmp_path / name
        assert main(["export", str(path)]) == 0
        shutil.rmtree(cache)
        if cells:
            [row] = csv.DictReader(path.read_text().splitlines())
            with path.open("w") as file:
                csv.writer(file).writerows(zip(*(row | cells).items(), strict=True))
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(path))
        return path

    return ship


@pytest.mark.parametrize("name", ["tuned.csv", "tuned.tsv", "tuned.json"])
def test_each_format_is_served_with_no_measuring_and_no_writing(ship, name, cache, logged):
    path = ship(name)
    with mode("strict"):
        assert chosen() == 2
    assert not cache.exists() and not logged()
    assert f"{path}, line 2 (AUTOTUNE_CONFIGS)" in logged("INFO")[-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"BLOCK": "4", "config_id": "0"}, 4),
        ({"BLOCK": "4.0", "config_id": "99"}, 4),
        ({"BLOCK": "", "config_id": "0"}, 1),
        ({"BLOCK": "", "config_id": "2"}, 4),
        ({"BLOCK": "1", "us": ""}, 1),
        ({"us": "12,5", "signature": '{"n": 8.0, "x.dtype": "float32"}'}, 2),
    ],
)
def test_parameters_decide_and_config_id_stands_in_for_them(ship, cells, expected):
    ship(**cells)
    assert chosen() == expected


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"BLOCK": "", "config_id": "3"}, "config_id 3 is out of range: there are 3 configs"),
        ({"BLOCK": "", "config_id": "-1"}, "out of range"),
        ({"BLOCK": "", "config_id": "1.5"}, "not a whole number"),
        ({"BLOCK": ""}, "neither parameters nor a config_id"),
        ({"BLOCK": "3"}, "BLOCK=3 is not among the configs"),
        ({"gone": "1", "parameters": '["BLOCK","gone"]'}, "not among the configs"),
        ({"us": "inf"}, "not that of a config that worked"),
        ({"us": "-1"}, "not that of a config that worked"),
        ({"code": "other"}, "the code of double has changed"),
        ({"compiler": "torch 1.0"}, "it was tuned with torch 1.0"),
        ({"checked": "none"}, "not checked as the decorator now asks"),
        ({"check": "consensus", "checked": "consensus"}, "not checked as the decorator now asks"),
        ({"status": "wrong"}, "not that of a config that worked"),
        ({"device": "another"}, "it is for another"),
        ({"num_cu": "999"}, "999 CUs), and this is"),
        ({"arch": "sm_90a"}, "sm_90a"),
        ({"format": "2"}, "it has format 2"),
        ({"signature": "{"}, "its signature is not a JSON object"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_file_line_and_reason(ship, logged, cells, reason):
    path = ship(**cells)
    assert chosen() is None
    [warning] = logged()
    assert warning.startswith(f"{path}, line 2 is skipped") and reason in warning


@pytest.mark.parametrize("name", ["cached", "strict"])
@pytest.mark.parametrize("options", [{}, {"reference": None}])
def test_a_mode_that_never_measures_serves_an_unchecked_row_with_one_warning(ship, logged, name, options):
    path = ship(options=options, checked="none", BLOCK=4)
    with mode(name):
        assert chosen(**options) == chosen(**options) == 4
    [warning] = logged()
    assert warning.startswith("double") and "unchecked" in warning and f"{path}, line 2" in warning


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tune", {"reference": None}),
        ("strict", {"reference": None, "check": False}),
        ("strict", {"configs": Space(BLOCK=BLOCKS).where(lambda BLOCK: BLOCK == 2)}),
    ],
)
def test_an_unchecked_row_costs_no_warning_when_tuning_or_with_no_check_or_no_choice(ship, logged, name, options):
    ship(options=options, checked="none")
    before = logged()
    with mode(name):
        assert chosen(**options) == 2
    assert logged() == before


def test_an_unchecked_row_is_not_served_under_another_check_nor_before_a_checked_row(ship, monkeypatch):
    paths = ship("checked.csv", BLOCK=1, us=9), ship(checked="none", BLOCK=4, us=1)
    with mode("strict"):
        with pytest.raises(TuningError):
            chosen(rtol=0.5)
        monkeypatch.setenv("AUTOTUNE_CONFIGS", ":".join(map(str, paths)))
        assert chosen() == 1


def test_rows_for_other_devices_are_passed_over_in_silence_beside_one_for_this(ship, logged, monkeypatch):
    paths = ship("other.csv", device="another", BLOCK=4, us=1), ship()
    monkeypatch.setenv("AUTOTUNE_CONFIGS", ":".join(map(str, paths)))
    assert chosen() == 2 and not logged()


def test_a_winner_that_where_forbids_is_not_served(ship, logged):
    ship()
    assert chosen(configs=Space(BLOCK=BLOCKS).where(lambda BLOCK, n: n // BLOCK != 4)) is None
    assert "allowed for this call" in logged()[0]


def test_a_row_is_served_under_another_timer(ship):
    ship()
    with mode("strict"):
        assert chosen(do_bench=None, iters=3) == 2


def test_on_a_clash_the_lowest_time_wins_and_files_come_before_the_cache(ship, monkeypatch):
    paths = [ship(f"{block}.csv", BLOCK=block, us=us) for block, us in [(2, 9), (4, 7), (1, 8)]]
    monkeypatch.delenv("AUTOTUNE_CONFIGS")
    chosen()
    monkeypatch.setenv("AUTOTUNE_CONFIGS", ":".join(map(str, paths)))
    assert chosen() == 4


def test_listed_configs_with_hooks_and_differing_parameters_are_served(ship):
    options = {"configs": [{"BLOCK": 1}, *blocks(2, pre_hook=print), {"BLOCK": 4, "scale": 1.0}]}
    ship(options=options)
    assert chosen(**options) == 2
    ship(options=options, BLOCK="4", scale="1", pre_hook="")
    assert chosen(**options) == 4


def test_other_signatures_take_the_nearest_row_or_name_it(ship):
    ship(BLOCK="4")
    with mode("cached"):
        assert chosen(n=9) == 4
    with mode("strict"), pytest.raises(TuningError, match=r"nearest entry is for another signature.*n=8"):
        chosen(n=9)


@pytest.mark.parametrize("content", [None, "M,N\n1,2\n", "[{]", '{"1": {}}'])
def test_a_file_that_is_not_a_tuned_file_costs_one_warning(ship, tmp_path, monkeypatch, logged, content):
    good = ship()
    if content is not None:
        (tmp_path / "bad").write_text(content)
    monkeypatch.setenv("AUTOTUNE_CONFIGS", f"{tmp_path / 'bad'}:{good}")
    assert chosen() == chosen() == 2
    [warning] = logged()
    assert str(tmp_path / "bad") in warning


def test_a_file_saved_again_by_a_spreadsheet_is_served(ship):
    path = ship()
    header, row = csv.reader(path.read_text().splitlines())
    with path.open("w", encoding="utf-16", newline="") as file:
        lines = [["Tuned in May"], [], [name.upper() for name in header[::-1]], row[::-1]]
        csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL).writerows(lines)
    assert chosen() == 2


@pytest.mark.standin
def test_a_triton_kernel_is_served_and_its_row_has_the_detailed_architecture(cuda, tmp_path, cache, monkeypatch):
    from benchmarks.subjects import add_arguments, add_kernel, one_launch

    def launch():
        kernel = autotune(blocks(128, 256), do_bench=one_launch)(add_kernel())
        kernel[(1,)](*add_arguments("cpu"))
        return kernel.report

    tuned = launch()
    main(["export", str(tmp_path / "tuned.json")])
    [row] = json.loads((tmp_path / "tuned.json").read_text())
    assert (row["arch"], row["num_cu"], len(row["revision"])) == ("sm_90a", 132, 16)
    shutil.rmtree(cache)
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.json"))
    with mode("strict"):
        assert launch().best == tuned.best
