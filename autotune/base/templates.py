"""Renders the package's HTML templates, in which every value is escaped unless it is `Markup`."""

import functools

import jinja2
from markupsafe import Markup

from autotune.base import text


def render(name: str, /, **values: object) -> str:
    """`name` is the template's path inside the package."""
    return _environment().get_template(name).render(values)


def _printable(value: object) -> object:
    return value if isinstance(value, Markup) else text.printable(str(value), keep="\n\t")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune", ""),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (text.clipped, text.duration, text.factor, text.headline)}
    return environment
