"""Whether a config's answer is right. The mechanisms are the profiler's; these apply the decorator's options."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.core.results import Checked
from autotune.runners.launcher import LoadedConfig

_LEAST_RECHECKS, _MOST_RECHECKS, _RECHECK_SECONDS = 4, 16, 0.05


class Check:
    """The steps of a check, in order. As it stands it passes everything, which is `check=False`."""

    needs_all = False  # Whether `review` needs every config that has passed, and not just the likely winners.
    no_majority = False  # After `review`: the entrants disagree, and more of them might settle it.

    def prepare(self, loaded: LoadedConfig) -> None:
        """Before an entrant's first run."""

    def judge(self, loaded: LoadedConfig, result: Any) -> str | None:
        """What is wrong with its first run, if anything."""
        return None

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        """What `review` can already tell, when the `fresh` entrants have joined."""
        return self.review(fresh)

    def review(self, configs: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        """What turns out to be wrong once all have run."""
        return {}

    def recheck(self, winner: LoadedConfig) -> str | None:
        """What is wrong with further runs of the one about to win."""
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        """What vouches for an entrant that passed."""
        return "none"

    def deviation(self, loaded: LoadedConfig) -> float | None:
        """How far one that was rechecked is from the reference, if it was compared with one."""
        return None


def rechecks() -> Iterator[int]:
    """A race shows on some runs only, so the winner gets several, and more if they are cheap."""
    deadline = time.monotonic() + _RECHECK_SECONDS
    for run in range(1, _MOST_RECHECKS + 1):
        if run > _LEAST_RECHECKS and time.monotonic() > deadline:
            return
        yield run
