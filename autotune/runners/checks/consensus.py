"""The check for when the user wrote none: configs are compared with each other."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from autotune.base import log
from autotune.core.options import Options
from autotune.core.results import Checked
from autotune.runners.checks.base import Check, rechecks
from autotune.runners.checks.outputs import Outputs, holds_numbers
from autotune.runners.launcher import Entrant, Workbench
from profiler.consensus import Vote, Voter
from profiler.tolerance import chosen_tolerance

_RANDOM = re.compile(r"^rand|seed|philox|dropout|bernoulli|(^|_)rng|^(normal|uniform)_?$", re.IGNORECASE)
_QUORUM, _LAST_EARLY_VOTE = 5, 16
_ADVICE = "Give a reference to decide what is right, or outputs=[...] to leave out scratch arguments."


class ConsensusCheck(Check):
    """`mentions` are the names in the kernel's code, and `seniority` the votes of configs that have several."""

    needs_all = True

    def __init__(
        self, kernel: str, bench: Workbench, options: Options, mentions: Collection[str], seniority: Mapping[str, int]
    ) -> None:
        self._kernel, self._bench, self._options = kernel, bench, options
        self._mentions, self._seniority = mentions, seniority
        self._outputs = Outputs(bench, options.outputs)
        self._returns = self._has_warned = False
        self._returned_arguments: dict[str, None] = {}
        self._vote: Vote | None = None
        self._confirmed: set[Entrant] = set()
        self._excused: set[Entrant] = set()

    def judge(self, entrant: Entrant, result: Any) -> None:
        self._outputs.observe(entrant, result)
        if not self._options.outputs and holds_numbers(result):
            self._returns = True
            self._returned_arguments |= dict.fromkeys(self._outputs.behind(entrant, result))

    def screen(self, entrants: Sequence[Entrant], fresh: Sequence[Entrant]) -> dict[Entrant, str]:
        """The first configs elect the answer. A search drawn to a fast bug would otherwise give that a majority."""
        if self._vote is not None and self._vote.majority:
            verdicts = {entrant: self._vote.judge(Voter(functools.partial(self._run, entrant))) for entrant in fresh}
            objections = {entrant: verdict.objection for entrant, verdict in verdicts.items() if verdict.objection}
            self._warn_of(objections)
            return objections
        votes = sum(self._seniority.get(entrant.config.id, 1) for entrant in entrants)
        return self._hold_vote(entrants) if votes >= _QUORUM and len(entrants) <= _LAST_EARLY_VOTE else {}

    def review(self, entrants: Sequence[Entrant]) -> dict[Entrant, str]:
        objections = self._hold_vote(entrants)
        if self.is_split:
            self._warn(f"no majority of the configs agrees, so the fastest wins unchecked. {_ADVICE}")
        return objections

    def recheck(self, winner: Entrant) -> str | None:
        if self._vote is not None and winner in self._confirmed:
            voter = Voter(functools.partial(self._run, winner))
            for run in rechecks():
                if objection := self._vote.judge(voter, has_agreed=True).objection:
                    self._warn_of({winner: objection})
                    return f"on repeat {run}, after agreeing before: {objection}"
        elif winner in self._excused:
            self._warn(
                f"the fastest config, {winner.config}, disagrees with most, in a way that another layout or another "
                f"order could explain. It wins unchecked. {_ADVICE}"
            )
        return None

    def checked(self, entrant: Entrant) -> Checked:
        return "consensus" if entrant in self._confirmed else "none"

    def _hold_vote(self, entrants: Sequence[Entrant]) -> dict[Entrant, str]:
        self._vote, self._confirmed = None, set()
        weights = {entrant: self._seniority.get(entrant.config.id, 1) for entrant in entrants}
        if sum(weights.values()) < 2 or not (self._returns or self._names(entrants[0])):
            return {}
        voters = {entrant: Voter(functools.partial(self._run, entrant), weights[entrant]) for entrant in entrants}
        try:
            vote = self._open_vote(entrants)
            verdicts = vote.hold(list(voters.values()))
        except torch.OutOfMemoryError:
            self._warn("there is no room to compare the configs' outputs, so the winner is unchecked.")
            return {}
        self.is_split = bool(vote.votes) and not vote.majority
        self._vote = vote
        self._confirmed = {entrant for entrant, voter in voters.items() if verdicts[voter].confirmed}
        self._excused = {entrant for entrant, voter in voters.items() if verdicts[voter].excused}
        objections = {entrant: why for entrant, voter in voters.items() if (why := verdicts[voter].objection)}
        self._warn_of(objections)
        return objections

    def _open_vote(self, entrants: Sequence[Entrant]) -> Vote:
        first, options = entrants[0], self._options
        for entrant in entrants:
            self._outputs.learn_poison(entrant, self._names(entrant))
        self._bench.reset(first)
        self._outputs.poison.apply()
        return Vote(
            {label: view.clone() for label, view in self._outputs.tensors(first, self._names(first)).items()},
            random=any(map(_RANDOM.search, [*self._mentions, *first.call.named])),
            tolerance=chosen_tolerance(options.rtol, options.atol),
            all_matter=bool(options.outputs),
            let_off=options.max_mismatch,
        )

    def _names(self, entrant: Entrant) -> list[str]:
        return list(self._returned_arguments) if self._returns else self._outputs.names(entrant)

    def _run(self, entrant: Entrant) -> dict[str, torch.Tensor]:
        result = self._bench.run(entrant, self._outputs.poison.apply)
        return self._outputs.results(entrant, self._names(entrant), result if self._returns else None)

    def _warn_of(self, objections: Mapping[Entrant, str]) -> None:
        if objections and not self._has_warned:
            self._has_warned = True
            (first, why), others = next(iter(objections.items())), len(objections) - 1
            also = f" and {others} more" if others else ""
            self._warn(f"rejected the config {first.config}{also}: {why.splitlines()[0]}. {_ADVICE}")

    def _warn(self, message: str) -> None:
        log.warn(f"{self._kernel}: {message}")
