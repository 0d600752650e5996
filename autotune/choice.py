"""The config for a call, and how it was come by."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.backends import Candidate
from autotune.config import Config
from autotune.results import Report


@dataclass(frozen=True)
class Choice:
    config: Config
    report: Report
    lasting: bool = True  # False for a stopgap, which must not be remembered.

    @classmethod
    def unmeasured(cls, config: Config) -> Choice:
        return cls(config, Report(best=dict(config), trials=(), source="fallback", checked="none"))


Chosen = tuple[Choice, Candidate | None]  # With the built config, if choosing it meant building it.
