"""Rewrites a user's file during tuning, and restores it whatever happens.

The file is written in place, which keeps its links, owner and permissions. Meanwhile two files lie beside it: a backup,
which is a plain copy, and a ledger. The ledger gets a line before and after each write, with the hashes of the contents
that our writes could leave. Any other content is someone's edit, and is never overwritten.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import time
from pathlib import Path
from typing import BinaryIO

from autotune.base import log
from autotune.base.files import LockHeld, lock_open_file, sync

LARGEST_FILE_BYTES = 8 << 20

_FORMAT = 1
_COARSEST_TICK_SECONDS = 2.5  # FAT counts in twos.
_ADVICE = "Compare the two, put the file as you want it, and delete the backup."


class FileConflict(OSError):
    """Another run is tuning the file, or someone has edited it. The file has been left as it is."""


class FileGuard:
    """Entering locks the file against other runs and undoes what a killed run left. Leaving restores the file."""

    original: bytes

    def __init__(self, path: Path) -> None:
        self._given, self.path = path.absolute(), Path(os.path.realpath(path))
        self.backup = self.path.with_name(f"{self.path.name}.autotune-backup")
        self._ledger_path = self.path.with_name(f"{self.path.name}.autotune-ledger")
        self._ledger: BinaryIO | None = None
        self._is_written = False
        self._open_files = contextlib.ExitStack()

    def __enter__(self) -> FileGuard:
        _require_source_file(self._given)
        with contextlib.ExitStack() as self._open_files:
            # This lock covers hard links. The ledger's covers NFS, and an editor that saves by renaming.
            with contextlib.suppress(_NoLocks):
                self._lock(self._open_files.enter_context(self.path.open("rb")))
            self.original = self._content = self.path.read_bytes()
            if os.path.lexists(self.backup) or os.path.lexists(self._ledger_path):
                self._recover()
            self._open_files = self._open_files.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._open_files:
            self.restore()

    def write(self, content: bytes) -> None:
        self.require_unedited()
        # A build may delete the ledger or the backup, so both are checked each time.
        if self._ledger is None or not self._ledger_path.exists():
            self._ledger = self._open_ledger(os.O_EXCL)
        if not self.backup.exists():
            self._back_up()
        self._note(self._content, _overlaid(self._content, content), content)
        self._overwrite(content)
        self._note(content)

    def require_unedited(self) -> None:
        if Path(os.path.realpath(self._given)) != self.path:
            raise FileConflict(f"{self._given} no longer leads to {self.path}, which was being tuned")
        if _read(self.path) != self._content:
            raise self._edited("during tuning")

    def restore(self) -> None:
        if self._ledger is None:
            return
        if not self._is_written:
            return self.keep()
        if _read(self.path) == self.original:  # Perhaps by somebody's checkout.
            self._content = self.original
        elif not self.backup.exists():
            with contextlib.suppress(OSError):
                self._back_up()
        with contextlib.suppress(OSError):  # A full disk must not stop the restore.
            self._note(self._content, _overlaid(self._content, self.original))
        try:
            self._overwrite(self.original)
        except FileConflict:
            self._ledger_path.unlink(missing_ok=True)  # The backup alone stops later runs, until the user deletes it.
            self._ledger = None
            raise
        except OSError as problem:
            reason = f"cannot restore {self.path}: {problem.strerror}. The next run will, from {self.backup}"
            raise OSError(problem.errno, reason) from None
        self.keep()

    def keep(self) -> None:
        """Accept the file's present content as final, and remove the backup and the ledger."""
        self.backup.unlink(missing_ok=True)
        _sync_folder(self.path.parent)  # A backup that outlived its ledger would stop the next run.
        self._ledger_path.unlink(missing_ok=True)
        self._ledger, self.original, self._is_written = None, self._content, False

    def _recover(self) -> None:
        had_ledger = self._ledger_path.exists()
        ledger = self._open_ledger()
        last = _last_line(self._ledger_path)
        if not had_ledger:
            self._ledger_path.unlink()
        backup = _read(self.backup)
        if backup is None and last.get("original") not in (None, _hash(self._content)):
            log.warn(f"a run on {self.path} did not finish, and its backup is gone; taking the file as it is")
        # With nothing in the ledger, the run died while it made its backup.
        if backup is None or (had_ledger and not ledger.seek(0, os.SEEK_END)):
            return self.keep()
        if backup != self._content:
            if last.get("format", _FORMAT) != _FORMAT:
                raise FileConflict(f"{self.backup} is from another release, which has to recover {self.path}")
            if not isinstance(ours := last.get("ours"), list) or _hash(self._content) not in ours:
                self._ledger_path.unlink(missing_ok=True)
                raise self._edited("since a run that did not finish")
            if last.get("original") != _hash(backup):
                raise FileConflict(f"{self.path} holds a candidate, but {self.backup} has changed. {_ADVICE}")
        self._ledger, self.original, self._is_written = ledger, backup, True
        self.restore()
        log.warn(f"recovered {self.path} from {self.backup}, which was left by a run that did not finish")

    def _open_ledger(self, flags: int = 0) -> BinaryIO:
        try:
            descriptor = os.open(self._ledger_path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | flags, 0o666)
        except FileExistsError:
            raise self._busy() from None
        except OSError as problem:
            raise OSError(problem.errno, f"cannot keep a backup beside {self.path}: {problem.strerror}") from None
        ledger = self._open_files.enter_context(os.fdopen(descriptor, "rb+", buffering=0))
        try:
            self._lock(ledger)
        except _NoLocks:
            if flags:
                self._ledger_path.unlink()
            raise
        return ledger

    def _lock(self, file: BinaryIO) -> None:
        try:
            lock_open_file(file)
        except LockHeld:
            raise self._busy() from None
        except OSError as problem:
            raise _NoLocks(f"cannot lock {self.path} against other runs: {problem.strerror}") from None

    def _back_up(self) -> None:
        mode = stat.S_IMODE(self.path.stat().st_mode) & 0o777 if self.path.exists() else 0o600
        with open(self.backup, "xb", buffering=0, opener=lambda path, flags: os.open(path, flags, mode)) as file:
            try:
                _write_all(file, self.original)
                os.fsync(file.fileno())
            except OSError:
                self.backup.unlink()
                raise
        _sync_folder(self.path.parent)

    def _note(self, *contents: bytes) -> None:
        assert self._ledger is not None
        line = {"format": _FORMAT, "original": _hash(self.original), "ours": [*map(_hash, contents)]}
        _write_all(self._ledger, f"\n{json.dumps(line)}".encode())  # The line before may have been cut short.
        os.fsync(self._ledger.fileno())

    def _overwrite(self, content: bytes) -> None:
        if not self.path.is_file():
            raise self._edited("during tuning")
        with _open_to_write(self.path) as file:
            # Compared through the descriptor that writes, which cannot harm a file that is later saved by renaming.
            if file.read() != self._content:
                raise self._edited("during tuning")
            self._is_written = True
            try:
                file.seek(0)
                _write_all(file, content)
                file.truncate()
            except OSError:
                file.seek(0)
                self._content = file.read()  # Half written, but by us.
                raise
            self._content = content
            os.fsync(file.fileno())
            _make_newest(file.fileno())

    def _edited(self, when: str) -> FileConflict:
        backup = _read(self.backup)
        if backup is None or backup == _read(self.path):
            return FileConflict(f"{self.path} was changed {when}, and is left as it is")
        return FileConflict(
            f"{self.path} was changed {when}, and is left as it is: it may still hold a candidate's values. "
            f"What it held before tuning is in {self.backup}. {_ADVICE}"
        )

    def _busy(self) -> FileConflict:
        return FileConflict(f"another run is tuning {self.path}")


