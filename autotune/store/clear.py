"""Removes entries from a cache folder, which may hold the user's own files and be in use by other processes."""

import contextlib
import re
import stat
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.base.files import LockHeld, file_lock
from autotune.core.entry import DamagedEntry, Key, NewerFormat
from autotune.store.cache import COMMIT_LOCK, COMMIT_TIMEOUT_SECONDS, FileStore
from autotune.store.query import Filter, Stored, children, kernel_folders, read_in_place

# An entry's own files, or a draft of the entry. Earlier releases left drafts under the first form.
_OUR_NAME = re.compile(
    r"([0-9a-f]{16})\.(?:json|lock|journal|[0-9a-f]{16}\.tmp)|\.([0-9a-f]{16})\.json\.[0-9a-f]{8}\.tmp"
)
_ENTRY_START = b'{"format":0,"kernel":'
_JOURNAL_START = b'{"format": '


@dataclass
class Cleared:
    entries: list[Path] = field(default_factory=list)
    leftovers: list[Path] = field(default_factory=list)  # Damaged entries, drafts, journals and locks with no entry.
    kept: dict[Path, str] = field(default_factory=dict)  # Each with the reason.
    failed: dict[Path, str] = field(default_factory=dict)


class _Keep(Exception):
    pass


def clear(root: Path, found: Sequence[Stored], wanted: Filter, *, stale: bool, dry_run: bool) -> Cleared:
    """Remove the `found` entries that `wanted` admits, each with its lock, journal and drafts."""
    known, cleared = {each.path: each for each in found}, Cleared()
    for folder in kernel_folders(root):
        is_touched = False
        for path, files in _by_entry(folder).items():
            if stored := known.get(path):
                removable = files if wanted.admits(stored.entry.key) and (stored.stale or not stale) else []
            else:  # A journal with no entry is not stale, since its tuning may be resumed.
                journals = [file for file in files if stale and _is_journal(file)]
                removable = [file for file in files if _may_be_wanted(path, wanted) and file not in journals]
            if not removable:
                continue
            try:
                _remove(path, removable, stored, dry_run=dry_run)
            except LockHeld:
                cleared.kept[path] = "it is being tuned"
            except _Keep as reason:
                cleared.kept[path] = str(reason)
            except OSError as error:
                cleared.failed[path] = error.strerror or str(error)
            else:
                is_touched = True
                (cleared.entries if stored else cleared.leftovers).extend([path] if stored else removable)
        if is_touched and not dry_run:
            _remove_unused_commit_lock(folder)
    if wanted == Filter() and not stale:
        _remove_source_journals(root / "source", cleared, dry_run=dry_run)
    return cleared


def _remove_source_journals(folder: Path, cleared: Cleared, *, dry_run: bool) -> None:
    """Remove the header tuner's journals, which have no locks. A run that loses its journal only cannot be resumed."""
    for path in [] if folder.is_symlink() else children(folder):
        try:
            if _OUR_NAME.fullmatch(path.name) and _is_journal(path) and _is_ours(path):
                if not dry_run:
                    path.unlink(missing_ok=True)
                cleared.leftovers.append(path)
        except OSError as error:
            cleared.failed[path] = error.strerror or str(error)


def _by_entry(folder: Path) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in children(folder):
        if match := _OUR_NAME.fullmatch(path.name):
            groups[folder / f"{match[1] or match[2]}.json"].append(path)
    return groups


def _may_be_wanted(path: Path, wanted: Filter) -> bool:
    """Whether a filter may admit a file that has no readable entry, judging by its path alone."""
    if wanted.device is not None or wanted.compiler is not None or not path.stem.startswith(wanted.ids or ""):
        return False
    key = Key(kernel=wanted.kernel or "", code=path.parent.name[-16:], device="", compiler="", signature={})
    return wanted.kernel is None or FileStore(path.parents[1]).path(key).parent == path.parent


def _remove(path: Path, files: Sequence[Path], stored: Stored | None, *, dry_run: bool) -> None:
    lock, commit_lock = path.with_suffix(".lock"), path.with_name(COMMIT_LOCK)
    if path.parent.is_symlink():
        raise _Keep("its folder is a link")
    for file in (*files, commit_lock):
        if not _is_ours(file):
            raise _Keep(f"{file.name} was not written by autotune")
    if dry_run:
        with file_lock(lock, timeout=0) if lock.exists() else contextlib.nullcontext():
            return _require_unchanged(path, stored)
    _require_unchanged(path, stored)  # Before the locks too, since taking one creates its file.
    with file_lock(lock, timeout=0), file_lock(commit_lock, timeout=COMMIT_TIMEOUT_SECONDS):
        _require_unchanged(path, stored)
        for file in [*(file for file in files if file != lock), lock]:
            file.unlink(missing_ok=True)


def _require_unchanged(path: Path, stored: Stored | None) -> None:
    try:
        present = read_in_place(path)
    except DamagedEntry:
        return
    except NewerFormat:
        raise _Keep("it is from a newer release") from None
    if present and (stored is None or present.revision != stored.entry.revision):
        raise _Keep("it has just been tuned")


def _remove_unused_commit_lock(folder: Path) -> None:
    # The folder itself stays: a process that has just made sure of it would fail to lock there, and tune unguarded.
    lock = folder / COMMIT_LOCK
    with contextlib.suppress(OSError), file_lock(lock, timeout=0):
        if not _by_entry(folder):
            lock.unlink()


def _is_ours(path: Path) -> bool:
    """Whether a file's content, and not just its name, shows that autotune wrote it. A crash may have truncated it."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return False
        with path.open("rb") as file:
            start = file.read(256)
    except FileNotFoundError:
        return True
    if path.suffix == ".lock":
        return not start
    if _is_journal(path):
        return _JOURNAL_START.startswith(start.strip(b"\n\0")[: len(_JOURNAL_START)])
    start = re.sub(rb"\d+", b"0", re.sub(rb"[\s\0]|^\xef\xbb\xbf", b"", start))
    return _ENTRY_START.startswith(start[: len(_ENTRY_START)]) or _is_readable(path)


def _is_readable(path: Path) -> bool:
    try:
        return read_in_place(path) is not None
    except (DamagedEntry, NewerFormat):
        return False


def _is_journal(path: Path) -> bool:
    return path.suffix == ".journal"
