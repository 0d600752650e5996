"""The default check, which compares configs with each other."""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from autotune.core.options import Options
from autotune.core.results import Checked
from autotune.runners.checks.base import Check, rechecks, warn_unchecked
from autotune.runners.checks.inputs import Inputs
from autotune.runners.checks.outputs import Outputs, holds_numbers
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.agreement import Output
from profiler.ballots import Context, Verdict, Voter
from profiler.consensus import Vote
from profiler.device import Gpu
from profiler.tensors import holds_arrays, map_arrays
from profiler.tolerance import gpu_tolerances

_RANDOM = re.compile(r"^rand|seed|philox|dropout|bernoulli|(^|_)rng|^(normal|uniform)_?$", re.IGNORECASE)
_TOLERANCE = "rtol", "atol", "max_mismatch"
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
        self._inputs: Inputs | None = None
        self._verdicts: dict[LoadedConfig, Verdict] = {}
        self._can_fail = True

    def judge(self, loaded: LoadedConfig, result: Any) -> None:
        self._outputs.observe(loaded, result)
        if not self._options.outputs and holds_numbers(result):
            self._returns = True
            self._returned_arguments |= dict.fromkeys(self._outputs.aliased_arguments(loaded, result))

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        """Judge new configs by the first configs' vote, since a search could give a fast, wrong answer a majority."""
        if self._vote is not None and any(answer.is_majority for answer in self._vote.answers.values()):
            with self._tolerances():
                verdicts = {voter: self._vote.judge(voter) for voter in map(self._voter, fresh)}
            if any(verdict.rejected.keys() - {voter} for voter, verdict in verdicts.items()):  # The first were wrong.
                return self._hold_vote(configs)
            return self._objections(dict(zip(fresh, verdicts.values(), strict=True)))
        votes = sum(self._vote_weights.get(loaded.config.id, 1) for loaded in configs)
        return self._hold_vote(configs) if votes >= _QUORUM and len(configs) <= _LAST_EARLY_VOTE else {}

    def review(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        return self._hold_vote(configs)

    def recheck(self, winner: LoadedConfig) -> str | None:
        if self._vote is not None and self.checked(winner) == "consensus":
            for run in rechecks():
                with self._tolerances():
                    verdict = self._vote.judge(self._voter(winner), has_agreed=True)
                if objection := self._objections({winner: verdict}).get(winner):
                    return f"on repeat {run}, after agreeing before: {objection}"
                if verdict.doubt:
                    self._verdicts[winner] = verdict
        if self._vote is not None and self._inputs is not None:
            # A kernel that writes through a table of pointers has had a warning of its own.
            is_idle = not self._vote.answers and not winner.compiled.writes_indirectly
            reason = self._inputs.why_no_check(winner) if self._vote.answers else None
            reason = "no config changed any output" if is_idle and holds_arrays(winner.call.named) else reason
            if reason:
                self._can_fail, self.recheck_on = False, self._inputs.placeholders()
                warn_unchecked(self._launcher, reason)
            else:
                self._warn_of_doubts(winner)
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        return "consensus" if self._can_fail and self._verdicts.get(loaded, Verdict()).confirmed else "none"

    def _hold_vote(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        self._vote, self._verdicts = None, {}
        if sum(self._vote_weights.get(loaded.config.id, 1) for loaded in configs) < 2:
            return {}
        vote, voters = Vote(self._context(configs)), {loaded: self._voter(loaded) for loaded in configs}
        with self._tolerances():
            verdicts = vote.hold(list(voters.values()))
        for answer in vote.answers.values():
            answer.value = self._launcher.offloader.adopt(answer.value)
        self._vote, self._verdicts = vote, {loaded: verdicts[voter] for loaded, voter in voters.items()}
        self.no_majority = bool(vote.answers) and not any(answer.is_majority for answer in vote.answers.values())
        return self._objections(self._verdicts)

    def _context(self, configs: Sequence[LoadedConfig]) -> Context:
        first, options, launcher = configs[0], self._options, self._launcher
        for loaded in configs:
            self._outputs.learn_poison(loaded, self._names(loaded))
        launcher.reset(first)
        inputs = self._inputs = Inputs(launcher, self._outputs, first, self._read_outputs)
        self._outputs.poisoner.apply()
        before = map_arrays(launcher.offloader.clone, self._outputs.tensors(first, self._names(first)))
        updated, settings = self._outputs.updated(first), {name: getattr(options, name) for name in _TOLERANCE}
        data = inputs.read_only.values() or inputs.tensors.values()
        settings["is_from_floats"] = not data or any(tensor.is_floating_point() for tensor in data)
        return Context(
            output=lambda name: Output(before=before.get(name), is_updated=name in updated, **settings),
            inputs=inputs.read_only,
            probes=functools.cache(lambda: inputs.probes(configs)),
            lengths=lambda: inputs.lengths,
            is_random=any(map(_RANDOM.search, [*self._mentions, *first.call.named])),
            no_scratch=bool(options.outputs),
        )

    def _voter(self, loaded: LoadedConfig) -> Voter:
        assert self._inputs is not None
        weight = self._vote_weights.get(loaded.config.id, 1)
        return Voter(functools.partial(self._inputs.run, loaded), loaded.config, weight)

    def _tolerances(self) -> contextlib.AbstractContextManager[None]:
        return gpu_tolerances() if isinstance(self._launcher.device, Gpu) else contextlib.nullcontext()

    def _names(self, loaded: LoadedConfig) -> list[str]:
        return list(self._returned_arguments) if self._returns else self._outputs.names(loaded)

    def _read_outputs(self, loaded: LoadedConfig, result: Any) -> dict[str, torch.Tensor]:
        return self._outputs.results(loaded, self._names(loaded), result if self._returns else None)

    def _objections(self, verdicts: Mapping[LoadedConfig, Verdict]) -> dict[LoadedConfig, str]:
        objections = {loaded: why for loaded, verdict in verdicts.items() for why in verdict.rejected.values()}
        if objections and not self._has_warned:
            self._has_warned = True
            (first, why), others = next(iter(objections.items())), len(objections) - 1
            also = f" and {others} more" if others else ""
            self._launcher.warn(f"rejected the config {first.config}{also}: {why.splitlines()[0]}. {_ADVICE}")
        return objections

    def _warn_of_doubts(self, winner: LoadedConfig) -> None:
        doubts = {loaded: verdict.doubt for loaded, verdict in self._verdicts.items() if verdict.doubt}
        if self.no_majority:
            self._launcher.warn(f"no majority of the configs agrees, so the fastest wins unchecked. {_ADVICE}")
        elif doubts:
            odd = winner if winner in doubts else next(iter(doubts))
            self._launcher.warn(
                f"the config {odd.config} disagrees with others on {doubts[odd]}, in a way that rounding, chance or "
                f"another layout could explain. {'It wins unchecked. ' * (odd is winner)}{_ADVICE}"
            )
