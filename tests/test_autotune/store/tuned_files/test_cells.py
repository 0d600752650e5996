"""A parameter's cell is read as people and programs spell it, and is never guessed."""

import csv
import json
import shutil
import unicodedata

import pytest
import torch

from autotune import Space, TuningError, autotune, mode
from autotune.cli import main
from tests.support import InOrder

APART = unicodedata.normalize("NFD", "café")


def café(x, n, größe):
    return x + 1


def served(configs, n=8, name="strict"):
    kernel = autotune(configs, key=["n"], do_bench=InOrder(1))(café)
    with mode(name):
        kernel(torch.ones(2), n)
    return kernel.report.best["größe"]


@pytest.fixture
def ship(tmp_path, cache, monkeypatch):
    """Exports the first config as the winner, and serves the file with its parameter's cell changed."""

    def ship(configs, cell, separator=",", **others):
        served(configs, name="tune")
        path = tmp_path / ("tuned.csv" if separator else "tuned.json")
        assert main(["export", str(path)]) == 0
        shutil.rmtree(cache)
        with path.open("r+", encoding="utf-8") as file:
            [row] = csv.DictReader(file) if separator else json.load(file)
            row |= {"größe": cell, **others}
            file.seek(0), file.truncate()
            if separator:
                csv.writer(file, delimiter=separator).writerows(zip(*row.items(), strict=True))
            else:
                json.dump([row], file, ensure_ascii=False)
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(path))
        return path

    return ship


SPELLINGS = [
    *((0.5, cell, ";") for cell in ("0,5", ",5", ".5", "+0,50", "5,00E-01")),
    *((4096, cell, ",") for cell in ("4,096", "4,096.00", "4 096", "4\u202f096", "4'096", "4_096", "\uff14096")),
    *((4096, cell, ";") for cell in ("4.096", "4096,0", "4.096,00")),
    *((value, json.dumps(value), None) for value in (4096, 0.5, True, [16, 32])),
    (1 << 17, "1,31,072", "\t"),
    (-2, "\N{MINUS SIGN}2", ","),
    ((16, 0.5), ["16", "0,5"], None),
    ("64", "64", ","),
    ("64", 64, None),
    ("café", APART, ","),
    (APART, "café", None),
    ("row", "ROW", ","),
]


@pytest.mark.parametrize(("value", "cell", "separator"), SPELLINGS)
def test_a_cell_is_read_for_its_own_signature(ship, logged, value, cell, separator):
    ship(configs := Space(größe=[7, value]), cell, separator)
    assert repr(served(configs)) == repr(served(list(configs))) == repr(value)
    assert not logged()


@pytest.mark.parametrize(("value", "cell", "separator"), [*SPELLINGS[::3], (64, "64.0", ","), (1.0, "1", ",")])
def test_a_cell_is_read_for_a_neighbour(ship, value, cell, separator):
    ship(configs := Space(größe=[7, value]), cell, separator)
    assert repr(served(configs, 9, "cached")) == repr(served(list(configs), 9, "cached")) == repr(value)


@pytest.mark.parametrize(
    ("values", "cell", "separator"),
    [
        ([1.024, 1024], "1,024", ","),
        ([1, 1000], "1.000", ";"),
        (["1.1", "1.10"], "1.1", ","),
        ([64, 64.0], "64", None),
    ],
)
def test_a_cell_that_matches_two_values_is_not_guessed(ship, logged, values, cell, separator):
    space = Space(größe=[7, *values])
    ship(space, cell, separator)
    for configs in space, list(space), space.where(lambda größe: größe is not values[0]):
        with pytest.raises(TuningError):
            served(configs)
        assert served(configs, 9, "cached") == 7
    warning, _miss = logged()
    assert "line " in warning and f"may be {values[0]!r} or {values[1]!r}" in warning


@pytest.mark.parametrize(("cell", "value"), [("0,5", "0,5"), ("0.5", 0.5), (APART, APART), ("café", "café")])
def test_a_cell_that_is_spelled_as_a_declared_value_is_that_value(ship, cell, value):
    ship(configs := Space(größe=[7, 0.5, "0,5", "café", APART]), cell)
    assert served(configs) == value


@pytest.mark.parametrize("cell", ["40,96", "4,0,96", "409⁶", "4096x", "04,096", "-4096", ",", "9" * 5000])
def test_a_cell_that_is_another_number_or_none_is_not_served(ship, logged, cell):
    ship(configs := Space(größe=[7, 4096]), cell)
    with pytest.raises(TuningError):
        served(configs)
    assert "not among the configs" in logged()[0]


def test_a_config_id_that_may_be_two_numbers_is_not_guessed(ship, logged):
    ship(configs := Space(größe=[7, 8]), "", config_id="1,000")
    with pytest.raises(TuningError):
        served(configs)
    assert "not a whole number" in logged()[0]


def test_json_may_have_a_fence_comments_numbers_as_text_and_no_break_spaces(ship, logged):
    signature = {"x.dtype": "float32", "n": ["8", "16"]}
    path = ship(configs := Space(größe=[7, 8]), "8", None, format="1", signature=signature)
    path.write_text("```json\n// From May\n" + path.read_text().replace("torch ", "torch\xa0") + "\n```\n")
    assert served(configs, (8, 16)) == 8 and not logged()
    assert main(["export", str(path), "--append"]) == 0
    assert path.read_text().startswith("// From May\n[")


@pytest.mark.parametrize("separator", [",", None])
def test_a_whole_file_may_have_its_accents_decomposed(ship, separator):
    signature = {"x.dtype": "float32", "n": "é"}
    signature = json.dumps(signature, ensure_ascii=False) if separator else signature
    path = ship(configs := Space(größe=[7, "café"]), "café", separator, signature=signature, us="1 234,5")
    path.write_text(unicodedata.normalize("NFD", path.read_text("utf-8")), "utf-8")
    assert served(configs, "é") == served(configs, "e", "cached") == "café"
