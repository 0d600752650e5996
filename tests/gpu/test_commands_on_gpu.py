"""`autotune demo` and `autotune run`, each in a new process, as a user runs them."""

import csv
import os
import re
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu

OP = """
import os, pathlib, time
import torch
from autotune_kernels.rmsnorm import RmsNorm


class Meeting(RmsNorm):
    \"""Each shape waits until both cards have one, so that neither card can do all the work.\"""

    def run(self, shape, device):
        folder = pathlib.Path(os.environ["CARDS"])
        (folder / str(torch.cuda.get_device_properties(device).uuid)).touch()
        deadline = time.monotonic() + 120
        while len(list(folder.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        super().run(shape, device)
"""


def command(*arguments, folder, **variables):
    options = {"cwd": folder, "env": {**os.environ, **variables}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "autotune", *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def test_the_demo_tunes_and_checks_the_triton_gemm_and_a_second_process_loads_the_winner(tmp_path):
    first, second = (command("demo", "--size", "64", folder=tmp_path) for _ in range(2))
    assert f"in Triton, 64x64x64, on {torch.cuda.get_device_name()}." in first
    count = int(re.search(r"^Tuned (\d+) configs", first, re.MULTILINE)[1])
    assert len(re.findall(r" ok\b", first)) == count > 1, first
    assert "source: tuned, checked: reference" in first
    assert "source: cache, checked: reference" in second
    assert re.search("best: .* \\(", first)[0] == re.search("best: .* \\(", second)[0]


@pytest.mark.two_gpus
@pytest.mark.needs("tenacity")
@pytest.mark.parametrize(
    "exclusive", [False, pytest.param(True, marks=pytest.mark.emulated_gpu(reason="it sets the compute mode"))]
)
def test_run_shares_shapes_between_two_devices(exclusive, tmp_path):
    (tmp_path / "op.py").write_text(OP)
    (tmp_path / "shapes.csv").write_text("M,N\n4,64\n4,128\n4,192\n")
    (cards := tmp_path / "cards").mkdir()
    variables = {"CARDS": str(cards)} | ({"EMULATED_CUDA_EXCLUSIVE": str(tmp_path)} if exclusive else {})
    files = "-i", "shapes.csv", "-o", "tuned.csv", "--profile-file", "trials.csv"
    command("run", "op.py:Meeting", "--gpus", "0,1", *files, folder=tmp_path, **variables)

    assert {card.name for card in cards.iterdir()} == {str(torch.cuda.get_device_properties(i).uuid) for i in (0, 1)}
    tuned, trials = rows(tmp_path / "tuned.csv"), rows(tmp_path / "trials.csv")
    assert [(row["N"], row["checked"]) for row in tuned] == [(n, "reference") for n in ("64", "128", "192")]
    assert {row["device"] for row in tuned} == {torch.cuda.get_device_name()}
    assert {row["status"] for row in trials} == {"ok"} and len(trials) > len(tuned)
