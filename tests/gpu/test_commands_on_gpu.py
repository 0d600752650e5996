"""`autotune demo` and `autotune run`, each in a new process, as a user runs them."""

import csv
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.native import ROOT

pytestmark = pytest.mark.gpu

EXCLUSIVE = pytest.param(True, marks=pytest.mark.emulated_gpu(reason="it sets the compute mode"))
FILES = "-i", "shapes.csv", "-o", "tuned.csv", "--profile-file", "trials.csv"

OP_ON_BOTH_CARDS = """
import os, pathlib, time
import torch
from autotune_kernels.rmsnorm import RmsNorm


class OnBothCards(RmsNorm):
    \"""Each shape waits until both cards have one, so that neither card can do all the work.\"""

    def run(self, shape, device):
        folder = pathlib.Path(os.environ["CARDS"])
        (folder / str(torch.cuda.get_device_properties(device).uuid)).touch()
        deadline = time.monotonic() + 120
        while len(list(folder.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        super().run(shape, device)
"""

OP_WITH_BAD_CONFIGS = """
import torch
from autotune import Space, autotune
from autotune.batch import Op
from tests.gpu.test_faults_on_gpu import double

# 64 makes an illegal access, and 512 hangs.
space = Space(BLOCK=[32, 64, 512, 128]).where(lambda BLOCK, n: BLOCK != 512 or n > 100)
kernel = autotune(space, ["n"], reference=lambda x: 2 * x)(double)


class Double(Op):
    columns = ("n",)
    kernels = (kernel,)

    def run(self, shape, device):
        x, out = torch.randn(shape.n, device=device), torch.zeros(shape.n, device=device)
        kernel[lambda meta: (-(-shape.n // meta["BLOCK"]),)](x, out, shape.n)
        assert torch.equal(out, 2 * x)
"""


def command(*arguments, folder, exclusive=False, status=0, **variables):
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    if exclusive:
        variables["EMULATED_CUDA_EXCLUSIVE"] = str(folder)
    options = {"cwd": folder, "env": {**os.environ, **variables}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "autotune", *arguments], **options)
    assert done.returncode == status, done.stdout + done.stderr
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
@pytest.mark.needs("charset_normalizer", "tenacity")
@pytest.mark.parametrize("exclusive", [False, EXCLUSIVE])
def test_run_shares_shapes_between_two_devices(exclusive, tmp_path):
    (tmp_path / "op.py").write_text(OP_ON_BOTH_CARDS)
    (tmp_path / "shapes.csv").write_text("M,N\n4,64\n4,128\n4,192\n")
    (cards := tmp_path / "cards").mkdir()
    command("run", "op.py:OnBothCards", "--gpus", "0,1", *FILES, folder=tmp_path, exclusive=exclusive, CARDS=str(cards))

    assert {card.name for card in cards.iterdir()} == {str(torch.cuda.get_device_properties(i).uuid) for i in (0, 1)}
    tuned, trials = rows(tmp_path / "tuned.csv"), rows(tmp_path / "trials.csv")
    assert [(row["N"], row["checked"]) for row in tuned] == [(n, "reference") for n in ("64", "128", "192")]
    assert {row["device"] for row in tuned} == {torch.cuda.get_device_name()}
    assert {row["status"] for row in trials} == {"ok"} and len(trials) > len(tuned)


@pytest.mark.skipif(torch.version.hip is not None, reason="the config that hangs reads NVIDIA's clock")
@pytest.mark.needs("charset_normalizer", "tenacity")
@pytest.mark.parametrize("exclusive", [False, EXCLUSIVE])
def test_run_records_a_fault_and_a_hang_and_tunes_every_shape(exclusive, tmp_path):
    (tmp_path / "op.py").write_text(OP_WITH_BAD_CONFIGS)
    (tmp_path / "shapes.csv").write_text("n\n100\n200\n")
    options = "--gpus", "0", "--timeout", "10"
    command("run", "op.py:Double", *options, *FILES, folder=tmp_path, exclusive=exclusive, status=1)

    tuned, trials = rows(tmp_path / "tuned.csv"), rows(tmp_path / "trials.csv")
    assert [(row["n"], row["checked"]) for row in tuned] == [("100", "reference"), ("200", "reference")]
    assert {row["BLOCK"] for row in tuned} <= {"32", "128"}
    outcomes = {n: {row["BLOCK"]: row["status"] for row in trials if row["n"] == n} for n in ("100", "200")}
    assert outcomes == {
        "100": {"32": "ok", "64": "fault", "128": "ok"},
        "200": {"32": "ok", "64": "fault", "512": "timeout", "128": "ok"},
    }


@pytest.mark.emulated_gpu(reason="it sets the compute mode")
def test_in_exclusive_mode_a_second_worker_on_one_device_is_left_out(tmp_path):
    (tmp_path / "op.py").write_text(OP_WITH_BAD_CONFIGS.replace("32, 64, 512, 128", "32, 128"))
    (tmp_path / "shapes.csv").write_text("n\n100\n200\n")
    command("run", "op.py:Double", "--gpus", "0", "--load-factor", "2", *FILES, folder=tmp_path, exclusive=True)
    assert [(row["n"], row["checked"]) for row in rows(tmp_path / "tuned.csv")] == [
        (n, "reference") for n in ("100", "200")
    ]


SERVE_GEMMS = """
import torch
import profiler
from autotune_kernels import gemm, scaled_gemm

x, weight = torch.randn(2, 4, 32, device="cuda"), torch.randn(2, 16, 32, device="cuda")
for batch in 1, 2:
    a, b = x[:batch].bfloat16(), weight[:batch].bfloat16().mT
    profiler.assert_close(gemm.batched_gemm(a, b), gemm.reference(a, b))
scales = torch.rand(2, 4, 1, device="cuda"), torch.rand(2, 1, 16, device="cuda")
for dtype in torch.int8, torch.float8_e4m3fn:
    a, b = (8 * x).to(dtype), (8 * weight).to(dtype).mT
    profiler.assert_close(scaled_gemm.scaled_gemm(a, b, *scales), scaled_gemm.reference(a, b, *scales))
"""


def test_run_tunes_batched_and_scaled_gemms_with_set_columns_and_strict_serves_them(tmp_path):
    options = *FILES, "--budget", "2", "--gpus", "0"
    (tmp_path / "shapes.csv").write_text("B,M,N,K\n1, 4, 16, 32\n2, 4, 16, 32\n")
    printed = command("run", "gemm", *options, "--set", "layout=nt", "--set", "dtype=bf16", folder=tmp_path)
    assert "2 tuned" in printed and "Defaults" not in printed
    (tmp_path / "shapes.csv").write_text("M,N,K,q_dtype_w\n4, 16, 32,torch.int8\n4, 16, 32,torch.float8_e4m3fn\n")
    printed = command("run", "scaled_gemm", *options, "--set", "B=2", folder=tmp_path)
    assert "2 tuned" in printed and "Defaults taken: out_dtype=bfloat16, layout=nt." in printed
    assert [row["checked"] for row in rows(tmp_path / "tuned.csv")] == ["reference"] * 4
    (tmp_path / "serve.py").write_text(SERVE_GEMMS)
    stored = {"AUTOTUNE_CONFIGS": "tuned.csv", "AUTOTUNE_CACHE_DIR": str(tmp_path / "empty")}
    command("exec", "serve.py", folder=tmp_path, AUTOTUNE_MODE="strict", **stored)
