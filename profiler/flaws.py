"""The flaws that a config may have: properties of a correct kernel that it lacks, and that another config has."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from profiler.ballots import Context, Facts, Voter
from profiler.coverage import Coverage
from profiler.probes import ProbeFailed
from profiler.signs import Signs
from profiler.symmetry import Symmetries


class Severity(IntEnum):
    HINT = 0  # An honest layout may have it too.
    DEFECT = 1  # The config loses, whatever would explain its values.
    PROOF = 2  # The config is wrong.


class Flaw(NamedTuple):
    test: Callable[[Voter], Facts]
    cost: float  # In points of the score. Fitted to the seen cases of the benchmark `trust`.
    severity: Severity
    message: str
    # A correct kernel may have the flaw, and lose it by a bug, such as a missing ReLU or mask. That is assumed where
    # this many unlike configs agree, unless a trigger explains their agreement.
    by_design: float = 3


class Failure(NamedTuple):
    """One fact that fails for a config, and holds for another."""

    flaw: Flaw
    subject: Any
    output: str

    def __str__(self) -> str:
        return self.flaw.message.format(self.subject, self.output)


class Flaws:
    """Tests configs, each one once. `leaders` are one config from each of the largest groups."""

    def __init__(self, leaders: Sequence[Voter], context: Context) -> None:
        self.coverage = coverage = Coverage(leaders, context)
        symmetries = Symmetries(context)
        signs = Signs(context, {size for voter in leaders for size in voter.sizes.values()})
        hint, defect, proof = Severity
        self.skipping = Flaw(coverage.of_data, 2.4, defect, "no output depends on {0}, which other configs use")
        repeating = (6.0, proof) if context.is_random else (1.7, hint)
        self.all = [
            self.skipping,
            Flaw(coverage.by_output, 1.4, hint, "{1} does not depend on {0}"),
            Flaw(coverage.of_whole_inputs, 0.0, defect, "{1} depends on only part of {0.name}"),
            Flaw(coverage.of_padding, 2.1, defect, "an output depends on {0}, which may be padding or left over"),
            Flaw(symmetries.of_values, 1.1, hint, "{1} depends on the order of the inputs"),
            Flaw(symmetries.of_totals, 1.1, hint, "the total of {1} depends on the order of the inputs"),
            Flaw(symmetries.of_shifts, 3.5, defect, "{1} does not move evenly as a constant is added to {0.name}", 2),
            Flaw(symmetries.of_means, 2.0, defect, "{1} does not give back the value of a constant {0.name}", 2),
            Flaw(symmetries.of_constants, 1.6, hint, "{1} has more different values on constant inputs", 2),
            Flaw(symmetries.of_margins, 5.0, defect, "{0} depends on the memory after an input", math.inf),
            Flaw(signs.has_numbers, 2.5, hint, "{1} has NaN or infinity", math.inf),
            Flaw(signs.has_no_gaps, 3.0, hint, "{1} has values only in its first block, or at a stride"),
            Flaw(signs.finds_extremes, 6.0, proof, "{1} does not point at the extremes of {0[0]}", math.inf),
            Flaw(signs.has_unlike_blocks, *repeating, "on constant inputs, {1} is the same in every block of {0}"),
        ]
        self.untested: set[Voter] = set()  # Those for which a probe failed.
        self._facts: dict[tuple[Voter, Flaw], Facts] = {}

    def facts(self, voter: Voter, flaw: Flaw) -> Facts:
        if (voter, flaw) not in self._facts:
            try:
                self._facts[voter, flaw] = flaw.test(voter)
            except ProbeFailed:
                self._facts[voter, flaw] = {}
                self.untested.add(voter)
        return self._facts[voter, flaw]

    def failures(self, voter: Voter, other: Voter) -> Iterator[Failure]:
        """What fails for one config and holds for the other, in the flaws where nothing is the other way round."""
        for flaw in self.all if voter is not other else ():
            ours, theirs = self.facts(voter, flaw), self.facts(other, flaw)
            differing = [key for key, holds in ours.items() if theirs.get(key, holds) != holds]
            if not any(ours[key] for key in differing):
                yield from (Failure(flaw, *key) for key in differing)
