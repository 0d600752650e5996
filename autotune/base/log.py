"""The `autotune` logger. Warnings are logged too, so that no warnings filter can turn one into an exception."""

import logging
from collections.abc import Hashable

from autotune.base import settings

logger = logging.getLogger("autotune")

_warned: set[Hashable] = set()
_applied_level: str | None = None


def info(message: str) -> None:
    _apply_settings()
    logger.info("%s", message)


def warn(message: str, *, once: Hashable = None) -> None:
    """Warn; with `once`, only the first time that this value is given."""
    if once is None or once not in _warned:
        _warned.add(once)
        _apply_settings()
        logger.warning("%s", message)


def _apply_settings() -> None:
    global _applied_level
    level = settings.log_level()
    if level == _applied_level:
        return
    _applied_level = level
    try:
        logger.setLevel(int(level) if level and level.isdecimal() else level or logging.NOTSET)
    except ValueError:
        logger.warning("AUTOTUNE_LOG=%s is not a level; use DEBUG, INFO, WARNING or ERROR", level)
    if level and not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("autotune: %(message)s"))
        logger.addHandler(handler)
