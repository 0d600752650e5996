"""The plot of winners across signatures, which shows how each winning config performs on the other signatures."""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from autotune.base.text import assignments, best_of, bounded, clipped, count, duration, factor, names_in, varying
from autotune.core.entry import Record
from autotune.report.plots import is_timed
from autotune.report.svg import crosses, dots, label, picture, tag, tooltip
from autotune.store.query import Stored

SHADES = (1.02, 1.1, 1.25, 1.5)  # The slowdowns at which a cell's colour changes.

_WIDTH, _ROW, _LINE, _LETTER_WIDTH = 1100, 24.0, 15.0, 6.9
_MOST_ROWS, _MOST_LABEL_LINES, _MOST_LINKS = 12, 6, 100


class WinnerGrid:
    """The grid for entries that differ only in their signatures. `names` are the parts of the signature that vary."""

    def __init__(self, group: Sequence[Stored], names: Sequence[str]) -> None:
        self._group, self._names = group, names
        self._records = [{record.id: record for record in each.entry.records} for each in group]
        self._configs = {each.winner.id: each.winner.config for each in group if each.winner}
        self.wins = Counter(each.winner.id for each in group if each.winner)

    def compromise(self) -> str:
        """A sentence on what it would cost to use one config for all signatures."""
        timed = [column for column, each in enumerate(self._group) if each.winner and is_timed(each.winner)]
        if len(timed) < 2:
            return ""
        slowdowns = {id: [self._slowdown(id, column) or math.inf for column in timed] for id in self._records[timed[0]]}
        id = min(slowdowns, key=lambda id: sum(map(math.log, slowdowns[id])))
        if math.inf in slowdowns[id]:
            return "No single config passed for every signature."
        mean, worst = statistics.geometric_mean(slowdowns[id]), max(slowdowns[id])
        config = clipped(best_of(self._records[timed[0]][id].config), 200)
        return (
            f"The best single config, {config}, takes {factor(mean)} the winner's time "
            f"on geometric average, and {factor(worst)} at worst."
        )

    def plot(self) -> Markup:
        most = {id for id, _ in self.wins.most_common(_MOST_ROWS)}
        shown = [id for id in self.wins if id in most]  # In the order of their first wins, which makes a staircase.
        configs = [self._configs[id] for id in shown]
        parameters = varying(configs) or names_in(configs)
        rows = [clipped(" · ".join(str(config.get(name, "-")) for name in parameters), 44) for config in configs]
        others = [count(len(self.wins) - len(shown), "other")] if len(self.wins) > len(shown) else []
        facts = [clipped(name, 24) for name in self._names[:_MOST_LABEL_LINES]]
        left = 14 + _LETTER_WIDTH * max(map(len, [*rows, *others, *facts, "best time"]))
        step = min((_WIDTH - left - 30) / len(self._group), 170.0)
        bottom = 22 + _ROW * len(rows + others)

        marks: list[str] = [label(clipped(" · ".join(parameters), 150), 0.0, 12.0, "start", class_="axis")]
        for row, (text, id) in enumerate(zip(rows + others, [*shown, None], strict=False)):
            y = 22 + _ROW * row
            tip = "" if id is None else f"{best_of(self._configs[id])}\nwins {self.wins[id]}"
            marks.append(label(text or "(defaults)", left - 10, y + 15, "end", tip, class_="config"))
            if id is not None:
                marks += [self._cell(id, column, left + column * step, y, step) for column in range(len(self._group))]
            won = [
                (left + column * step + (14 if step >= 64 else step / 2), y + _ROW / 2 - 1)
                for column, each in enumerate(self._group)
                if each.winner and (each.winner.id == id if id else each.winner.id not in most)
            ]
            marks.append(dots(won, "won"))
        marks += self._column_labels(facts, left, bottom + 13, step)
        height = bottom + _LINE * (len(facts) + 1) + 6
        return picture("winners", "The winner across signatures", (_WIDTH, height), marks)

    def _cell(self, id: str, column: int, x: float, y: float, width: float) -> str:
        record: Record | None = self._records[column].get(id)
        if record is None:
            return ""
        slowdown, stored = self._slowdown(id, column), self._group[column]
        text = record.status if slowdown is None else factor(slowdown)
        shade = "failed" if record.status != "ok" else f"shade{bisect.bisect_left(SHADES, slowdown or SHADES[2])}"
        box = tag("rect", x=x, y=y, width=width - 2 if width > 8 else width + 0.3, height=_ROW - 2, class_=shade)
        if len(self._group) > _MOST_LINKS:
            return box
        middle = x + width / 2 - 1
        if width >= 64:
            inside: str = label(text, middle + 4, y + 15)
        else:
            inside = crosses([(middle, y + _ROW / 2 - 1)] if record.status != "ok" else [], "won")
        tip = f"{clipped(assignments(stored.entry.key.signature, self._names), 200)}\n{text}"
        return tag("a", tooltip(tip), box, inside, href=f"#{stored.entry.key.id}", tabindex=-1)

    def _column_labels(self, facts: Sequence[str], left: float, top: float, step: float) -> Iterator[Markup]:
        columns = [
            [*(str(each.entry.key.signature.get(name, "-")) for name in self._names[: len(facts)]), duration(each.us)]
            for each in self._group
        ]
        letters = min(max(len(text) for column in columns for text in column), 22)
        every = math.ceil((letters + 2) * _LETTER_WIDTH / step)
        labelled = {column: left + (column + 0.5) * step for column in range(every // 2, len(columns), every) or [0]}
        if every > 1:
            yield tag("path", d="".join(f"M{x - 1:.0f} {top - 14:.0f}v3" for x in labelled.values()), class_="ticks")
        for line, name in enumerate([*facts, "best time"]):
            y = top + line * _LINE
            yield label(name, left - 10, y, "end", class_="axis")
            for column, x in labelled.items():
                yield label(clipped(columns[column][line], letters), x, y)

    def _slowdown(self, id: str, column: int) -> float | None:
        record, winner = self._records[column].get(id), self._group[column].winner
        if record is None or winner is None or not is_timed(record):
            return None
        return bounded(record.us) / bounded(winner.us)
