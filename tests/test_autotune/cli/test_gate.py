"""`autotune diff`, `run --verify`, and the rows that a plain run finds slower."""

import textwrap

import pytest
import torch

from autotune import Space, autotune
from autotune.cli import main


def exported(path, times, monkeypatch):
    """A tuned file with a row for each n, whose configs take these times."""
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", f"{path}.cache")
    latest = []

    def scale(x, n, BLOCK):
        latest[:] = [times[n][BLOCK]]
        return 2 * x

    kernel = autotune(Space(BLOCK=[0, 1]), ["n"], do_bench=lambda call, quantiles: call() is None or latest[0])(scale)
    for n in times:
        kernel(torch.randn(4), n)
    main(["export", str(path)])
    return str(path)


def test_diff_sorts_the_rows_and_fails_only_past_the_threshold(tmp_path, monkeypatch, capsys):
    old = exported(
        tmp_path / "old.csv", {1: (1, 2), 2: (1, 2), 3: (4, 5), 4: (1, 2), 5: (1, 2), 7: (1, 2)}, monkeypatch
    )
    new = exported(
        tmp_path / "new.json", {1: (1.05, 2), 2: (2, 3), 3: (1, 5), 4: (2, 1), 6: (1, 2), 7: (1, 2)}, monkeypatch
    )
    capsys.readouterr()
    assert main(["diff", old, new]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Slower:" and "n=2" in lines[1] and "1 ms -> 2 ms (+100.0%)" in lines[1]
    assert lines[-2] == "7 rows: 1 slower, 1 faster, 1 another config, 1 added, 1 gone, 2 same."
    assert lines[-1].endswith(f"{(1.05 * 2 / 4) ** (1 / 5):.3f}")
    assert main(["diff", old, new, "--threshold", "100"]) == main(["diff", old, old]) == 0


@pytest.mark.parametrize("content", [None, "", "hello\n"])
def test_a_file_that_is_missing_or_unreadable_is_bad_input(tmp_path, monkeypatch, content):
    good, bad = exported(tmp_path / "good.csv", {1: (1, 2)}, monkeypatch), tmp_path / "bad.csv"
    if content is not None:
        bad.write_text(content)
    (tmp_path / "shapes.csv").write_text("M,N,K\n8,8,8\n")
    assert main(["diff", good, str(bad)]) == main(["diff", str(bad), good]) == 2
    assert main(["run", "cpu_gemm", "-i", str(tmp_path / "shapes.csv"), "-o", str(bad), "--verify"]) == 2


def test_a_time_that_is_not_one_does_not_pass_for_a_row_that_is_gone(tmp_path, monkeypatch, capsys):
    good, bad = exported(tmp_path / "good.csv", {1: (1, 2)}, monkeypatch), tmp_path / "bad.csv"
    bad.write_text((tmp_path / "good.csv").read_text().replace(",1000.0,", ",n/a,", 1).replace(",1000,", ",n/a,", 1))
    assert main(["diff", good, str(bad)]) == 2 and "line 2: us is 'n/a'" in capsys.readouterr().err


OP = """
    import os, torch
    from autotune import Space, autotune
    from autotune.batch import Op

    def timer(call, quantiles):
        call()
        return float(os.environ["LATEST"])

    @autotune(Space(BLOCK=[3, 1, 2]), ["n"], do_bench=timer, reference=lambda x: 2 * x)
    def scale(x, n, BLOCK):
        os.environ["LATEST"] = str(BLOCK * (2 if os.environ.get("SLOW") == str(n) else 1))
        return x * (3 if os.environ.get("WRONG") == str(n) and BLOCK == 1 else 2)

    class Scale(Op):
        columns, kernels, devices = ("n",), (scale,), ("cpu",)

        def run(self, shape, device):
            scale(torch.randn(4), shape.n)
"""


def test_verify_writes_nothing_and_names_each_row_that_fails(tmp_path, monkeypatch, capsys, cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.py").write_text(textwrap.dedent(OP))
    (tmp_path / "shapes.csv").write_text("n\n1\n2\n3\n")
    run = ["run", "op.py:Scale", "-i", "shapes.csv", "-o", "tuned.csv"]
    assert main(run) == 0
    files = lambda: {path: path.read_bytes() for path in [tmp_path / "tuned.csv", *cache.rglob("*.*")]}
    before = files()
    monkeypatch.setenv("SLOW", "2")
    monkeypatch.setenv("WRONG", "3")
    (tmp_path / "shapes.csv").write_text("n\n1\n2\n3\n4\n")
    capsys.readouterr()
    assert main([*run, "--verify"]) == 1 and files() == before
    missing, wrong, slow, *_, verdict = [
        line for line in capsys.readouterr().out.splitlines() if line[:2] in ("n=", "Sh")
    ]
    assert missing == "n=4: scale: there is no row for it" and wrong.startswith("n=3: scale: BLOCK=1 is wrong")
    assert (
        slow == "n=2: scale: BLOCK=1 is 100% slower: 1 ms then, 2 ms now" and verdict == "Shapes: 1 verified, 3 failed."
    )

    (tmp_path / "shapes.csv").write_text("n\n2\n")
    assert main([*run, "--verify", "--threshold", "150"]) == 0
    (tmp_path / "op.py").write_text(textwrap.dedent(OP).replace("x * (3", "1 * x * (3"))
    assert main([*run, "--verify", "--threshold", "150"]) == 1
    assert "it would not be served: it is stale: the code of scale has changed, in scale()" in capsys.readouterr().out
    assert main(run) == 0 and "Rows that got slower:\n  scale(x.dtype=float32, n=2)" in capsys.readouterr().out
