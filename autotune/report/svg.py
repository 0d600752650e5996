"""The SVG elements that plots are drawn from. Colours are CSS classes, so the style sheet has both themes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup, escape

from autotune.base.text import bounded, duration, printable

Point = tuple[float, float]

LEFT, FAILURE_LANE = 62.0, 12.0
_MARK_GRID = 3  # Of marks that fall in one square this wide, one is drawn.


@dataclass(frozen=True)
class Frame:
    """A plot's axes: time upwards on a log scale, below a lane for failures, and equal slots sideways."""

    fastest: float
    slowest: float
    slots: int
    width: int
    height: int
    has_failures: bool

    @property
    def bottom(self) -> float:
        return self.height - 38.0

    @property
    def step(self) -> float:
        return (self.width - LEFT - 14) / self.slots

    def x(self, slot: float) -> float:
        return LEFT + (slot + 0.5) * self.step

    def y(self, us: float | None) -> float:
        low, high = self._range
        top = FAILURE_LANE + 20 * self.has_failures
        return self.bottom - (self.bottom - top) * math.log(bounded(us) / low) / math.log(high / low)

    def draw(self, kind: str, title: str, x_name: str, *marks: str | Iterable[str]) -> Markup:
        ticks = [(self.y(us), duration(us)) for us in _round_times(*self._range)]
        ticks += [(FAILURE_LANE, "failed")] * self.has_failures
        return picture(
            kind,
            title,
            (self.width, self.height),
            tag("path", d="".join(f"M{LEFT:.0f} {y:.1f}H{self.width - 8}" for y, _ in ticks), class_="grid"),
            (label(text, LEFT - 8, y + 4, "end") for y, text in ticks),
            label(x_name, self.x(self.slots / 2 - 0.5), self.height - 4.0, class_="axis"),
            *marks,
        )

    def numbers(self) -> Iterator[Markup]:
        """The labels that number the slots from 1."""
        every = next(step for power in range(12) for lead in (1, 2, 5) if (step := lead * 10**power) * 8 >= self.slots)
        for number in sorted({1, *range(every, self.slots + 1, every)}):
            yield label(f"{number:,}", self.x(number - 1), self.bottom + 16)

    @property
    def _range(self) -> tuple[float, float]:
        margin = max((self.slowest / self.fastest) ** 0.06, 1.02)
        return self.fastest / margin, self.slowest * margin


def tag(element: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An SVG element. `class_` is written as `class`, `text_anchor` as `text-anchor`, and None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_joined(f"{value:.1f}" if type(value) is float else str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{_joined(children)}</{element}>")


def _joined(content: str | Iterable[Any]) -> str:
    if not isinstance(content, str):
        return "".join(map(_joined, content))
    return content if isinstance(content, Markup) else escape(printable(content, keep="\n\t"))


def picture(kind: str, title: str, size: Sequence[float], *marks: str | Iterable[str]) -> Markup:
    return tag("svg", *marks, viewBox=f"0 0 {size[0]:.0f} {size[1]:.0f}", class_=kind, role="img", aria_label=title)


def label(text: str, x: float, y: float, anchor: str = "middle", tip: str = "", class_: str | None = None) -> Markup:
    return tag("text", text, tooltip(tip), x=x, y=y, text_anchor=anchor, class_=class_)


def tooltip(text: str) -> str:
    return tag("title", text) if text else ""


def dots(points: Iterable[Point], class_: str, tip: str = "") -> str:
    return _marks(points, "h0", f"dots {class_}", tip)


def crosses(points: Iterable[Point], class_: str, tip: str = "") -> str:
    return _marks(points, "m-3-3 6 6m0-6-6 6", f"crosses {class_}", tip)


def _marks(points: Iterable[Point], shape: str, class_: str, tip: str) -> str:
    apart = {(x // _MARK_GRID, y // _MARK_GRID): (x, y) for x, y in points}
    path = "".join(f"M{x:.0f} {y:.0f}{shape}" for x, y in apart.values())
    return tag("path", tooltip(tip), d=path, class_=class_) if path else ""


def _round_times(low: float, high: float) -> list[float]:
    """Two to six round values in the range."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    if high / low > 5:
        for leads in (1, 2, 5), (1, 3), (1,):
            ticks = [us for power in decades for lead in leads if low <= (us := lead * 10.0**power) <= high]
            if len(ticks) <= 6:
                break
        return ticks[:: math.ceil(len(ticks) / 6)]
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit * 5.5 >= high - low)
    return [step * times for times in range(math.ceil(low / step), math.floor(high / step) + 1)]
