"""Serves Triton's cache from the folder that `AUTOTUNE_BINARIES` names, through Triton's public hooks."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from triton import knobs

from autotune.backends.triton.binaries.caches import CacheInFront, is_drivers_helper, key_of_file
from autotune.backends.triton.binaries.folder import Binaries, Damaged
from autotune.base import log, settings
from autotune.base.errors import BadInput
from autotune.base.text import clipped

_damaged: dict[str, str] = {}  # By key: what is wrong with a binary's files.


class ServingCache(CacheInFront):
    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            paths = _paths(self.key, filename)
        except Damaged as problem:
            paths, _damaged[self.key] = None, str(problem)
        return paths or super().get_group(filename)

    def get_file(self, filename: str) -> str | None:
        try:
            if paths := _paths(key_of_file(self.key, filename), filename):
                return paths[filename]
            if is_drivers_helper(filename) and (binaries := _current()):
                raise Damaged(f"{binaries.folder} has none for this Triton and this Python")
        except Damaged as problem:
            _warn(f"Triton's {filename}", str(problem), cause="missing")
        return super().get_file(filename)


def install() -> None:
    ServingCache.install()
    knobs.compilation.listener = functools.partial(_after_compile, knobs.compilation.listener)


def _current() -> Binaries | None:
    return _read(folder) if (folder := settings.binaries()) else None


@functools.cache
def _read(folder: Path) -> Binaries | None:
    try:
        return Binaries(folder)
    except BadInput as problem:
        log.warn(f"{problem}. Kernels are compiled as usual ({settings.BINARIES}).", once=(folder, "binaries"))
        return None


def _paths(key: str, filename: str) -> dict[str, str] | None:
    if (binaries := _current()) is None or (item := binaries.items.get(key)) is None or filename not in item.files:
        return None
    return binaries.paths(item)


def _after_compile(previous: Callable[..., None] | None, **event: Any) -> None:
    """Triton calls this for each binary that it has compiled, or found in a cache."""
    source, group = event["src"], event["metadata_group"]
    module = getattr(getattr(source, "fn", None), "__module__", None)
    is_users = module is not None and not module.startswith("torch._inductor")  # Inductor has caches of its own.
    if is_users and (binaries := _current()) and not Path(next(iter(group.values()))).is_relative_to(binaries.folder):
        _explain(binaries, source, event["metadata"])
    if previous is not None:
        previous(**event)


def _explain(binaries: Binaries, source: Any, metadata: Mapping[str, Any]) -> None:
    from autotune.backends.triton.binaries.facts import differences, facts_of  # It imports torch.

    name = source.name
    stored = [item.facts for item in binaries.items.values() if item.kernel == name and item.facts]
    if problem := _damaged.get(ServingCache.key_for(metadata["hash"])):
        _warn(name, problem, cause="damaged")
    elif not stored:
        _warn(name, f"{binaries.folder} has no binary of it. Was it recorded, with exec --all?", cause="absent")
    else:
        try:
            found = differences(facts_of(source, metadata), stored)
        except (AttributeError, KeyError, TypeError, ValueError):  # A release that we do not know must still launch.
            found = {}
        clauses = clipped("; ".join(found.values()), 400) or "Triton's key for it differs"
        _warn(name, f"unlike the nearest binary in {binaries.folder}, {clauses}", cause=next(iter(found), ""))


def _warn(subject: str, reason: str, cause: str) -> None:
    message = f"{subject} is not precompiled, and is compiled as usual: {reason} ({settings.BINARIES})"
    log.warn(message, once=(settings.binaries(), subject, cause))
