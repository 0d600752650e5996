"""Scores groups of agreeing configs by how likely each is to be right. A score is a guess, and no evidence.

The weights were fitted to the seen cases of the benchmark `trust`.
"""

import math
from collections.abc import Sequence

from profiler.ballots import Context, Voter, weight_of
from profiler.flaws import Failure, Flaw, Flaws
from profiler.triggers import PLAUSIBLE, Camps, trigger_costs

_VOTES, _UNLIKE_VOTES = 1.2, 1.05
_BEST_TRIGGER, _TRIGGER = 3.0, 0.74
_ODDS = 3  # A trigger counts for nothing against a majority that is this many times as large.
_LIKE_VOTES = 2  # Like configs share a bug, so where they have a flaw or may hide one, only this many count.
_MOST_LEADERS = 8


class Ranking:
    """`groups` are the configs that agree on every output."""

    def __init__(self, groups: Camps, context: Context) -> None:
        self._context = context
        self._group_of = {voter: group for group in groups for voter in group}
        self._leaders = [group[0] for group in sorted(groups, key=weight_of, reverse=True)[:_MOST_LEADERS]]
        firsts = [group[0] for group in groups]
        self._costs = dict(zip(firsts, trigger_costs(groups, context), strict=True))
        self._unlike = dict(zip(firsts, _unlike_votes(groups), strict=True))
        self.flaws = Flaws(self._leaders, context)

    def group_of(self, voter: Voter) -> Sequence[Voter]:
        """The configs with this one's values. The first of them is tested for all."""
        return self._group_of.get(voter, [voter])

    def failures(self, voter: Voter, other: Voter, most_unlike: float = math.inf) -> list[Failure]:
        """What fails for one config and holds for another, but for what seems to be the kernel's design."""
        ours, theirs = self.group_of(voter)[0], self.group_of(other)[0]
        has_trigger = self._costs.get(theirs, math.inf) < _BEST_TRIGGER
        unlike = 1 if has_trigger else min(self._unlike.get(ours, 1), most_unlike)
        return [each for each in self.flaws.failures(ours, theirs) if unlike < each.flaw.by_design]

    def with_fact(self, failure: Failure, holds: bool) -> list[Voter]:
        """The configs for which a fact holds, or else fails."""
        facts = {voter: self.flaws.facts(group[0], failure.flaw) for voter, group in self._group_of.items()}
        return [voter for voter, each in facts.items() if each.get((failure.subject, failure.output)) is holds]

    def responsive(self, voter: Voter) -> set[str]:
        """The outputs that are seen to depend on an input, once this config has been tested too."""
        self.flaws.facts(self.group_of(voter)[0], self.flaws.skipping)
        return self.flaws.coverage.responsive

    def best(self, camps: Camps, *, are_merged: bool = False) -> list[int]:
        """The places of the camps with the highest score. Hints do not count if the camps agree only once merged."""
        scores = self.scores(camps, are_merged=are_merged) if len(camps) > 1 else [0.0]
        return [place for place, score in enumerate(scores) if math.isclose(score, max(scores), abs_tol=1e-9)]

    def scores(self, camps: Camps, *, are_merged: bool = False) -> list[float]:
        costs, unlikes = trigger_costs(camps, self._context), _unlike_votes(camps)
        found = [self._flaws_of(camp, only_defects=are_merged) for camp in camps]
        weights = [
            min(weight_of(camp), _LIKE_VOTES * unlike) if flaws or self._may_hide_a_flaw(camp[0]) else weight_of(camp)
            for camp, flaws, unlike in zip(camps, found, unlikes, strict=True)
        ]
        majority, scores = max(weights) if 2 * max(weights) > sum(weights) else 0, []
        for camp, weight, unlike, cost, own in zip(camps, weights, unlikes, costs, found, strict=True):
            # A config must not gain by failing its probes.
            flaws = max(found, key=_cost_of) if self.flaws.untested.intersection(camp) else own
            is_spared = majority < _ODDS * weight and not any(flaw.severity for flaw in flaws)
            trigger = _TRIGGER * max(0.0, _BEST_TRIGGER - cost) * is_spared
            votes = _VOTES * math.log(weight) + _UNLIKE_VOTES * math.log(unlike)
            scores.append(votes + trigger - _cost_of(flaws))
        return scores

    def may_share_a_bug(self, majority: Voter, other: Voter) -> bool:
        """Whether a majority has a flaw that another config lacks, or only a trigger speaks for either side."""
        is_flawed = bool(self.failures(majority, other, most_unlike=2))  # More votes do not prove a design.
        return is_flawed or (self.is_spared(other) and not self.failures(other, majority))

    def is_spared(self, voter: Voter) -> bool:
        """Whether some plausible trigger would explain a bug in all configs but those with this one's values."""
        return self._costs.get(self.group_of(voter)[0], math.inf) < PLAUSIBLE

    def _may_hide_a_flaw(self, voter: Voter) -> bool:
        """Whether no probe clearly changes a config's outputs, and they are reductions, whose values show no gap."""
        if any(self.flaws.facts(self.group_of(voter)[0], self.flaws.skipping).values()):
            return False
        return all(self._context.is_reduced(name, result) for name, result in voter.run({}).items())

    def _flaws_of(self, camp: Sequence[Voter], *, only_defects: bool) -> set[Flaw]:
        """The flaws of the best group in a camp."""
        found = []
        for first in dict.fromkeys(self.group_of(voter)[0] for voter in camp):
            failures = (each for leader in self._leaders for each in self.failures(first, leader))
            found.append({each.flaw for each in failures if each.flaw.severity or not only_defects})
        return min(found, key=_cost_of)


def _cost_of(flaws: set[Flaw]) -> float:
    return math.fsum(flaw.cost for flaw in flaws)


def _unlike_votes(camps: Camps) -> list[int]:
    """Each camp's votes, counting configs as one unless they differ in a parameter that tells the camps apart."""

    def votes(names: Sequence[str]) -> list[dict[str, Voter]]:
        return [{repr([voter.config.get(name) for name in names]): voter for voter in camp} for camp in camps]

    needed = list(camps[0][0].parameters)
    for name in sorted(needed, key=lambda name: -len(set().union(*votes([name])))):  # Keep those with few values.
        others = [each for each in needed if each != name]
        if sum(map(len, fewer := votes(others))) == len(set().union(*fewer)):  # No two camps share their values.
            needed = others
    return [weight_of(each.values()) for each in votes(needed)]
