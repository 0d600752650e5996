"""A recording as batch work: each signature is one shape, whose sample travels with it to the worker."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.base.text import assignments, bounded, clipped, duration, factor, printable
from autotune.batch.op import Op, Shape
from autotune.core.fingerprint import Json
from autotune.core.results import aligned
from autotune.recording.folder import Kernel, Recording, Signature
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.rows import Row, canonical, texts

Stored = Mapping[str, Any] | str  # A pickle with its values, or why there is none.


@dataclass(frozen=True)
class RecordedKernels:
    """What each worker is given at its start."""

    kernels: Sequence[tuple[Kernel, Stored]]


@dataclass(frozen=True)
class Parcel:
    """What a worker is given for one signature."""

    shape: Shape
    kernel: str
    facts: Mapping[str, Json]
    calls: int
    sample: Stored


class RecordedCalls(Op):
    name = "recording"
    columns = ("call",)

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # The most time first, so that a run which is stopped has done what matters most.
        ordered = sorted(recording.signatures, key=lambda signature: -signature.cost)
        self.signatures: dict[Shape, Signature] = {}
        for signature in ordered:  # Nine digits of its hash make a number that a spreadsheet keeps whole.
            number = next(n for n in itertools.count(int(signature.id[:9], 16) + 1) if (n,) not in self.signatures)
            self.signatures[number,] = signature
        self._kernels = list({signature.kernel.id: signature.kernel for signature in ordered}.values())
        is_on_host = all(kernel.kind != "triton" and not kernel.on_gpu for kernel in self._kernels)
        self.devices = ("cpu",) if is_on_host else ("cuda", "cpu")

    @property
    def source(self) -> RecordedKernels:
        return RecordedKernels([(kernel, _or_why_not(self._recording.recipe_of, kernel)) for kernel in self._kernels])

    @property
    def usual_configs(self) -> int:
        """How many compile threads one signature can keep busy."""
        return statistics.median_high([signature.kernel.configs for signature in self.signatures.values()] or [1])

    def parcel(self, shape: Shape) -> Parcel:
        signature = self.signatures[shape]
        sample = _or_why_not(self._recording.sample_of, signature)
        return Parcel(shape, signature.kernel.id, signature.facts, signature.calls, sample)

    def title(self, shape: Shape) -> str:
        signature = self.signatures[shape]
        return printable(f"{signature.kernel.name}({clipped(assignments(signature.facts), 200)})")

    def gains(self, rows: Sequence[Row]) -> Iterator[str]:
        """A table for each device: the time that the recorded calls take with the baselines, and with the winners."""
        totals: dict[str, dict[str, list[float]]] = {}
        by_signature = {(each.kernel.name, canonical(each.facts)): each for each in self.signatures.values()}
        for row in rows:
            facts = {name: fact for name, fact in row["signature"].items() if name != "exact.baseline"}
            signature = by_signature.get((row["kernel"], canonical(facts)))
            if (
                signature
                and row.get("op") == self.name
                and is_number(row.get("baseline_us"))
                and is_number(row.get("us"))
            ):
                sums = totals.setdefault(texts(row, "device")[0], {}).setdefault(signature.kernel.name, [0, 0.0, 0.0])
                for place, each in enumerate((1, row["baseline_us"], row["us"])):
                    sums[place] += signature.calls * each
        for device, kernels in totals.items():
            lines = sorted(kernels.items(), key=lambda item: -item[1][1])
            lines.append(("in all", [sum(column) for column in zip(*kernels.values(), strict=True)]))
            table = [
                [f"{calls:,}", duration(before), duration(after), factor(bounded(before) / bounded(after)), name]
                for name, (calls, before, after) in lines
            ]
            yield printable(f"Kernel time on {device}, weighted by calls:")
            yield from aligned([["calls", "baseline", "tuned", "gain", ""], *table])


def _or_why_not(read: Any, item: object) -> Stored:
    try:
        return read(item)  # type: ignore[no-any-return]
    except LookupError as error:
        return str(error)
