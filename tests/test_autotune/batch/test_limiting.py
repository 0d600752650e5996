"""`run --max-configs`."""

import csv
import importlib
import json
import textwrap

import torch

from autotune import mode
from autotune.cli import main

OP = """
    import os, torch
    from autotune import Space, autotune
    from autotune.batch import Op

    def timer(call, quantiles):
        call()
        return float(os.environ["LATEST"])

    @autotune(Space(BLOCK=list(range(1, 13))), ["n"], do_bench=timer, reference=lambda x: 2 * x, strategy="random")
    def scale(x, n, BLOCK):
        os.environ["LATEST"] = str(1 + abs(BLOCK - n))
        return 2 * x

    class Scale(Op):
        columns, kernels, devices = ("n",), (scale,), ("cpu",)

        def run(self, shape, device):
            scale(torch.randn(4), shape.n)
"""
RUN = ["run", "limited_op.py:Scale", "-i", "shapes.csv", "-o", "tuned.csv", "--budget", "3"]


def test_candidates_are_timed_at_every_shape_and_only_the_kept_ones_are_served(tmp_path, monkeypatch, capsys, cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "limited_op.py").write_text(textwrap.dedent(OP))
    (tmp_path / "shapes.csv").write_text("n\n1\n3\n6\n9\n12\n")
    rows = lambda: list(csv.DictReader((tmp_path / "tuned.csv").read_text().splitlines()))

    assert main([*RUN, "--max-configs", "2"]) == 0
    assert "configs  mean loss  worst loss  unserved" in capsys.readouterr().out
    kept = {int(row["BLOCK"]) for row in rows()}
    assert len(rows()) == 5 and len(kept) == 2
    for row in rows():
        times = {block: 1000 * (1 + abs(block - int(row["n"]))) for block in kept}
        assert dict(json.loads(row["trial.times"])["tables"][0][1:]) == times
        assert float(row["us"]) == times[int(row["BLOCK"])] == min(times.values())

    with monkeypatch.context() as serving, mode("cached"):
        serving.setenv("AUTOTUNE_CONFIGS", "tuned.csv")
        serving.setenv("LATEST", "")
        scale = importlib.import_module("limited_op").scale
        for n in range(1, 13):
            scale(torch.randn(4), n)
            assert scale.report.best["BLOCK"] in kept

    before = rows()
    (tmp_path / "shapes.csv").write_text("n\n1\n")
    assert main([*RUN, "--max-configs", "1"]) == 2 and rows() == before
    assert "which this run did not call" in capsys.readouterr().err

    (tmp_path / "shapes.csv").write_text("n\n1\n3\n6\n9\n12\n")
    assert main(RUN) == 0 and len({row["BLOCK"] for row in rows()}) > 2
    assert not any("limited" in row["trial.times"] for row in rows())
