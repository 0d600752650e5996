"""The configs in a vote, and the counting that finds the value that most of them give for each output."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from profiler.agreement import Output
from profiler.probes import Probe, Results, Run

_MOST_CANDIDATES = 8
_LEAST_BLOCK = 8
REDUCTION = 4  # Partial results are at least this many times fewer than the values that they reduce.
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")

ANY_OUTPUT = ""
Facts = dict[tuple[Any, str], bool]  # For a subject and an output, whether some property holds, where that is known.


@dataclass(frozen=True, eq=False)
class Voter:
    """A config in a vote. `run({})` launches the config from the baseline; the outputs last until the next launch."""

    run: Run
    config: Mapping[str, Any]
    weight: int = 1

    @property
    def parameters(self) -> dict[str, Any]:
        """The kernel's own parameters, without the compiler's options."""
        return {name: value for name, value in self.config.items() if name not in _LAUNCH_OPTIONS}

    @property
    def sizes(self) -> dict[str, int]:
        """The parameters that are positive integers."""
        return {name: size for name, size in self.parameters.items() if type(size) is int and size > 0}

    @property
    def blocks(self) -> dict[str, int]:
        """The parameters that may be block sizes."""
        return {name: size for name, size in self.parameters.items() if is_block(size)}


@dataclass(frozen=True)
class Verdict:
    confirmed: bool = False  # The config is close to a majority on every output.
    doubt: str | None = None  # An output on which it is not.
    objection: str | None = None  # Why it must not win.
    is_proven: bool = False  # The objection makes it wrong, and not just disputed.
    has_defect: bool = False  # Then it loses even if it agrees with others once merged.
    overturns: bool = False  # It shows a defect in the configs that give the answers.
    differing: frozenset[str] = frozenset()  # The outputs on which it is not close to the answer.
    scratch: frozenset[str] = frozenset()  # Those of them that the caller probably does not use.


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a vote knows about the call."""

    output: Callable[[str], Output]
    inputs: Results
    probes: Callable[[], Sequence[Probe]]  # None if the kernel must not be run on altered inputs.
    movable: Callable[[], Results]  # The values of all the inputs that may be reordered.
    filling_margins: Callable[[], AbstractContextManager[None]]  # Puts large values after each altered input.
    dimensions: set[int]  # The tensors' sizes.
    lengths: Callable[[], Collection[int]]  # The call's integers. Any may be the length of a padded tensor's data.
    sizes: Collection[int]  # The integer arguments and the tensors' sizes. Blocks may divide any of them.
    fixed_sizes: Mapping[str, int]  # For some parameters, a number in the code that may stand in their place.
    is_random: bool
    no_scratch: bool

    @functools.cached_property
    def stated(self) -> set[int]:
        """The call's integers and sizes, at any of which data may end."""
        return {length for length in (*self.lengths(), *self.sizes) if length > 1}

    def signs_of_padding(self, edge: int, voter: Voter) -> int:
        """How surely an edge is a length in the call, rounded up to a config's block: 0 (not), 1 (maybe) or 2.

        Many integers round up to a first block, and a tensor of integers may hold anything, so each costs 1.
        """
        pairs = itertools.product(self.stated - self.dimensions, voter.blocks.values())
        fitting = [(length, block) for length, block in pairs if length + -length % block == edge < 2 * length]
        return max(((length in self.sizes) + (edge > block) for length, block in fitting), default=0)

    def constants(self, end: int = 1) -> dict[str, torch.Tensor]:
        """Each input that may be probed, with its least (0) or greatest (1) value throughout."""
        return {probe.name: probe.constant(end) for probe in self.probes()}

    def is_reduced(self, name: str, value: torch.Tensor) -> bool:
        size = int(self.output(name).written(value).sum())
        return any(REDUCTION * size <= source.numel() for source in self.inputs.values())

    def agree(self, name: str, result: torch.Tensor, agreed: torch.Tensor, *, closely: bool) -> bool:
        """Whether two values of an output agree closely, or else but for rounding and chance."""
        if closely:
            return self.output(name).is_close(result, agreed)
        output = self.output(name)
        return output.is_near(result, agreed) or (self.is_random and output.may_be_chance(result, agreed))


