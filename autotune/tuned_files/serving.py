"""The tuned files named by `AUTOTUNE_CONFIGS`, as a kernel consults them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from autotune.cache.entry import Key
from autotune.config import Config
from autotune.fingerprint import Json
from autotune.results import Report

if TYPE_CHECKING:
    from autotune.subject import Case


def serve(case: Case) -> Iterator[tuple[Config, Report]]:
    """The configs that the files give for this call and that it may use, fastest first."""
    return iter(())


def winners_of(kernel: str) -> Iterator[tuple[Key, Mapping[str, Json]]]:
    """The key and encoded config of every row for a kernel of this name, whatever its code, device or signature."""
    return iter(())
