"""Errors in what the user gave: a file or an option that cannot be used, or a name that does not exist."""

import difflib
from collections.abc import Collection, Iterable


def require_known(names: Iterable[str], known: Collection[str], where: str, what: str) -> None:
    """Raise for the first unknown name, as in: key names 'n_elemnts', which is not an argument of add."""
    for name in names:
        if name not in known:
            raise ValueError(f"{where} names {name!r}, which is not {what}. {suggestion(name, known)}")


def suggestion(name: str, known: Collection[str]) -> str:
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Valid names: {', '.join(known) or 'none'}."


class BadInput(ValueError):
    """A file or an option that cannot be used. The message says where and why."""


def first_line(message: object) -> str:
    return str(message).partition("\n")[0]
