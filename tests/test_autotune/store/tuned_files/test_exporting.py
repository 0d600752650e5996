import shutil

import pytest
import torch

from autotune import Space, autotune
from autotune.cli import main
from autotune.store.tuned_files import formats
from tests.support import InOrder


def first(x, n, A):
    return x + 1


def second(x, n, B):
    return x + 2


def tune(fn, name, *sizes, step=-1):
    kernel = autotune(Space(**{name: [1, 2]}), key=["n"], do_bench=InOrder(step))(fn)
    for n in sizes:
        kernel(torch.ones(2), n)


def exported(path, *options):
    assert main(["export", str(path), *options]) == 0
    contents = formats.parse(path, path.read_text())
    assert not contents.unreadable
    return [(row["kernel"], row["n"], row.get("A"), row.get("B")) for _, row in contents.rows]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json"])
def test_append_merges_under_one_header_with_no_repeats(tmp_path, cache, suffix):
    path = tmp_path / f"tuned{suffix}"
    tune(first, "A", 100, 20)
    assert exported(path) == [("first", 20, 2, None), ("first", 100, 2, None)]
    shutil.rmtree(cache)
    tune(first, "A", 100, step=1)
    tune(second, "B", 3)
    merged = [("first", 20, 2, None), ("first", 100, 1, None), ("second", 3, None, 2)]
    assert exported(path, "--append") == exported(path, "--append") == merged
    assert exported(path, "--kernel", "second") == merged[2:]


def test_one_warning_counts_and_names_the_unchecked_winners(tmp_path, logged):
    tune(first, "A", 1)
    exported(tmp_path / "tuned.csv")
    assert not logged()
    for fn, name, sizes in (first, "A", [2]), (second, "B", range(12)):
        kernel = autotune(Space(**{name: [1, 2]}), key=["n"], do_bench=InOrder(), check=False)(fn)
        for n in sizes:
            kernel(torch.ones(2), n)
    assert len(exported(tmp_path / "tuned.csv")) == 14
    [warning] = logged()
    assert "13 unchecked winners" in warning and "second for 2 more signatures" in warning
    assert warning.count("first for") == 1 and "first for (x.dtype=float32, n=2)" in warning


def test_an_empty_cache_does_not_empty_the_file(tmp_path, cache, capsys):
    tune(first, "A", 1)
    before = exported(tmp_path / "tuned.csv")
    shutil.rmtree(cache)
    assert exported(tmp_path / "tuned.csv") == before and "no winners" in capsys.readouterr().err


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    tune(first, "A", 1)
    (tmp_path / "real.csv").touch(0o640)
    (tmp_path / "link.csv").symlink_to("real.csv")
    assert exported(tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.xlsx", "must end in .csv or .tsv or .json"),
        ("out.csv --kernel frist", "Did you mean 'first'?"),
        ("mine.csv", "will not write over mine.csv"),
        ("mine.csv --append", "will not write over mine.csv"),
        ("mine.csv --format vllm", "name a .json file or a folder"),
        ("out.json --format vlm", "Did you mean 'vllm'?"),
        ("out.json --format vllm", "no results for fused_moe"),
    ],
)
def test_bad_usage_exits_with_2_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    tune(first, "A", 1)
    (tmp_path / "mine.csv").write_text("a,b\n")
    assert main(["export", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "mine.csv").read_text() == "a,b\n" and not list(tmp_path.glob("out*"))
