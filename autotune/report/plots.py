"""The three plots of one signature's trials."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from markupsafe import Markup

from autotune.base.text import assignments, bounded, clipped, count, duration, factor, headline, varying
from autotune.core.entry import Record
from autotune.report.svg import FAILURE_LANE, Frame, crosses, dots, label, tag, tooltip
from autotune.store.query import Stored, natural_order

_WIDE, _NARROW = (540, 230), (264, 190)
_MOST_TOOLTIPS = 128  # More marks than this overlap.
_MOST_GAINS, _MOST_VALUES = 32, 12
_LETTER_WIDTH = 6.5


def is_timed(record: Record) -> bool:
    return record.status == "ok" and record.us is not None and record.metric is None


class Plots:
    """The plots of an entry that has at least one timed trial. All three share the time axis."""

    def __init__(self, stored: Stored, *, tooltips: bool) -> None:
        self._tooltips = tooltips
        self._records = [record for record in stored.entry.records if record.status != "ok" or is_timed(record)]
        self._winner, self._has_failures = stored.winner, bool(stored.failures)
        self._names = varying([record.config for record in self._records])
        times = _times(self._records)
        self._fastest, self._slowest = min(times), max(times)

    def time_per_config(self) -> Markup:
        records = sorted(self._records, key=lambda record: (not is_timed(record), record.status, bounded(record.us)))
        frame = self._frame(len(records), _WIDE)
        is_sparse = self._tooltips and len(records) <= _MOST_TOOLTIPS
        marks = self._marks(frame, records, tooltips=is_sparse)
        spreads = "".join(_spread(frame, slot, record) for slot, record in enumerate(records) if is_sparse)
        marks = [tag("path", d=spreads, class_="spread"), *marks, *frame.numbers()]
        return frame.draw("ranks", "Time per config", "configs, fastest first", marks)

    def best_so_far(self) -> Markup:
        frame = self._frame(len(self._records), _WIDE)
        best, path, gains = math.inf, "", []
        for slot, record in enumerate(self._records):
            if is_timed(record) and (us := bounded(record.us)) < best:
                best, x, y = us, frame.x(slot), frame.y(us)
                path += f"H{x:.1f}V{y:.1f}" if path else f"M{x:.1f} {y:.1f}"
                gains += [(slot, record)] if record is not self._winner else []
        marks = [
            tag("path", d=f"{path}H{frame.x(frame.slots - 0.5):.1f}", class_="best"),
            *self._marks(frame, self._records, tooltips=False, tone="faint"),
            *(self._mark(frame, slot, record) for slot, record in gains if len(gains) <= _MOST_GAINS),
            *frame.numbers(),
        ]
        return frame.draw("progress", "Best so far", "trials, in order", marks)

    def effects(self) -> list[Markup]:
        """One panel for each parameter that varies, the most influential first."""
        panels = [self._effect(name) for name in self._names]
        return [panel for _, panel in sorted(panels, key=lambda each: -each[0])]

    def _effect(self, name: str) -> tuple[float, Markup]:
        groups = _by_value(self._records, name)
        frame = self._frame(len(groups), _NARROW)
        letters = min(max(len(value) for value, _ in groups), max(int(frame.step / _LETTER_WIDTH) - 1, 7))
        every = math.ceil((letters + 0.5) * _LETTER_WIDTH / frame.step)
        marks, bests = [], []
        for slot, (value, records) in enumerate(groups):
            x, times = frame.x(slot), _times(records)
            if slot % every == 0:
                marks.append(label(clipped(value, letters), x, frame.bottom + 16))
            if failed := len(records) - len(times):
                tip = f"{name}={clipped(value, 200)}: {failed} of {len(records)} failed"
                marks.append(label(str(failed), x, FAILURE_LANE + 4, tip=tip, class_="failures"))
            if times:
                bests.append(min(times))
                won = any(record is self._winner for record in records)
                marks.append(_range(frame, x, times, f"{name}={value}", won=won))
        ratio = max(bests) / min(bests)
        x_name = clipped(name, 20) + (f" ({factor(ratio)})" if len(bests) > 1 else "")
        return ratio, frame.draw("effect", f"Effect of {name}", x_name, marks)

    def _marks(self, frame: Frame, records: Sequence[Record], *, tooltips: bool, tone: str = "ok") -> list[str]:
        if tooltips:
            marks = [self._mark(frame, *each) for each in enumerate(records) if each[1] is not self._winner]
        else:
            points = defaultdict(list)
            for slot, record in enumerate(records):
                points[record.status].append((frame.x(slot), frame.y(record.us) if is_timed(record) else FAILURE_LANE))
            marks = [dots(points.pop("ok"), tone), *(crosses(each, status) for status, each in points.items())]
        return marks + [self._mark(frame, *each) for each in enumerate(records) if each[1] is self._winner]

    def _mark(self, frame: Frame, slot: int, record: Record) -> str:
        config, x = clipped(assignments(record.config, self._names or None), 300), frame.x(slot)
        if record.status != "ok":
            return crosses([(x, FAILURE_LANE)], record.status, f"{config}\n{record.status}: {headline(record.message)}")
        tone = "winner" if record is self._winner else "ok"
        return dots([(x, frame.y(record.us))], tone, f"{config}\n{duration(record.us)}")

    def _frame(self, slots: int, size: tuple[int, int]) -> Frame:
        return Frame(self._fastest, self._slowest, slots, *size, self._has_failures)


def _times(records: Sequence[Record]) -> list[float]:
    return [bounded(record.us) for record in records if is_timed(record)]


def _spread(frame: Frame, slot: int, record: Record) -> str:
    if not is_timed(record) or not record.spread_us:
        return ""
    us, half = bounded(record.us), bounded(record.spread_us) / 2
    low, high = frame.y(max(us - half, frame.fastest / 1.02)), frame.y(min(us + half, frame.slowest * 1.02))
    return f"M{frame.x(slot):.0f} {low:.0f}V{high:.0f}"


def _range(frame: Frame, x: float, times: Sequence[float], title: str, *, won: bool) -> Markup:
    best, median, worst = min(times), statistics.median(times), max(times)
    half = min(frame.step * 0.3, 9.0)
    facts = f"best {duration(best)}, median {duration(median)}, worst {duration(worst)}"
    return tag(
        "g",
        tooltip(f"{clipped(title, 200)}: {count(len(times), 'config')}\n{facts}"),
        tag("rect", x=x - half, y=frame.y(worst), width=2 * half, height=frame.y(best) - frame.y(worst), rx=2),
        tag("path", d=f"M{x - half:.1f} {frame.y(median):.1f}h{2 * half:.1f}", class_="median"),
        dots([(x, frame.y(best))], "winner" if won else "ok"),
    )


def _by_value(records: Sequence[Record], name: str) -> list[tuple[str, list[Record]]]:
    """The records grouped by a parameter's value, in order. With many values, adjacent values share a group."""
    groups = defaultdict(list)
    for record in records:
        groups[str(record.config.get(name, "-"))].append(record)
    values = sorted(groups, key=lambda value: natural_order(groups[value][0].config.get(name)))
    length = math.ceil(len(values) / _MOST_VALUES)
    return [
        (run[0] if len(run) == 1 else f"{run[0]}…{run[-1]}", [record for value in run for record in groups[value]])
        for run in (values[start : start + length] for start in range(0, len(values), length))
    ]
