"""Decides which measurements a run may reuse from an unfinished run.

Only finalists are measured again, so one outdated figure could hide the true winner. In doubt, nothing is reused.
"""

import contextlib
import dataclasses
import hashlib
import os
import platform
import re
from pathlib import Path

from autotune.base import log, settings
from autotune.core.config_set import ConfigView
from autotune.core.faults import CRASH_LIMIT
from autotune.core.fingerprint import digest
from autotune.core.results import Trial
from autotune.source.backup import FileGuard
from autotune.source.recipe import Recipe
from autotune.store.journal import Journal

_MOST_FILES = 20_000  # Listing more would delay the start.
_SOURCE = re.compile(
    r"(gnu)?makefile.*|cmake(lists|cache)\.txt|meson\.build|build|"
    r".*\.([ch](c|h|pp|xx|\+\+)?|[it]pp|tcc|cuh?|hip|cl|metal|in[cl]?|def|s|asm|f\d*|rs|py|sh|mk|cmake|ninja|bazel|bzl)",
    re.IGNORECASE,
)
# These differ from one login or job to the next, and no build reads them.
_INCIDENTAL = re.compile(
    r"_|OLDPWD|SHLVL|DISPLAY|LINES|COLUMNS|STY|(AUTOTUNE|DBUS|SLURM|SSH|TERM|TMUX|VSCODE|WINDOW|XDG).*"
)


def journal_path(guard: FileGuard, recipe: Recipe) -> Path:
    task = digest(repr([guard.path, hashlib.sha256(guard.original).hexdigest(), recipe.terms, platform.node()]))
    return settings.cache_dir() / "source" / f"{task}.journal"


def environment_id(guard: FileGuard, recipe: Recipe) -> str:
    """A hash of the environment variables, and of the sources around the file and the working folder."""
    variables = sorted(item for item in os.environ.items() if not _INCIDENTAL.fullmatch(item[0]))
    sources = [_sources(root, guard.path) for root in _roots(Path(recipe.folder), guard.path.parent)]
    return os.urandom(8).hex() if None in sources else digest(repr([variables, sources]))


def resumed(journal: Journal, allowed: ConfigView, maximize: bool) -> list[Trial]:
    """The successful trials in a journal. Failures are tried again, since people interrupt a run to fix their cause."""
    return [
        dataclasses.replace(record.trial(config), maximize=maximize)
        for record in journal.recovered.records.values()
        if record.status == "ok" and journal.recovered.crashes[record.id] < CRASH_LIMIT
        if (config := allowed.find(record.config, record.id)) is not None
    ]


def _roots(*folders: Path) -> list[Path]:
    """The folders to watch: their common parent, which may hold `src/`, unless that is the home folder or above."""
    common = Path(os.path.commonpath(folders))
    return sorted(set(folders)) if Path(os.path.expanduser("~")).is_relative_to(common) else [common]


def _sources(root: Path, tuned: Path) -> list[tuple[str, int, int]] | None:
    """The size and time of the other source and build files under `root`. None if there are too many to tell."""
    found, seen, tuned_status = [], 0, tuned.stat()
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if (seen := seen + len(folders) + len(names)) > _MOST_FILES:
            log.info(f"this run cannot be resumed: {root} has too many files to watch for changes")
            return None
        for path in (os.path.join(folder, name) for name in names if _SOURCE.fullmatch(name)):
            with contextlib.suppress(OSError):
                if not os.path.samestat(status := os.stat(path), tuned_status):
                    found.append((path, status.st_size, status.st_mtime_ns))
    return sorted(found)
