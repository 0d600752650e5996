"""The default check, which compares configs with each other."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autotune.core.options import Options
from autotune.core.results import Checked
from autotune.runners.checks.base import Check, Disputed, rechecks, warn_unchecked
from autotune.runners.checks.compared import ComparedOutputs
from autotune.runners.checks.fixed_sizes import FixedSizes, ignores
from autotune.runners.checks.inputs import Inputs
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.ballots import Context, Verdict, Voter
from profiler.consensus import Vote

_RANDOM = re.compile(r"^rand|seed|philox|dropout|bernoulli|(^|_)rng|^(normal|uniform)_?$", re.IGNORECASE)
_QUORUM, _LAST_EARLY_VOTE = 5, 16
_ADVICE = "Give a reference to decide what is right, or outputs=[...] to leave out scratch arguments."


class ConsensusCheck(Check):
    """A vote among configs. `mentions` are the names in the kernel's code. `vote_weights` has the weights above 1."""

    needs_all = True

    def __init__(
        self,
        launcher: TrialLauncher,
        options: Options,
        function: Any,
        mentions: Collection[str],
        vote_weights: Mapping[str, int],
    ) -> None:
        self._launcher, self._options, self._fixed_sizes = launcher, options, FixedSizes(function)
        self._mentions, self._vote_weights = mentions, vote_weights
        self._outputs = ComparedOutputs(launcher, options)
        self._has_objected = False
        self._vote: Vote | None = None
        self._inputs: Inputs | None = None
        self._verdicts: dict[LoadedConfig, Verdict] = {}

    def judge(self, loaded: LoadedConfig, result: Any) -> None:
        self._outputs.observe(loaded, result)

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        """Judge new configs by the first configs' vote, since a search could give a fast, wrong answer a majority."""
        if self._vote is not None and any(answer.is_majority for answer in self._vote.answers.values()):
            with self._outputs.tolerances():
                verdicts = {loaded: self._vote.judge(self._voter(loaded)) for loaded in fresh}
            if any(verdict.overturns for verdict in verdicts.values()):
                return self._hold_vote(configs)
            return self._objections(verdicts)
        votes = sum(self._vote_weights.get(loaded.config.id, 1) for loaded in configs)
        return self._hold_vote(configs) if votes >= _QUORUM and len(configs) <= _LAST_EARLY_VOTE else {}

    def review(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        mislabelled = self._mislabelled(configs)
        return self._objections(mislabelled) | self._hold_vote([each for each in configs if each not in mislabelled])

    def recheck(self, winner: LoadedConfig) -> str | None:
        if self._vote is not None and self.checked(winner) == "consensus":
            for run in rechecks():
                with self._outputs.tolerances():
                    verdict = self._vote.judge(self._voter(winner), has_agreed=True)
                if objection := self._objections({winner: verdict}).get(winner):
                    return type(objection)(f"on repeat {run}, after agreeing before: {objection}")
                if verdict.doubt:
                    self._verdicts[winner] = verdict
        if self._vote is not None and self._inputs is not None:
            if reason := self._outputs.why_no_check(self._inputs, winner, has_outputs=bool(self._vote.answers)):
                self.was_in_vain, self.recheck_on = True, self._inputs.placeholders()
                warn_unchecked(self._launcher, reason)
            else:
                self._warn_of_doubts(winner)
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        return "consensus" if not self.was_in_vain and self._verdicts.get(loaded, Verdict()).confirmed else "none"

    def _mislabelled(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, Verdict]:
        """The configs of a function that ignores a parameter, and has another of its values in its code.

        They all run the same code, so no vote could tell, but the caller may lay out the result by the config.
        """
        if configs and configs[0].compiled.is_function:  # A kernel's grid may use it.
            for name, size in self._fixed_sizes.among([loaded.config for loaded in configs]).items():
                if ignores(self._launcher, configs[0], name):
                    verdict = Verdict(objection=f"{name} is not used, and the code may have {size} in its place")
                    return {loaded: verdict for loaded in configs if loaded.config.get(name) != size}
        return {}

    def _hold_vote(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        self._vote, self._verdicts = None, {}
        if sum(self._vote_weights.get(loaded.config.id, 1) for loaded in configs) < 2:
            return {}
        context, voters = self._context(configs), {loaded: self._voter(loaded) for loaded in configs}
        with self._outputs.tolerances():
            vote = Vote(list(voters.values()), context)
            verdicts = vote.hold(has_bug=self._has_objected)
        for answer in vote.answers.values():
            answer.value = self._launcher.offloader.adopt(answer.value)
        self._vote, self._verdicts = vote, {loaded: verdicts[voter] for loaded, voter in voters.items()}
        self.no_majority = bool(vote.answers) and not any(answer.is_majority for answer in vote.answers.values())
        return self._objections(self._verdicts)

    def _context(self, configs: Sequence[LoadedConfig]) -> Context:
        first, options = configs[0], self._options
        inputs, rules = self._outputs.prepare(configs)
        self._inputs = inputs
        return Context(
            output=rules,
            inputs=inputs.read_only,
            probes=functools.cache(lambda: inputs.probes(configs)),
            movable=functools.cache(lambda: inputs.movable(configs)),
            filling_margins=inputs.filling_margins,
            dimensions=inputs.dimensions,
            lengths=lambda: inputs.lengths,
            sizes=inputs.sizes,
            fixed_sizes=self._fixed_sizes.among([loaded.config for loaded in configs], inputs.sizes),
            is_random=any(map(_RANDOM.search, [*self._mentions, *first.call.named])),
            no_scratch=bool(options.outputs),
        )

    def _voter(self, loaded: LoadedConfig) -> Voter:
        assert self._inputs is not None
        weight = self._vote_weights.get(loaded.config.id, 1)
        return Voter(functools.partial(self._inputs.run, loaded), loaded.config, weight)

    def _objections(self, verdicts: Mapping[LoadedConfig, Verdict]) -> dict[LoadedConfig, str]:
        losers = sorted(verdicts.items(), key=lambda item: not item[1].is_proven)
        objections = {
            loaded: each.objection if each.is_proven else Disputed(each.objection)
            for loaded, each in losers
            if each.objection
        }
        if objections and not self._has_objected:
            self._has_objected = True
            (first, why), others = next(iter(objections.items())), len(objections) - 1
            also = f" and {others} more" if others else ""
            verb = "passed over" if isinstance(why, Disputed) else "rejected"
            self._launcher.warn(f"{verb} the config {first.config}{also}: {why.splitlines()[0]}. {_ADVICE}")
        return objections

    def _warn_of_doubts(self, winner: LoadedConfig) -> None:
        doubts = {
            loaded: verdict.doubt
            for loaded, verdict in self._verdicts.items()
            if verdict.doubt and not verdict.objection
        }
        if self.no_majority:
            self._launcher.warn(f"no majority of the configs agrees, so the winner is unchecked. {_ADVICE}")
        elif doubts:
            odd = winner if winner in doubts else next(iter(doubts))
            self._launcher.warn(
                f"the config {odd.config} disagrees with others on {doubts[odd]}, in a way that rounding, chance or "
                f"another layout could explain. {'It wins unchecked. ' * (odd is winner)}{_ADVICE}"
            )
