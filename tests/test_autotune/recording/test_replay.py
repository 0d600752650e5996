"""`autotune run FOLDER`, from the command line."""

import csv
import os
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import ROOT

MODEL = """
    import time, torch
    from autotune import Space, autotune

    def waiting(name):
        def wait(x, ms, SLOW):
            time.sleep(ms * (1 + SLOW) / 1e3)
            return x + 1
        wait.__name__ = name
        return autotune(Space(SLOW=[1, 0]), key=["ms"], iters=1, warmup_iters=0)(wait)

    often, costly = waiting("often"), waiting("costly")
    for _ in range(5):
        often(torch.randn(4), 5)
    costly(torch.randn(4), 60)
    print(often.report.best, costly.report.best)
"""


@pytest.fixture
def command(tmp_path):
    def run(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)])}
        line = [sys.executable, "-m", "autotune", *arguments]
        return subprocess.run(
            line, cwd=tmp_path, env=environment | variables, capture_output=True, text=True, timeout=300
        )

    return run


def test_kernels_of_a_script_are_tuned_without_it_the_costliest_first_and_then_served(python, command, tmp_path):
    unstorable = "\n    autotune([{'P': 0}])(lambda x, P: 0)(n for n in ())\n"
    python(MODEL + unstorable, AUTOTUNE_RECORD="calls", AUTOTUNE_MODE="off")
    (tmp_path / "script.py").unlink()
    assert command("run", "calls", "--dry-run").stdout.startswith("costly(")
    stopped = command("run", "calls", "-o", "tuned.csv", "--max-seconds", "0.01")
    assert stopped.returncode == 0 and "The time was up with 3 left" in stopped.stdout, stopped.stderr

    done = command("run", "calls", "-o", "tuned.csv", "--profile-file", "trials.csv")
    assert done.returncode == 1 and "2 tuned, 0 done before, 1 failed" in done.stdout, done.stdout + done.stderr
    assert "<lambda>(): the call cannot be rebuilt: its arguments could not be stored" in done.stdout
    rows = list(csv.DictReader((tmp_path / "tuned.csv").read_text().splitlines()))
    before = sum(float(row["baseline_us"]) * {"often": 5, "costly": 1}[row["kernel"]] for row in rows)
    total = next(line.split() for line in done.stdout.splitlines() if line.endswith("in all"))
    assert total[0] == "6" and float(total[1]) == pytest.approx(before / 1e3, rel=0.01) and total[2] == "ms"
    assert len((tmp_path / "trials.csv").read_text().splitlines()) == 5

    assert "0 tuned, 2 done before" in command("run", "calls", "-o", "tuned.csv").stdout
    command("report", "report.html")
    assert f"{total[1]} ms → {total[3]} ms" in (tmp_path / "report.html").read_text()
    served = python(MODEL, AUTOTUNE_CONFIGS="tuned.csv", AUTOTUNE_MODE="strict", AUTOTUNE_CACHE_DIR="empty")
    assert served == "{'SLOW': 0} {'SLOW': 0}"


TWO_SHAPES = """
    import os
    from autotune import Space, autotune

    def timer(call, quantiles):
        call()
        return float(os.environ["LATEST"])

    @autotune(Space(BLOCK=[1, 2]), key=["n"], do_bench=timer, check=False)
    def pick(n, BLOCK):
        os.environ["LATEST"] = str({(1, 2): 1.5, (2, 1): 9}.get((n, BLOCK), 1))

    list(map(pick, [2] + [1] * CALLS))
"""


@pytest.mark.parametrize(("calls", "kept"), [(1, "2"), (10, "1")])
def test_max_configs_weighs_signatures_by_their_calls(python, command, tmp_path, calls, kept):
    python(TWO_SHAPES.replace("CALLS", str(calls)), AUTOTUNE_RECORD="calls", AUTOTUNE_MODE="off")
    assert command("run", "calls", "-o", "tuned.csv", "--max-configs", "1").returncode == 0
    assert [row["BLOCK"] for row in csv.DictReader((tmp_path / "tuned.csv").read_text().splitlines())] == [kept] * 2


LIBRARY = """
    import triton, triton.language as tl

    class Subclass(triton.runtime.Autotuner):
        pass

    def double(x, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, 2 * tl.load(x + i, i < n), i < n)

    configs = [triton.Config({"BLOCK": size}) for size in (64, 32, 16, 8)]
    subclassed = Subclass(jit := triton.jit(double), jit.arg_names, configs, ["n"], None, None, rep=1)

    @triton.jit
    def plain(x, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, 3 * tl.load(x + i, i < n), i < n)

    @triton.jit
    def scatter(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 5.0)
"""
USER = """
    import torch, autotune, vendor

    autotune.patch_triton(all_kernels=True)
    patch = autotune.override("vendor:plain", [{"BLOCK": 64}], iters=1)
    del vendor.subclassed.configs[:2]
    x, n = torch.arange(1.0, 41.0), 40
    for kernel, block in (vendor.subclassed, {}), (vendor.plain, {"BLOCK": 8}):
        kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, n, **block)
    vendor.scatter[(1,)](torch.tensor([x.data_ptr()]))
    print(x[:2].tolist(), vendor.subclassed.report.source, patch.report.source)
"""


@pytest.mark.interpreter
def test_other_peoples_kernels_are_tuned_as_the_program_had_them(python, command, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/vendor.py").write_text(textwrap.dedent(LIBRARY))
    python(USER, "app/user.py", AUTOTUNE_RECORD="calls", AUTOTUNE_MODE="off")
    done = command("run", "calls", "-o", "tuned.csv")
    assert done.returncode == 0 and "scatter is left as it is" in done.stderr, done.stdout + done.stderr
    serving = {"AUTOTUNE_CONFIGS": "tuned.csv", "AUTOTUNE_MODE": "strict", "AUTOTUNE_CACHE_DIR": "empty"}
    assert python(USER, "app/user.py", **serving).endswith("[5.0, 12.0] cache cache")
