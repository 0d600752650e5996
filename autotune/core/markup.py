"""HTML and SVG in which a string is text unless it was built here."""

from __future__ import annotations

import html
from collections.abc import Iterable

from autotune.base.text import printable


class Markup(str):
    """Already escaped. Any operation on it gives a plain string, which would be escaped again."""


def tag(element: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`class_` is written as `class`, and `text_anchor` as `text-anchor`. An attribute that is None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(f"{value:.1f}" if type(value) is float else str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{joined(*children)}</{element}>")


def joined(*children: str | Iterable[str]) -> Markup:
    return Markup("".join(_escaped(child) if isinstance(child, str) else joined(*child) for child in children))


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text, keep="\n\t"))
