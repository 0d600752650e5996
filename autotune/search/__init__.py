"""Which configs to try next. A strategy does no I/O, and knows no backend."""

from __future__ import annotations

from typing import Protocol

from autotune.config import Config
from autotune.results import Trial


class Search(Protocol):
    """Built from the configs and a test of which are allowed, which it applies only to those it would propose."""

    def ask(self, count: int) -> list[Config]:
        """Configs never proposed before: `count`, or more if feedback cannot change them. Empty when done."""

    def tell(self, trial: Trial) -> None:
        """How a proposed config fared."""