class _NoLocks(OSError):
    pass


def _require_source_file(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"{path} is larger than {LARGEST_FILE_BYTES >> 20} MiB; move the constants to a header")


def _open_to_write(path: Path) -> BinaryIO:
    try:
        return path.open("rb+", buffering=0)
    except PermissionError:
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise
    path.chmod(status.st_mode | stat.S_IWUSR)  # Permission is needed only to open it.
    try:
        return path.open("rb+", buffering=0)
    finally:
        path.chmod(status.st_mode)


def _write_all(file: BinaryIO, content: bytes) -> None:
    while content:  # A disk that is filling takes a part, and refuses only the next write.
        content = content[file.write(content) :]


def _make_newest(descriptor: int) -> None:
    """Give a file the next tick of the file system's clock, since `make` ignores a change in the tick of its output.

    A time in the future would also work, but would make the next output look stale.
    """
    written, deadline, pause = os.fstat(descriptor).st_mtime_ns, time.monotonic() + _COARSEST_TICK_SECONDS, 0.001
    while os.fstat(descriptor).st_mtime_ns <= written and time.monotonic() < deadline:
        time.sleep(pause)
        os.utime(descriptor)
        pause = min(2 * pause, 0.05)


def _last_line(ledger: Path) -> dict[str, object]:
    for line in reversed((_read(ledger) or b"").splitlines()):
        with contextlib.suppress(ValueError):  # A truncated line means that its write never began.
            if isinstance(parsed := json.loads(line), dict):
                return parsed
    return {}


def _overlaid(old: bytes, new: bytes) -> bytes:
    """The file's content between the write and the truncation."""
    return new + old[len(new) :]


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        sync(folder)
