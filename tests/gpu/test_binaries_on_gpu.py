import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import ROOT
from tests.test_autotune.precompile.test_command import Workflow

pytestmark = pytest.mark.gpu


def test_binaries_that_were_built_with_no_gpu_in_sight_compute_on_one(tmp_path):
    workflow = Workflow(tmp_path, CUDA_VISIBLE_DEVICES="")
    served, warnings = workflow.serve(workflow.out, 1, 100, 112)
    assert (served["compiled"], served["total"], warnings) == ([], sum(range(1, 113)), [])


SERVER = """
    import torch, triton, triton.language as tl

    @triton.jit
    def double(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

    for n in 33, 100:
        x, out = torch.randn(n, device="cuda"), torch.zeros(n, device="cuda")
        double[(1,)](x, out, n, BLOCK=128)
        assert torch.equal(out, 2 * x)
        print("source:", double.report.source)
"""


def test_the_readmes_commands_take_a_model_to_a_server_that_compiles_nothing(tmp_path):
    background, ahead, *_ = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    *building, serving = ahead.splitlines()
    (tmp_path / "serve.py").write_text(textwrap.dedent(SERVER))
    (tmp_path / "autotune").write_text(f'#!/bin/sh\nexec {sys.executable} -m autotune "$@"\n')
    (tmp_path / "autotune").chmod(0o755)
    empty = "export TRITON_CACHE_DIR=$PWD/unused AUTOTUNE_CACHE_DIR=$PWD/unused"
    options = {"env": {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-ec", "\n".join([background, *building, empty, serving])], cwd=tmp_path, **options)
    assert done.returncode == 0 and "not precompiled" not in done.stderr, done.stdout + done.stderr
    assert re.findall(r"source: (\w+)", done.stdout) == ["fallback"] * 4 + ["cache"] * 2
    assert not list((tmp_path / "unused").rglob("*.*"))
