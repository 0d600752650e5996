"""What is tried and what wins. Shell scripts stand in for the program, so that the figures are certain."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from autotune import Space, TuningError
from autotune.cli import main
from autotune.cli.source import parse_params
from autotune.source import tune_source
from tests.conftest import ROOT
from tests.support import statuses

READ = "{ read _ _ X; read _ _ Y; } < a.h; echo $X >> runs; "
TIMES_RUN = "$(grep -cx -- $X runs)"


@pytest.fixture(autouse=True)
def header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.h").write_text("#define X 0\n#define Y 0\n")


def tune(params, script="echo $X", **options):
    return tune_source("a.h", params, **{"build": "true", "run": READ + script, "metric": r"^\S+$", **options})


@pytest.mark.parametrize(("maximize", "ranking"), [(False, [-2, 0, 0.5, 10]), (True, [10, 0.5, 0, -2])])
def test_the_metric_ranks_the_table(maximize, ranking):
    report = tune({"X": [0.5, 10, -2, 0]}, maximize=maximize)
    head, *rows, _ = str(report).splitlines()
    assert report.best == {"X": ranking[0]} and head.split() == ["X", "metric", "status"]
    assert [float(row.split()[-2]) for row in rows] == ranking


def test_the_last_match_counts():
    report = tune({"X": [2]}, "echo took 9 ms; echo took $X.5e1 ms >&2", metric=r"took (\S+) (ms)")
    assert report.trials[0].metric == 25


@pytest.mark.parametrize(
    ("metric", "printed", "read"),
    [
        ("([0-9.]+) GFLOP/s", "1.2e+03 GFLOP/s", 1200),
        (r"(\d+) ms", "4x8: 1.25 ms", 1.25),
        (r"took (\d+)", "took 1.9.", 1.9),
        (r"tile-4,(\d+)", "tile-4,128,7", 128),
    ],
)
def test_a_metric_that_captures_part_of_a_number_reads_all_of_it(metric, printed, read):
    assert tune({"X": [1]}, f"echo {printed}", metric=metric).trials[0].metric == read


def test_a_metric_that_is_no_number_fails_that_candidate():
    report = tune({"X": ["nan", "-inf", "1,5", 3]})
    assert report.best == {"X": 3} and "captured '1,5'" in report.trials[2].message


def test_without_a_metric_the_wall_time_is_taken():
    (trial,) = tune({"X": [0.05]}, "sleep $X", metric=None).trials
    assert trial.metric is None and 50e3 <= trial.us < 50e6


def test_a_timeout_fails_that_candidate():
    report = tune({"X": [60, 0]}, "echo $X; sleep $X", timeout=1.5)
    assert statuses(report, "X") == {60: "timeout", 0: "ok"}
    assert report.trials[0].message == "the run was stopped after 1.5 s\n60"


def test_lucky_first_runs_win_nothing():
    report = tune({"X": [7, 8, 9, 5]}, f"if [ $X != 5 -a {TIMES_RUN} = 1 ]; then echo 1; else echo $X; fi")
    assert report.best == {"X": 5} and Path("runs").read_text().split().count("5") == 5


def test_a_finalist_that_fails_a_later_check_is_wrong():
    report = tune({"X": [1, 2]}, check=READ + f"test $X = 2 -o {TIMES_RUN} = 1")
    assert statuses(report, "X") == {1: "wrong", 2: "ok"} and report.checked == "manual"


@pytest.mark.parametrize(("sign", "offset"), [(1, 50), (-1, 100)])
def test_a_large_space_is_searched_within_the_budget(sign, offset):
    bowl = f"echo $(({offset} + {sign} * ((X - 21) * (X - 21) + (Y - 9) * (Y - 9)) / 2))"
    report = tune({"X": range(30), "Y": range(30)}, bowl, budget=24, maximize=sign < 0)
    assert len({trial.config for trial in report.trials}) == 24
    assert abs(report.best["X"] - 21) + abs(report.best["Y"] - 9) <= 2  # As 13 of the 900 are.


def test_a_space_filters_and_joins_also_off_the_main_thread():
    space = Space(X=[1, 2], Y=[1, 2]).where(lambda X, Y: X > Y) + Space(Y=[7])
    with ThreadPoolExecutor() as pool:
        report = pool.submit(tune, space, "echo $X$Y").result()
    assert [trial.metric for trial in report.trials] == [21, 7]
    assert "+#define Y 7\n" in report.diff


def test_the_error_carries_the_trials():
    with pytest.raises(TuningError, match="X=1 and 1 more") as caught:
        tune({"X": [1, 2]}, "exit 3")
    assert statuses(caught.value.report, "X") == {1: "error", 2: "error"}


def test_values_and_file_names_reach_no_shell():
    name, value = "-$(touch name); é.h", '"$(touch value)`touch value`"'
    os.rename("a.h", name)
    assert main(["source", "--param", f"X={value}", "--build", "true", "--run", "true", "--apply", "--", name]) == 0
    assert Path(name).read_text().startswith(f"#define X {value}\n") and set(os.listdir()) == {name, "cache"}


@pytest.mark.parametrize("level", ["0", "2"])
def test_a_makefile_that_ignores_the_header_picks_no_winner(level, monkeypatch):
    monkeypatch.setenv("MAKELEVEL", level)
    monkeypatch.setenv("MAKEFLAGS", "" if level == "0" else "-j2 --jobserver-auth=98,99")  # As from a Makefile.
    Path("Makefile").write_text("out:\n\ttouch out\n")
    with pytest.raises(ValueError, match="every candidate would run the same program"):
        tune({"X": [1, 2]}, build="LC_ALL=C make", apply=True)
    assert Path("a.h").read_text().startswith("#define X 0") and not list(Path().glob("a.h.*"))


def test_an_idle_make_under_a_silent_one_is_no_error():
    Path("Makefile").write_text("out: a.h\n\t@$(MAKE) library\n\t@touch out\nlibrary:\n")
    assert tune({"X": [1]}, build="LC_ALL=C make").best == {"X": 1}


def test_commas_inside_a_value_do_not_split_it():
    parsed = parse_params(['X@3 = 1, 010,0.5,1.0f,{1, 2},f(1,2),S<4,4>,1<<4,8>>1,"a,b"'])
    assert parsed == {"X@3": [1, "010", 0.5, "1.0f", "{1, 2}", "f(1,2)", "S<4,4>", "1<<4", "8>>1", '"a,b"']}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--param", "Z=1"], "gives Z a value"),
        (["--param", "Y"], "NAME=V1,V2"),
        (["--param", "Y=1,,2"], "not empty"),
        (["--param", "X=2"], "names X twice"),
        (["--metric", "("], "not a regular expression"),
        (["--metric", "a{99999999999}"], "not a regular expression"),
        (["--maximize"], "needs a metric"),
        (["--timeout", "nan"], "timeout is a number"),
        (["--budget", "0"], "budget is a number"),
        (["--check", " "], "check command is empty"),
    ],
)
def test_bad_usage_is_status_2_before_anything_is_written(arguments, error, capsys):
    before = os.stat("a.h").st_mtime_ns, os.stat(".").st_mtime_ns
    assert main(["source", "a.h", "--param", "X=1", "--build", "touch built", "--run", "true", *arguments]) == 2
    assert error in capsys.readouterr().err
    assert (os.stat("a.h").st_mtime_ns, os.stat(".").st_mtime_ns) == before and os.listdir() == ["a.h"]


def test_it_imports_neither_torch_nor_triton_and_numpy_only_to_search(python):
    script = """
        import sys
        from autotune.cli import main
        for budget in "2", "1":
            main(["source", "a.h", "--param", "X=1,2", "--build", "true", "--run", "true", "--budget", budget])
            print("imported:", *sorted({"torch", "triton", "numpy"} & {*sys.modules}))
    """
    assert re.findall("imported:(.*)", python(script)) == ["", " numpy"]


def test_the_manuals_examples_run(tmp_path, python, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O1")  # Quicker to compile.
    manual = (ROOT / "docs" / "source.md").read_text()
    shell, script = (re.search(f"```{language}\n(.*?)```", manual, re.DOTALL)[1] for language in ("sh", "python"))
    example = shutil.copytree(ROOT / "examples" / "header_gemm", tmp_path / "examples" / "header_gemm")
    (example / "gemm.c").write_text((example / "gemm.c").read_text().replace("N = 256", "N = 64"))  # And to run.
    original = (example / "gemm-config.h").read_bytes()
    shell = f'autotune() {{ "$0" -m autotune "$@"; }}\n{shell}'
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(["sh", "-ec", shell, sys.executable], env=environment, text=True)
    assert output.count(" wrong ") == 2 and "checked: manual" in output
    assert "checked: manual" in python(f"import os; os.chdir({str(example)!r})\n{script}")
    assert (example / "gemm-config.h").read_bytes() == original
