"""What the tests of `autotune run` share."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

OPS = Path(__file__).with_name("ops.py")
ROOT = Path(__file__).parents[3]


def rows_in(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def column(path, name, kind=int):
    return [kind(row[name]) for row in rows_in(path)]


def write_shapes(folder, sizes):
    (folder / "shapes.csv").write_text("M,N\n" + "".join(f"{size},8\n" for size in sizes))


def begun(folder):
    """For each shape that an op began: M, its process, and that one's parent."""
    lines = (folder / "shapes").read_text().splitlines() if (folder / "shapes").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def arguments(*options, op=f"{OPS}:Double"):
    return ["run", op, "-i", "shapes.csv", "-o", "tuned.csv", *options]


def start(folder, arguments):
    command = [sys.executable, "-B", "-m", "autotune", *arguments]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": path, "NOTES": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, **pipes)


def wait_for(condition, running=None):
    """If the process that is `running` ends first, this fails at once, with its output."""
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert running is None or running.poll() is None, running.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