@dataclass
class Answer:
    """The commonest value of one output, and the configs that give it."""

    value: torch.Tensor
    voters: list[Voter]
    is_close: bool  # False if those configs agree only roughly.
    camps: Sequence[list[Voter]] = ()  # The configs that give each value, this one among them.
    is_majority: bool = False
    is_over_half: bool = False  # Of all the configs. A smaller camp also counts as a majority if it has no rival.
    is_outvoted: bool = False  # A majority gives another value.
    is_spared: bool = False  # Its configs are exactly those that lack some trigger of bugs.

    def is_independent_of(self, voter: Voter) -> bool:
        return self.is_over_half and self.varies_like(voter)

    def varies_like(self, voter: Voter) -> bool:
        """Whether its configs vary in each parameter in which this voter differs from all of them."""
        configs = [other.config for other in self.voters]
        seen = {name: {repr(config.get(name)) for config in configs} for name in {*voter.config, *configs[0]}}
        return all(len(values) > 1 or repr(voter.config.get(name)) in values for name, values in seen.items())

    def camp_of(self, voter: Voter) -> list[Voter]:
        return next((camp for camp in self.camps if voter in camp), [])

    def are_alike(self, voter: Voter, other: Voter, is_random: bool) -> bool:
        """Whether two configs give the same values, or random ones with the same distribution."""
        return self.camp_of(voter) == self.camp_of(other) or (is_random and {voter, other} <= {*self.voters})

    def outvotes(self, voter: Voter) -> bool:
        """Whether its configs are over half, and twice as many as a voter's camp and all others of several configs.

        It takes three times as many if that camp has no block in common.
        """
        theirs, votes = self.camp_of(voter), weight_of(self.voters)
        blocks = [set(other.blocks.items()) for other in theirs]
        is_unlike = bool(blocks) and all(blocks) and not set.intersection(*blocks)
        rivals = [camp for camp in self.camps if camp[0] not in self.voters and (len(camp) > 1 or camp is theirs)]
        is_most = self.is_majority and self.is_close and 2 * votes > sum(map(weight_of, self.camps))
        return is_most and votes >= (3 if is_unlike else 2) * sum(map(weight_of, rivals))

    def has_one_layout(self, voter: Voter) -> bool:
        """Whether this voter's parameters do not choose a layout. A rough agreement does not show that."""
        return self.is_close and self.is_independent_of(voter)


def is_block(value: object) -> bool:
    return type(value) is int and value >= _LEAST_BLOCK


def weight_of(voters: Collection[Voter]) -> int:
    return sum(voter.weight for voter in voters)


def by_values(voters: Iterable[Voter], answers: Iterable[Answer]) -> list[list[Voter]]:
    """The voters, grouped by their camps on these outputs."""
    places = [{voter: place for place, camp in enumerate(answer.camps) for voter in camp} for answer in answers]
    groups: dict[tuple[int | None, ...], list[Voter]] = {}
    for voter in voters:
        groups.setdefault(tuple(each.get(voter) for each in places), []).append(voter)
    return list(groups.values())


def count(voters: Sequence[Voter], context: Context, *, closely: bool, skip: Collection[str] = ()) -> dict[str, Answer]:
    """The answer for each output. Each pass over the voters counts those who agree with one more candidate.

    The answer counts as a majority's if more than half give it, or if several do and each other config stands alone.
    A config has no vote on an output that it leaves unchanged.
    """
    camps: dict[str, list[list[Voter]]] = {}
    answers: dict[str, Answer] = {}
    waiting: dict[str, list[Voter]] | None = None
    for turn in range(_MOST_CANDIDATES):
        candidates: dict[str, Answer] = {}
        others: dict[str, list[Voter]] = {}
        # From both ends in turn, since a list often begins with several configs that are too small.
        for voter in voters[:: -1 if turn % 2 else 1]:
            if waiting is not None and not any(voter in rest for rest in waiting.values()):
                continue
            for name, result in voter.run({}).items():
                output = context.output(name)
                if name in skip or (
                    output.is_untouched(result) if waiting is None else voter not in waiting.get(name, ())
                ):
                    continue
                if name not in candidates:
                    candidates[name] = Answer(result.clone(), [voter], closely)
                elif context.agree(name, result, candidates[name].value, closely=closely):
                    candidates[name].voters.append(voter)
                else:
                    others.setdefault(name, []).append(voter)
        for name, candidate in candidates.items():
            camps.setdefault(name, []).append(candidate.voters)
            if name not in answers or weight_of(candidate.voters) > weight_of(answers[name].voters):
                answers[name] = candidate
            best, uncounted = answers[name], weight_of(others.get(name, []))
            weight, rivals = weight_of(best.voters), [weight_of(c) for c in camps[name] if c is not best.voters]
            stands_out = weight > 1 and not uncounted and max(rivals, default=1) == 1
            best.is_majority = stands_out or weight > sum(rivals) + uncounted
            best.is_over_half, best.camps = 2 * weight > weight_of(voters), camps[name]
        if not (waiting := others):
            break
    for name, rest in (waiting or {}).items():
        camps[name] += [[voter] for voter in rest]
    return answers
