"""The interface that every check implements."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from autotune.core.results import Checked, Status
from autotune.runners.launcher import LoadedConfig, TrialLauncher

_LEAST_RECHECKS, _MOST_RECHECKS, _RECHECK_SECONDS = 4, 16, 0.05
# In a slice of a tuning: how often its winner is run again. All but the last slice leave that out.
most_rechecks: ContextVar[int | None] = ContextVar("most_rechecks", default=None)


class Unproven(str):
    """A problem that keeps a config from winning, but does not make it wrong."""

    status: Status


class Inexact(Unproven):
    """The config is not shown to give the baseline's bits."""

    status = "inexact"


class Disputed(Unproven):
    """The config differs from the commonest result, and nothing shows which is right."""

    status = "disputed"


class Check:
    """The steps of a check, in order. This base class passes every config, and serves for `check=False`."""

    needs_all = False  # Whether `review` needs every config that has passed, and not just the likely winners.
    no_majority = False  # After `review`: the configs disagree, and more configs might give a majority.
    was_in_vain = False  # After `recheck`: the check could not have failed.
    recheck_on: tuple[str, ...] = ()  # And the placeholder arguments that are to blame for that.

    def prepare(self, loaded: LoadedConfig) -> None:
        """Do what must come before a config's first run."""

    def judge(self, loaded: LoadedConfig, result: Any) -> str | None:
        """The problem with a config's first run, if there is any."""
        return None

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        """The problems that `review` can already find, now that the `fresh` configs have joined `configs`."""
        return self.review(fresh)

    def review(self, configs: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        """The problems that show only once all configs have run."""
        return {}

    def recheck(self, winner: LoadedConfig) -> str | None:
        """The problem with further runs of the config that is about to win, if there is any."""
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        """The kind of check that a config has passed."""
        return "none"

    def deviation(self, loaded: LoadedConfig) -> float | None:
        """A rechecked config's largest relative error, if the config was compared with a reference."""
        return None


def rechecks(least: int = 0) -> Iterator[int]:
    """The numbers of the winner's repeat runs, more if they are cheap. A data race shows only on some runs."""
    deadline = time.monotonic() + _RECHECK_SECONDS
    most = most_rechecks.get()
    for run in range(1, (_MOST_RECHECKS if most is None else max(most, least)) + 1):
        if run > _LEAST_RECHECKS and time.monotonic() > deadline:
            return
        yield run


def warn_unchecked(launcher: TrialLauncher, reason: str) -> None:
    launcher.warn(
        f"{reason}, so the check would pass a wrong config, or a kernel that did nothing. The winner is unchecked "
        "until it is tuned on real data, which happens when a placeholder argument gets real values, or by tune().",
        once="unchecked",
    )
