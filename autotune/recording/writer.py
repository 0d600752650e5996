"""Writes one process's part of a recording. Whatever goes wrong with the folder, the program goes on."""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.base import log, settings
from autotune.base.files import atomic_write
from autotune.core.fingerprint import Json
from autotune.recording.folder import CALLS, COUNTS, FORMAT, VALUES

_FLUSH_SECONDS = 1.0
_SHARE_FOR_VALUES = 0.9  # The rest of the limit is kept for calls, which are small.


class Writer:
    """Lines and counts stay in memory until a thread of its own writes them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._log, self._pid = folder, folder / f"{os.urandom(8).hex()}{CALLS}", os.getpid()
        self._limit = settings.recording_limit()
        self._used = sum(path.stat().st_size for path in folder.rglob("*") if not path.name.startswith("."))
        self._lines: deque[str] = deque()
        self._written: object = None
        self._flushing = threading.Lock()
        self.counts: list[int] = []  # By the number of the call.
        self.us: dict[str, float] = {}  # By signature.
        self.add({"format": FORMAT})
        threading.Thread(target=self._flush_regularly, name="autotune-record", daemon=True).start()
        atexit.register(self.flush)
        if util := sys.modules.get("multiprocessing.util"):  # Its forked children end without exit handlers.
            util.Finalize(None, self.flush, exitpriority=0)

    def add(self, line: Mapping[str, Json]) -> bool:
        """Queue a line of the log. Returns whether there was room."""
        if has_room := self._reserve(len(text := json.dumps(line, separators=(",", ":")) + "\n"), self._limit):
            self._lines.append(text)
        return has_room

    def has(self, path: str) -> bool:
        return os.path.exists(self._folder / path)

    def has_room(self, size: int) -> bool:
        return self._reserve(0, _SHARE_FOR_VALUES * self._limit - size)

    def store(self, path: str, content: Json, files: Mapping[str, bytes]) -> None:
        """Write a JSON file, after the files of values that it names."""
        new = {f"{VALUES}/{name}": value for name, value in files.items() if not self.has(f"{VALUES}/{name}")}
        new[path] = json.dumps(content).encode()
        if self._reserve(sum(map(len, new.values())), _SHARE_FOR_VALUES * self._limit):
            with self._tolerating_errors():
                for name, value in new.items():
                    (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                    atomic_write(self._folder / name, value)

    def flush(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._flushing, self._tolerating_errors():
            counts = {"counts": list(self.counts), "us": dict(self.us)}
            if self._lines:
                self._folder.mkdir(parents=True, exist_ok=True)
                with self._log.open("a", encoding="ascii") as file:
                    file.write("\n" * bool(file.tell()))  # A full disk may have cut the last line short.
                    file.writelines(self._lines.popleft() for _ in range(len(self._lines)))
            if counts != self._written:
                atomic_write(self._log.with_suffix(COUNTS), json.dumps(counts, separators=(",", ":")).encode())
                self._written = counts

    def _flush_regularly(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            self.flush()

    def _reserve(self, size: int, limit: float) -> bool:
        if self._used + size > limit:
            self._warn(f"it has reached its limit of {self._limit >> 20:,} MiB, which {settings.RECORD_MIB} sets")
            return False
        self._used += size
        return True

    @contextlib.contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(str(error))

    def _warn(self, reason: str) -> None:
        log.warn(f"the recording in {self._folder} will be incomplete: {reason}", once=("recording", self._folder))
