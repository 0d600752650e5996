import gc
import importlib.util
import logging
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests import emulation

ROOT = Path(__file__).parents[1]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

os.environ.setdefault("TRITON_CACHE_DIR", str(ROOT / "build" / "triton-cache"))
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Tests share the cores, and spinning threads would hog them.
for variable in (
    "AUTOTUNE_LOG",
    "AUTOTUNE_MODE",
    "AUTOTUNE_ISOLATE",
    "AUTOTUNE_EXACT",
    "AUTOTUNE_RECORD",
    "AUTOTUNE_BINARIES",
    "AUTOTUNE_CONFIGS",
    "TRITON_PRINT_AUTOTUNING",
):
    os.environ.pop(variable, None)

# A job in the background inherits an ignored Ctrl-C, and would pass that on to every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

if importlib.util.find_spec("hypothesis"):  # The GPU tests run without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="use torch.cuda, real or emulated, in place of the stand-in driver"
    )


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These tests do the same on a machine that has a GPU.


def pytest_runtest_setup(item):
    # One process has one driver, and Triton chooses between compiling and interpreting as it is imported.
    marks = {mark.name for mark in item.iter_markers()}
    on_gpu = item.config.getoption("--gpu")
    if "gpu" in marks:
        import torch

        if not on_gpu or INTERPRETING or not torch.cuda.is_available():
            pytest.skip("needs a GPU; run make gpu-check, or make test-cuda for an emulated one")
        if "two_gpus" in marks and torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
    if (mark := item.get_closest_marker("real_gpu")) and emulation.ACTIVE:
        pytest.skip(f"needs a real GPU: {mark.kwargs['reason']}")
    if (mark := item.get_closest_marker("emulated_gpu")) and not emulation.ACTIVE:
        pytest.skip(f"needs the emulation: {mark.kwargs['reason']}")
    for module in (module for mark in item.iter_markers("needs") for module in mark.args):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}, which is not installed")
    if "interpreter" in marks and not INTERPRETING:
        pytest.skip("needs TRITON_INTERPRET=1")
    if "standin" in marks and (INTERPRETING or on_gpu):
        pytest.skip("needs the stand-in driver")
    if "tilelang" in marks and not importlib.util.find_spec("tilelang"):
        pytest.skip("needs TileLang")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache folder, empty for each test."""
    from autotune.base import log

    monkeypatch.setattr(log, "_warned", set())
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def inductor_cache(tmp_path, monkeypatch):
    """A graph that an earlier run left would be loaded without its source, which the emulation needs."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


@pytest.fixture
def cuda():
    from tests import standin

    api = standin.install()
    api.reset()
    yield api
    api.reset()


@pytest.fixture
def leave_free():
    """leave_free(mib) fills the current GPU, real or emulated, until that much is free, to the nearest 2 MiB above."""
    import torch

    filler = []

    def fill(mib):
        gc.collect()
        torch.cuda.empty_cache()
        # A tensor may sit in a large segment that an earlier test left cached. The driver does not see the gaps there.
        segments = (each for each in torch.cuda.memory_snapshot() if each["segment_type"] == "large")
        here = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
        blocks = (block for each in segments if (each["device"], each["stream"]) == here for block in each["blocks"])
        gaps = [block["size"] for block in blocks if block["state"] == "inactive" and block["size"] > 1 << 20]
        filler.extend(torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps)
        torch.cuda.empty_cache()
        excess = torch.cuda.mem_get_info()[0] - (mib << 20)
        assert excess >= 10 << 20, "below 10 MiB, torch would reserve more than it is asked for"
        filler.append(torch.empty(excess >> 21 << 21, dtype=torch.uint8, device="cuda"))

    yield fill
    filler.clear()
    torch.cuda.empty_cache()


@pytest.fixture
def logged(caplog):
    """logged(level) gives the lines that the autotune logger has written at that level."""
    caplog.set_level(logging.INFO, logger="autotune")

    def lines(level="WARNING"):
        ours = [record for record in caplog.records if record.name == "autotune"]
        return [record.getMessage() for record in ours if record.levelname == level]

    return lines


@pytest.fixture
def python(tmp_path):
    """python(source) runs a script in a new process, and gives what it printed."""

    def run(source, name="script.py", wait=True, **variables):
        script = tmp_path / name
        script.parent.mkdir(exist_ok=True)
        script.write_text(textwrap.dedent(source))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen([sys.executable, "-B", script], cwd=tmp_path, env=environment, **pipes)
        if not wait:
            return process
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0, output
        return output.strip()

    return run
