"""What each release stored is still served. The files are made here, since their hashes depend on the machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

RELEASES = ["22f4f53"]

OPS = {"program:Scale": "N\n8\n100\n", "cpu_gemm": "M,N,K\n8,8,8\n"}


class Installation:
    """Runs Python in `folder`, with the packages of the source tree `source`."""

    def __init__(self, source, folder):
        self.source, self.folder = source, folder
        self._links = folder / f"links-{source.name}"
        self._links.mkdir()
        (self._links / "autotune_kernels").symlink_to(source / "kernels")
        (self._links / "tests").symlink_to(ROOT / "tests")

    def python(self, *arguments, cache, **variables):
        path = [self._links, self.source, *filter(None, [os.environ.get("PYTHONPATH")])]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "AUTOTUNE_CACHE_DIR": str(self.folder / cache)}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def program(self, **variables):
        self.python("program.py", "result.json", **variables)
        result = json.loads((self.folder / "result.json").read_text())
        assert result["folder"] == str(self.source)
        return result

    def run(self, op, cache):
        name = op.partition(":")[0]
        (self.folder / f"{name}.txt").write_text(OPS[op])
        options = "-i", f"{name}.txt", "-o", f"{name}.csv", "--budget", "2"
        return self.python("-m", "autotune", "run", op, *options, cache=cache)


def check_out(commit, folder):
    def git(*arguments):
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=True).stdout

    if git("rev-parse", "--is-shallow-repository").strip() == b"true":
        pytest.skip("needs the released commits: git fetch --unshallow")
    (folder / "source.tar").write_bytes(git("archive", commit, "autotune", "profiler", "kernels"))
    subprocess.run(["tar", "-xf", "source.tar"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module", params=RELEASES)
def installations(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    shutil.copy(Path(__file__).with_name("program.py"), folder)
    released = check_out(request.param, tmp_path_factory.mktemp(request.param))
    return Installation(released, folder), Installation(ROOT, folder)


@pytest.fixture(scope="module")
def tuned(installations):
    released, _ = installations
    result = released.program(cache="cache")
    for name in "tuned.csv", "tuned.json":
        released.python("-m", "autotune", "export", name, cache="cache")
    return result


@pytest.mark.parametrize(
    "stored",
    [{"cache": "cache"}, *({"cache": "empty", "AUTOTUNE_CONFIGS": name} for name in ("tuned.csv", "tuned.json"))],
    ids=["cache", "csv", "json"],
)
def test_the_program_still_runs_and_is_served_its_winners(installations, tuned, stored):
    _, today = installations
    served = today.program(AUTOTUNE_MODE="strict", **stored)
    assert served["kernels"] == {name: {**kernel, "source": "cache"} for name, kernel in tuned["kernels"].items()}
    for function, parameters in tuned["parameters"].items():
        assert [name for name in served["parameters"][function] if name in parameters] == parameters


@pytest.mark.parametrize("op", OPS)
def test_run_finds_nothing_to_do(installations, op):
    released, today = installations
    shapes = OPS[op].count("\n") - 1
    assert f"{shapes} tuned, 0 done before" in released.run(op, cache="batch")
    assert f"0 tuned, {shapes} done before" in today.run(op, cache="empty")


CALL_CPU_GEMM = """
import torch
from autotune_kernels.cpu_gemm import SPACE, cpu_gemm

cpu_gemm.configs = list(SPACE)[:2]
cpu_gemm(4, 4, 4)(torch.randn(4, 4), torch.randn(4, 4))
print(cpu_gemm.report.source)
"""


def test_a_released_winner_of_cpu_gemm_with_no_c_is_still_served(installations):
    released, today = installations
    assert released.python("-c", CALL_CPU_GEMM, cache="no c").split() == ["tuned"]
    assert today.python("-c", CALL_CPU_GEMM, cache="no c", AUTOTUNE_MODE="strict").split() == ["cache"]


@pytest.mark.interpreter
def test_batches_join_a_released_gemm_file_and_its_rows_stay_done(installations):
    released, today = installations
    run = "-m", "autotune", "run", "gemm", "-i", "batches.txt", "-o", "batches.csv", "--budget", "2"
    (today.folder / "batches.txt").write_text("M,N,K\n7,8,8\n8,8,8\n")
    assert "2 tuned, 0 done before" in released.python(*run, cache="batches")
    (today.folder / "batches.txt").write_text("B,M,N,K\n1,7,8,8\n1,8,8,8\n2,8,8,8\n")
    assert "1 tuned, 2 done before" in today.python(*run, cache="empty")
    assert "0 tuned, 3 done before" in today.python(*run, cache="empty")
