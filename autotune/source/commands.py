"""Runs one of the user's commands, and leaves none of its processes behind."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from autotune.base.processes import kill_group, spawn

Command = str | Sequence[str | os.PathLike[str]]  # A line for the shell, or a program and its arguments.

KEPT_BYTES = 8 << 20

_GRACE_SECONDS = 1.0
_LINES_SHOWN, _LONGEST_LINE = 12, 300
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGKILL)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A script that reads a process group's id, and kills the group when its input ends, which means that this process died.
_WATCHDOG = 'read group || exit; read _; kill -s TERM -- "-$group"; sleep 1; kill -s KILL -- "-$group"'


@dataclass(frozen=True)
class CommandResult:
    code: int | None  # None: it ran out of time.
    seconds: float
    output: str  # The end of stdout and stderr together.

    @property
    def killed_by(self) -> str | None:
        if self.code is not None and self.code < 0:
            return signal.strsignal(-self.code)
        # A shell reports the death of its child as 128 plus the signal.
        return next((signal.strsignal(number) for number in _CRASHES if self.code == 128 + number), None)

    @property
    def last_lines(self) -> list[str]:
        return [line[:_LONGEST_LINE] for line in self.output.rstrip().splitlines()[-_LINES_SHOWN:]]


def execute(command: Command, folder: str, timeout: float, check_signals: Callable[[], None]) -> CommandResult:
    """Run a command in its own session, so that it cannot prompt on the terminal and can be killed as a group."""
    check_signals()
    with _watchdog() as watch:
        started = time.perf_counter()
        try:
            merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = spawn(command, shell=isinstance(command, str), cwd=folder, **merged)
        except (FileNotFoundError, PermissionError) as problem:
            return CommandResult(127, 0.0, str(problem))
        assert process.stdout is not None
        with process, contextlib.closing(_Tail(process.stdout)) as tail:
            try:
                watch(process.pid)
                while process.poll() is None and time.perf_counter() - started < timeout:
                    check_signals()
                    tail.read()
                code, seconds = process.returncode, time.perf_counter() - started
            finally:
                _end_group(process, tail)
    return CommandResult(code, seconds, tail.text())


class _Tail:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._kept, self.is_open = pipe, bytearray(), True
        self._selector = selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ)

    def read(self) -> None:
        """Read the output that arrives within the next 10 ms."""
        if not self.is_open:
            time.sleep(0.0002)  # The process is about to exit, and this wait adds to its measured time.
        elif self._selector.select(0.01):
            chunk = os.read(self._pipe.fileno(), 1 << 16)
            self.is_open = bool(chunk)
            self._kept += chunk
            del self._kept[:-KEPT_BYTES]

    def text(self) -> str:
        return _TERMINAL_CODES.sub("", re.sub(r"\r\n?", "\n", self._kept.decode(errors="replace")))

    def close(self) -> None:
        self._selector.close()


def _end_group(process: subprocess.Popen[bytes], tail: _Tail) -> None:
    """Kill a command's group. SIGTERM comes first, so that `make` can delete a half-written target."""
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        kill_group(process.pid, signal.SIGTERM)
        while (tail.is_open or process.poll() is None) and time.monotonic() < deadline:
            tail.read()
    finally:
        kill_group(process.pid)


@contextlib.contextmanager
def _watchdog() -> Iterator[Callable[[int], object]]:
    """Yields a function that names a process group to kill if this process dies."""
    quiet = subprocess.DEVNULL
    with spawn(_WATCHDOG, shell=True, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as watchdog:
        pipe = watchdog.stdin
        assert pipe is not None
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            watchdog.kill()
