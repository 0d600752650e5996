"""The scripts in examples/, run as their readers would. `make test-examples` runs these."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.local_cluster import local_cluster

pytestmark = pytest.mark.examples


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments):
        command = [sys.executable, "-B", ROOT / "examples" / name, *arguments]
        environment = {**os.environ, "TILELANG_CACHE_DIR": str(tmp_path / "tilelang")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_module_learns_and_tunes_only_in_its_first_step(run):
    printed = run("train_module.py")
    losses, shapes = zip(*re.findall(r"loss (\S+), (\d+) shapes", printed), strict=True)
    assert float(losses[-1]) < float(losses[0]) / 2
    assert set(shapes) == {"2"}
    assert "checked: reference" in printed and "wrong" not in printed


def test_slices_reject_the_narrow_configs_and_show_the_padding(run):
    printed = run("check_slices.py")
    assert "checked: manual" in printed
    assert len(re.findall(r"\b32 .*wrong", printed)) == 2 and len(re.findall(r"\b64 .*ok", printed)) == 2
    assert "reaches into the padding" in printed


@pytest.mark.tilelang
def test_the_tilelang_kernel_is_tuned_and_then_loaded(run):
    assert "source: tuned, checked: reference" in run("tilelang_gemm.py")
    assert "source: cache" in run("tilelang_gemm.py")


def test_the_server_takes_winners_from_the_cache_refuses_the_rest_and_writes_nothing(run, cache):
    def files():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*")}

    run("serve_strict.py", "tune")
    shipped, printed = files(), run("serve_strict.py", "serve")
    assert re.findall(r"length (\d+): .* from the cache", printed) == ["3", "700", "4000"]
    assert "length 5000: refused" in printed and "another signature" in printed
    assert files() == shipped


@pytest.mark.parametrize("on_dask", [False, True])
def test_the_language_model_is_recorded_tuned_elsewhere_and_gives_the_same_tokens(tmp_path, on_dask):
    def autotune(*arguments, **variables):
        command, environment = [sys.executable, "-m", "autotune", *arguments], {**os.environ, **variables}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    model = "exec", "--all", ROOT / "examples/language_model.py"
    recorded = autotune(*model, AUTOTUNE_RECORD="calls", AUTOTUNE_MODE="off")
    assert "M=5..11" in autotune("calls", "calls").stdout
    with local_cluster(1, tmp_path) if on_dask else contextlib.nullcontext() as cluster:
        where = ["--scheduler", cluster.scheduler_address] if cluster else []
        assert "8 tuned" in autotune("run", "calls", "-o", "tuned.csv", "--iters", "1", *where).stdout
    served = autotune(*model, AUTOTUNE_CONFIGS="tuned.csv", AUTOTUNE_MODE="strict", AUTOTUNE_CACHE_DIR="empty")
    assert served.stdout == recorded.stdout and recorded.stdout.count("tokens: [") == 3
    assert served.stderr == "autotune: 3 kernels ran: 0 tuned, 3 loaded, 0 unchecked\n"
