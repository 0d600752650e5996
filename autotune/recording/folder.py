"""The files of a recording, and their reader. Reading parses JSON only; the pickles are opened by a replay.

Each process appends to its own files, and the other files are named after their content. So no writer takes a lock.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.base import log
from autotune.base.errors import BadInput
from autotune.core.fingerprint import Json, digest

FORMAT = 1
CALLS, COUNTS = ".calls", ".counts"
KERNELS, SAMPLES, VALUES = "kernels", "samples", "values"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One version of a kernel's code and configs, as a process had it."""

    id: str
    name: str
    code: str
    kind: str  # "triton", "factory" or "function".
    configs: int  # How many it declares.
    patch: str  # "", "autotuners" or "all": what `patch_triton` covered.
    target: list[Json] | None  # Triton's backend, architecture and warp size. None if nothing was compiled by Triton.
    on_gpu: bool
    device: str
    compiler: str
    python: str
    paths: list[str]  # Where its process found the modules that are not installed.
    properties: dict[str, Json] | None = None  # Of the GPU, as Triton's driver gives them.
    problem: str | None = None  # Why it could not be stored.


@dataclass(eq=False)
class Signature:
    """The calls of a kernel that share a winner."""

    id: str
    kernel: Kernel
    facts: dict[str, Json]
    calls: int = 0
    us: float | None = None  # A rough time of one launch, as the recording process saw it.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # Of each integer, and each side of a tensor.
    seen: set[int] = field(default_factory=set)  # A hash of each distinct call.

    @property
    def cost(self) -> float:
        return self.calls * (self.us or 1.0)


def id_of(*parts: Json) -> str:
    return digest(json.dumps(parts, sort_keys=True))


def name_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def sample_name(signature: str, real_tensors: int, size_class: int) -> str:
    """Of a signature's samples, the one whose name sorts last is the best: the most real, and then the largest."""
    return f"{signature}-{real_tensors:04}-{size_class:04}.json"


class Recording:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise BadInput(f"there is no folder {folder}; record one with AUTOTUNE_RECORD={folder}")
        if not (logs := sorted(folder.glob(f"*{CALLS}"))):
            raise BadInput(f"{folder} holds no recording; run the program with AUTOTUNE_RECORD={folder}")
        self.folder, self._logs = folder, logs
        self.kernels: dict[str, Kernel] = {}
        self._signatures: dict[str, Signature] = {}
        for path in logs:
            self._add(path)
        self._samples = {path.name.partition("-")[0]: path for path in sorted((folder / SAMPLES).glob("*.json"))}

    @property
    def signatures(self) -> list[Signature]:
        """Most called first."""
        called = (signature for signature in self._signatures.values() if signature.calls)
        return sorted(called, key=lambda signature: (-signature.calls, signature.kernel.name, signature.id))

    def calls(self) -> Iterator[tuple[Signature, dict[str, Any]]]:
        """Each line that describes a call. Processes may repeat each other's."""
        for path in self._logs:
            lines = (line for line in _lines(path) if line and "call" in line)
            yield from ((self._signatures[line["of"]], line) for line in lines if line.get("of") in self._signatures)

    def recipe_of(self, kernel: Kernel) -> dict[str, Any]:
        if kernel.problem:
            raise LookupError(f"the kernel could not be stored: {kernel.problem}")
        return self._with_values(self.folder / KERNELS / f"{Path(kernel.id).name}.json")

    def sample_of(self, signature: Signature) -> dict[str, Any]:
        if (path := self._samples.get(signature.id)) is None:
            raise LookupError("no values were kept for it: it ran only in a graph capture, or the recording was full")
        return self._with_values(path)

    def _with_values(self, path: Path) -> dict[str, Any]:
        """A file that holds a pickle, with the content of the files that it names. Raises `LookupError`."""
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            values = {name: (self.folder / VALUES / Path(name).name).read_bytes() for name in stored["values"]}
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise LookupError(f"{path} is missing or damaged: {error}") from None
        if damaged := [name for name, content in values.items() if name_of(content) != name]:
            raise LookupError(f"{self.folder / VALUES / damaged[0]} is damaged")
        if "problem" in stored:
            raise LookupError(stored["problem"])
        return stored | {"values": values}

    def _add(self, path: Path) -> None:
        counts, times = _counts(path.with_suffix(COUNTS))
        damaged = 0
        for line in _lines(path):
            try:
                self._add_line(line, counts)
            except (AttributeError, KeyError, TypeError, ValueError):
                damaged += 1
        if damaged:
            log.warn(f"{path}: {damaged} lines are damaged, and are left out")
        for id, us in times.items():
            if (signature := self._signatures.get(id)) and isinstance(us, (int, float)):
                signature.us = min(us, signature.us or us)

    def _add_line(self, line: Any, counts: list[int]) -> None:
        if "call" in line:
            signature, number = self._signatures[line["of"]], line["call"]
            # A process that was killed may have written a call, and not yet its count.
            signature.calls += max(1, counts[number]) if 0 <= number < len(counts) else 1
            signature.seen.add(hash(json.dumps([line["arguments"], line["grid"]])))
            for name, size in sizes_in(line["arguments"]):
                low, high = signature.ranges.get(name, (size, size))
                signature.ranges[name] = min(low, size), max(high, size)
        elif "signature" in line:
            known = Signature(line["signature"], self.kernels[line["of"]], dict(line["facts"]))
            self._signatures.setdefault(known.id, known).kernel = known.kernel
        elif "kernel" in line:
            self.kernels[line["kernel"]["id"]] = Kernel(**line["kernel"])


def sizes_in(arguments: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in arguments.items():
        if type(value) is int:
            yield name, value
        elif isinstance(value, dict):
            yield from ((f"{name}.shape[{axis}]", size) for axis, size in enumerate(value.get("shape", ())))


def _lines(path: Path) -> Iterator[Any]:
    """The whole lines of a process's log, parsed. A damaged one is None."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for text in filter(str.strip, file):
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                if not text.endswith("\n"):  # Its process is still writing it, or was killed.
                    return
                line = None
            if isinstance(line, dict) and line.get("format", FORMAT) != FORMAT:
                raise BadInput(f"{path} has format {line['format']!r:.20}, and this release reads format {FORMAT}")
            yield line if isinstance(line, dict) else None


def _counts(path: Path) -> tuple[list[int], dict[str, float]]:
    try:
        stored = json.loads(path.read_bytes())
        return list(map(int, stored["counts"])), dict(stored["us"])
    except FileNotFoundError:
        return [], {}
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        log.warn(f"{path} is damaged, so each call of that process counts once")
        return [], {}
