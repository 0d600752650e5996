import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conftest import ROOT

HEADER = b"/* Tiles. */\r\n#define TILE 5 // rows\r\n"

# TILE is its own metric, apart from the values that stand for a kind of failure.
PROGRAM = r"""
#include <stdio.h>
#include <unistd.h>
#include "config.h"
#if TILE == 101
#error this tile does not fit
#endif
int main(int argc, char **argv) {
    if (argc > 1) return TILE == 1 ? puts("1 != 2") : 0;
    if (TILE == 102) { puts("about to crash"); fflush(stdout); *(volatile int *)0 = 1; }
    if (TILE == 103) return !puts("nothing to report");
    if (TILE == 104 && access("../calm", F_OK)) {
        int child = fork();
        if (child) { FILE *pids = fopen("../pids", "w"); fprintf(pids, "%d %d\n", getpid(), child); fclose(pids); }
        sleep(60);
    }
    printf("cost %d\n", TILE);
}
"""
MAKEFILE = "program: main.c config.h\n\t@$(CC) -o $@ main.c\n\t@tr -dc 0-9 < config.h >> ../builds; echo >> ../builds\n"


class Project:
    """A C program in a folder of its own, and `autotune source` as a process there."""

    def __init__(self, folder):
        self.folder, self.header, self.original = folder, folder / "config.h", HEADER
        self.backup = folder / "config.h.autotune-backup"
        self.processes = []
        folder.mkdir()
        self.header.write_bytes(HEADER)
        (folder / "main.c").write_text(PROGRAM)
        (folder / "Makefile").write_text(MAKEFILE)

    def start(self, values, *options, launcher=()):
        usual = ["--build", "make", "--run", "./program", "--metric", r"cost (\d+)"]
        command = [*launcher, sys.executable, "-m", "autotune", "source", "config.h", "--param", f"TILE={values}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        self.processes.append(subprocess.Popen([*command, *usual, *options], cwd=self.folder, env=environment, **pipes))
        return self.processes[-1]

    def tune(self, *arguments, **keywords):
        return self.finish(self.start(*arguments, **keywords))

    def finish(self, process):
        output, _ = process.communicate(timeout=120)
        return process.returncode, output

    def wait_for_hang(self):
        """The ids of the hanging program and of its child."""
        pids = self.folder.parent / "pids"
        self.wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        found = pids.read_text().split()
        pids.unlink()
        return found

    def wait_for_death(self, pids):
        def is_alive(pid):
            with contextlib.suppress(OSError):
                return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

        self.wait_until(lambda: not any(map(is_alive, pids)))

    def wait_until(self, condition):
        deadline = time.monotonic() + 40
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def stop_hanging(self):
        (self.folder.parent / "calm").touch()

    @property
    def builds(self):
        return [int(line) for line in (self.folder.parent / "builds").read_text().split()]

    @property
    def strays(self):
        return set(os.listdir(self.folder)) - {"config.h", "main.c", "Makefile", "program"}

    @property
    def is_restored(self):
        return self.header.read_bytes() == HEADER and not self.strays

    @property
    def is_up_to_date(self):
        return subprocess.run(["make", "-q"], cwd=self.folder, capture_output=True).returncode == 0

    @property
    def program_says(self):
        return subprocess.check_output([self.folder / "program"], text=True).strip()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    for process in project.processes:
        process.kill()
        process.wait()
