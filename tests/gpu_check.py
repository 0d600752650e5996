"""`make gpu-check`: the GPU tests and benchmarks, the most valuable first, within a time limit.

Each step has a process of its own, so that a failure or a corrupted context costs no other step.
On the emulation the demo is small, and there are no benchmarks.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from tests import emulation
from tests.native import ROOT

TOTAL_SECONDS = 470
_SECONDS_TO_STOP = 5


class Step(NamedTuple):
    name: str
    seconds: float  # The most that it may take.
    arguments: list  # Python's.


def _pytest(*files):
    return ["-m", "pytest", "--gpu", "-v", "-rsfE", "--tb=short", "--no-header", "-p", "no:cacheprovider", *files]


def _steps():
    size = ["--size", "64"] if emulation.ACTIVE else []
    benchmarks = [] if emulation.ACTIVE else [Step("benchmarks", 130, ["-m", "benchmarks", "gpu"])]
    serving = [
        Step("tuning in the background", 90, ["-m", "benchmarks", "background"]),
        # Last, since Triton's own first step takes minutes. One process measures that once for both.
        Step("a first step, also precompiled", TOTAL_SECONDS, ["-m", "benchmarks", "first-step", "precompiled"]),
    ]
    named = [
        Step("the demo", 60, ["-m", "autotune", "demo", *size]),
        Step("tuning, checking and launching", 60, _pytest("tests/gpu/test_on_gpu.py")),
        *benchmarks,
        Step("faults", 90, _pytest("tests/gpu/test_faults_on_gpu.py")),
        Step("torch.compile", 90, _pytest("tests/gpu/test_compile_on_gpu.py")),
        Step("the bundled kernels", 90, _pytest("tests/gpu/test_kernels_on_gpu.py")),
    ]
    done = {step.arguments[-1] for step in named}
    files = sorted(str(file.relative_to(ROOT)) for file in (ROOT / "tests" / "gpu").glob("test_*.py"))
    others = Step("the other tests", TOTAL_SECONDS, _pytest(*(file for file in files if file not in done)))
    return [*named, others, *([] if emulation.ACTIVE else serving)]


def run(steps, total_seconds):
    """Run the steps and print how each ended. Returns whether all passed."""
    deadline, outcomes = time.monotonic() + total_seconds, []
    for step in steps:
        print(f"\n===== {step.name}", flush=True)
        started = time.monotonic()
        seconds = min(step.seconds, deadline - started)
        outcome = _run_step(step.arguments, seconds) if seconds > 0 else "NOT RUN: no time was left"
        outcomes.append((step.name, time.monotonic() - started, outcome))
    print("\n===== summary")
    for name, seconds, outcome in outcomes:
        print(f"{name:<34}{seconds:>5.0f} s  {outcome}")
    return all(outcome == "passed" for _, _, outcome in outcomes)


def _run_step(arguments, seconds):
    with subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest prints the failures that it has seen only as it stops.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            return "FAILED: it ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED: exit status {status}" if status else "passed"


def main():
    started = time.monotonic()
    probe = "import torch, triton; print(torch.cuda.get_device_name(), torch.__version__, triton.__version__, sep=', ')"
    if subprocess.run([sys.executable, "-c", probe], check=False).returncode:
        sys.exit(f"gpu-check needs a GPU, and torch and Triton for it in {sys.executable}. Without one: make test-cuda")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["AUTOTUNE_CACHE_DIR"] = cache
        os.environ.setdefault("TRITON_CACHE_DIR", str(ROOT / "build" / "triton-cache"))
        sys.exit(not run(_steps(), TOTAL_SECONDS - (time.monotonic() - started)))


if __name__ == "__main__":
    main()
