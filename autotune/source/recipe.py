"""The user's commands that build, check and measure the file's present content."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.core.results import Status
from autotune.source.commands import Command, CommandResult, execute

_IDLE_BUILD = r"(?:g?make{level}|ninja): (?:.* is up to date|Nothing to be done for .*|no work to do)\."
_MAKE_NOTICE = re.compile(r"\S+: (?:(?:Entering|Leaving) directory|warning: jobserver unavailable).*")
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")


class StepFailed(Exception):
    def __init__(self, status: Status, headline: str, result: CommandResult) -> None:
        super().__init__("\n".join([headline, *result.last_lines]))
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Recipe:
    build_command: Command
    check_command: Command | None
    run_command: Command
    metric: re.Pattern[str] | None
    maximize: bool
    timeout: float
    folder: str
    check_signals: Callable[[], None]

    def __post_init__(self) -> None:
        _require_command("build", self.build_command)
        _require_command("run", self.run_command)
        if self.check_command is not None:
            _require_command("check", self.check_command)
        if self.maximize and self.metric is None:
            raise ValueError("maximize needs a metric; without one, the shortest wall time wins")
        if not (isinstance(self.timeout, numbers.Real) and self.timeout > 0):
            raise ValueError(f"timeout is a number of seconds, more than 0; got {self.timeout!r}")

    @property
    def terms(self) -> str:
        """The settings that a measurement depends on."""
        commands = self.build_command, self.check_command, self.run_command
        return repr([*commands, self.metric and self.metric.pattern, self.folder])

    def build(self) -> None:
        output = self._execute("build", self.build_command).output
        lines = [line for line in output.splitlines() if not _MAKE_NOTICE.fullmatch(line)]
        if lines and all(map(_is_idle, lines)):
            raise ValueError(
                f'the file changed, but the build said "{lines[-1]}" So every candidate would run the same program, '
                "and what is built now may hold a candidate's values. Make the target depend on the file, or build "
                "with make -B. If nothing needs building, let the build be: true"
            )

    def check(self) -> None:
        if self.check_command is not None:
            self._execute("check", self.check_command, failure="wrong")

    def run(self) -> float:
        """Run the program, and return the metric, or else the wall time in microseconds."""
        result = self._execute("run", self.run_command)
        if self.metric is None:
            return result.seconds * 1e6
        if not (matches := list(self.metric.finditer(result.output))):
            raise StepFailed("error", "the run printed nothing that matches the metric", result)
        captured = _whole_number(matches[-1], min(self.metric.groups, 1))
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(captured)):
                return number
        raise StepFailed("error", f"the metric captured {captured[:40]!r}, which is not a finite number", result)

    def _execute(self, step: str, command: Command, failure: Status | None = None) -> CommandResult:
        result = execute(command, self.folder, self.timeout, self.check_signals)
        if result.code == 0:
            return result
        self.check_signals()  # A scheduler signals every process of a job, which is no fault of this config.
        if result.code is None:
            raise StepFailed("timeout", f"the {step} was stopped after {self.timeout:g} s", result)
        if result.killed_by:
            raise StepFailed(failure or "fault", f"the {step} crashed: {result.killed_by}", result)
        raise StepFailed(failure or "error", f"the {step} exited with status {result.code}", result)


def compile_metric(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError) as problem:
        raise ValueError(f"the metric {pattern!r} is not a regular expression: {problem}") from None


def _is_idle(line: str) -> bool:
    """Whether the top-level build reports nothing to do. A nested `make` may say so while its parent compiles."""
    level = os.environ.get("MAKELEVEL", "0")
    return re.fullmatch(_IDLE_BUILD.format(level="" if level == "0" else re.escape(f"[{level}]")), line) is not None


def _whole_number(match: re.Match[str], group: int) -> str:
    """The whole number around a match. A pattern for `987.6 GFLOP/s` would capture only 03 in `1.2e+03 GFLOP/s`."""
    text, (start, end) = match.string, match.span(group)
    around = _NUMBER.finditer(text, text.rfind("\n", 0, start) + 1)
    return next((number[0] for number in around if number.start() <= start < end <= number.end()), text[start:end])


def _require_command(name: str, command: object) -> None:
    if not isinstance(command, Sequence) or not all(isinstance(part, (str, os.PathLike)) for part in command):
        raise TypeError(f"{name} is a line for the shell, or a list of a program and its arguments; got {command!r}")
    if not (command.strip() if isinstance(command, str) else command):
        raise ValueError(f"the {name} command is empty")
