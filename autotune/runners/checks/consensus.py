"""The default check, which compares configs with each other."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from autotune.core.options import Options
from autotune.core.results import Checked
from autotune.runners.checks.base import Check, rechecks
from autotune.runners.checks.outputs import Outputs, holds_numbers
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.consensus import Vote, Voter
from profiler.device import Gpu
from profiler.tensors import map_arrays
from profiler.tolerance import chosen_tolerance

_RANDOM = re.compile(r"^rand|seed|philox|dropout|bernoulli|(^|_)rng|^(normal|uniform)_?$", re.IGNORECASE)
_QUORUM, _LAST_EARLY_VOTE = 5, 16
_ADVICE = "Give a reference to decide what is right, or outputs=[...] to leave out scratch arguments."


class ConsensusCheck(Check):
    """A vote among configs. `mentions` are the names in the kernel's code. `vote_weights` has the weights above 1."""

    needs_all = True

    def __init__(
        self, launcher: TrialLauncher, options: Options, mentions: Collection[str], vote_weights: Mapping[str, int]
    ) -> None:
        self._launcher, self._options = launcher, options
        self._mentions, self._vote_weights = mentions, vote_weights
        self._outputs = Outputs(launcher, options.outputs)
        self._returns = self._has_warned = False
        self._returned_arguments: dict[str, None] = {}
        self._vote: Vote | None = None
        self._confirmed: set[LoadedConfig] = set()
        self._excused: set[LoadedConfig] = set()

    def judge(self, loaded: LoadedConfig, result: Any) -> None:
        self._outputs.observe(loaded, result)
        if not self._options.outputs and holds_numbers(result):
            self._returns = True
            self._returned_arguments |= dict.fromkeys(self._outputs.aliased_arguments(loaded, result))

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        """Judge new configs by the first configs' vote, since a search could give a fast, wrong answer a majority."""
        if self._vote is not None and self._vote.majority:
            verdicts = {loaded: self._vote.judge(Voter(functools.partial(self._run, loaded))) for loaded in fresh}
            objections = {loaded: verdict.objection for loaded, verdict in verdicts.items() if verdict.objection}
            self._warn_of(objections)
            return objections
        votes = sum(self._vote_weights.get(loaded.config.id, 1) for loaded in configs)
        return self._hold_vote(configs) if votes >= _QUORUM and len(configs) <= _LAST_EARLY_VOTE else {}

    def review(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        objections = self._hold_vote(configs)
        if self.no_majority:
            self._launcher.warn(f"no majority of the configs agrees, so the fastest wins unchecked. {_ADVICE}")
        return objections

    def recheck(self, winner: LoadedConfig) -> str | None:
        if self._vote is not None and winner in self._confirmed:
            voter = Voter(functools.partial(self._run, winner))
            for run in rechecks():
                if objection := self._vote.judge(voter, has_agreed=True).objection:
                    self._warn_of({winner: objection})
                    return f"on repeat {run}, after agreeing before: {objection}"
        elif winner in self._excused:
            self._launcher.warn(
                f"the fastest config, {winner.config}, disagrees with most, in a way that another layout or another "
                f"order could explain. It wins unchecked. {_ADVICE}"
            )
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        return "consensus" if loaded in self._confirmed else "none"

    def _hold_vote(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        self._vote, self._confirmed = None, set()
        weights = {loaded: self._vote_weights.get(loaded.config.id, 1) for loaded in configs}
        if sum(weights.values()) < 2 or not (self._returns or self._names(configs[0])):
            return {}
        voters = {loaded: Voter(functools.partial(self._run, loaded), weights[loaded]) for loaded in configs}
        vote = self._open_vote(configs)
        verdicts = vote.hold(list(voters.values()))
        vote.majority = map_arrays(self._launcher.offloader.adopt, vote.majority)
        self.no_majority = bool(vote.votes) and not vote.majority
        self._vote = vote
        self._confirmed = {loaded for loaded, voter in voters.items() if verdicts[voter].confirmed}
        self._excused = {loaded for loaded, voter in voters.items() if verdicts[voter].excused}
        objections = {loaded: why for loaded, voter in voters.items() if (why := verdicts[voter].objection)}
        self._warn_of(objections)
        return objections

    def _open_vote(self, configs: Sequence[LoadedConfig]) -> Vote:
        first, options = configs[0], self._options
        for loaded in configs:
            self._outputs.learn_poison(loaded, self._names(loaded))
        self._launcher.reset(first)
        self._outputs.poisoner.apply()
        return Vote(
            map_arrays(self._launcher.offloader.clone, self._outputs.tensors(first, self._names(first))),
            on_gpu=isinstance(self._launcher.device, Gpu),
            random=any(map(_RANDOM.search, [*self._mentions, *first.call.named])),
            tolerance=chosen_tolerance(options.rtol, options.atol),
            no_scratch=bool(options.outputs),
            max_mismatch=options.max_mismatch,
        )

    def _names(self, loaded: LoadedConfig) -> list[str]:
        return list(self._returned_arguments) if self._returns else self._outputs.names(loaded)

    def _run(self, loaded: LoadedConfig) -> dict[str, torch.Tensor]:
        result = self._launcher.run(loaded, self._outputs.poisoner.apply)
        return self._outputs.results(loaded, self._names(loaded), result if self._returns else None)

    def _warn_of(self, objections: Mapping[LoadedConfig, str]) -> None:
        if objections and not self._has_warned:
            self._has_warned = True
            (first, why), others = next(iter(objections.items())), len(objections) - 1
            also = f" and {others} more" if others else ""
            self._launcher.warn(f"rejected the config {first.config}{also}: {why.splitlines()[0]}. {_ADVICE}")
