"""The vote that compares configs with each other when there is no reference. It must not reject a correct kernel."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from profiler.mismatch import describe
from profiler.tensors import bits, same_bits
from profiler.tolerance import Tolerance, default_tolerance, mismatches

Results = Mapping[str, torch.Tensor]

_ALLOWED_MISMATCH = 0.001  # Rounding can tip a threshold or a tie, and change a few elements entirely.
_OTHER_FOOTPRINT = 0.05


@dataclass(frozen=True, eq=False)
class Voter:
    """A config in a vote. `run` launches the config from the baseline; the outputs last until the next launch."""

    run: Callable[[], Results]
    weight: int = 1


@dataclass(frozen=True)
class Verdict:
    confirmed: bool = False  # The config agrees with the majority on some output.
    excused: bool = False  # The config disagrees on some output, in a way that a correct kernel could.
    objection: str | None = None  # How the config clearly disagrees, if nothing excuses that.


@dataclass(eq=False)
class Vote:
    """A separate majority vote on each output. It keeps one copy of each output, however many configs there are."""

    baseline: Results  # Each argument before a launch.
    _: KW_ONLY
    on_gpu: bool  # The results may be host copies of a GPU's.
    random: bool  # The kernel draws random numbers.
    no_scratch: bool
    tolerance: Tolerance | None
    max_mismatch: float

    def __post_init__(self) -> None:
        self.max_mismatch = max(self.max_mismatch, _ALLOWED_MISMATCH)
        self.majority: dict[str, torch.Tensor] = {}
        self.votes: Counter[str] = Counter()

    def hold(self, voters: Sequence[Voter]) -> dict[Voter, Verdict]:
        """Find the majority result of each output, and return each voter's verdict."""
        # Boyer-Moore: one pass leaves the only result that can have a majority, and a second counts it.
        leads: Counter[str] = Counter()
        for voter in voters:
            for name, result in self._changed(voter.run()).items():
                self.votes[name] += voter.weight
                agrees = name in self.majority and self._agree(result, self.majority[name])
                leads[name] += voter.weight if agrees else -voter.weight
                if leads[name] < 0:
                    self.majority[name], leads[name] = result.clone(), -leads[name]
        everyone = sum(voter.weight for voter in voters)
        if all(lead == everyone for lead in leads.values()):
            return dict.fromkeys(voters, Verdict(confirmed=any(map(self._is_evidence, leads))))

        support: Counter[str] = Counter()
        for voter in voters:
            for name, result in self._changed(voter.run()).items():
                support[name] += voter.weight * self._agree(result, self.majority[name])
        counters = {name for name in self.majority if self._is_counter(name)}
        ignored = counters if counters != self.majority.keys() and not self.no_scratch else set()
        decided = {name for name in self.majority if 2 * support[name] > self.votes[name]} - ignored
        self.majority = {name: result for name, result in self.majority.items() if name in decided}
        return {voter: self.judge(voter) for voter in voters}

    def judge(self, voter: Voter, *, has_agreed: bool = False) -> Verdict:
        """Run one config, compare its outputs with the majority's, and return the verdict."""
        if not self.majority:
            return Verdict()
        results = {name: result for name, result in self._changed(voter.run()).items() if name in self.majority}
        # Leaving only some outputs unwritten is excused: not every config needs every scratch argument.
        if (left_out := [name for name in self.majority if name not in results]) and (self.no_scratch or not results):
            return Verdict(objection=f"writes nothing to {', '.join(left_out)}, unlike most configs")
        dissent = [name for name, result in results.items() if not self._agree(result, self.majority[name])]
        confirmed = any(self._is_evidence(name) for name in results if name not in dissent)
        for name in dissent:
            if not self._excused(name, results[name]):
                result = results[name].clone()
                # Results that differ from run to run prove nothing, unless some run agrees with the majority.
                again = voter.run().get(name, result)
                if has_agreed or self._agree(again, result) or self._agree(again, self.majority[name]):
                    details = describe(result, self.majority[name], self._tolerance(result))
                    return Verdict(objection=f"{name} disagrees with most configs: {details}")
                break
        return Verdict(confirmed=confirmed, excused=bool(dissent))

    def _is_evidence(self, name: str) -> bool:
        """Whether agreement on an output shows anything. A new tensor of zeros is what doing nothing would give."""
        return self.votes[name] > 1 and (name in self.baseline or bool((self.majority[name] != 0).any()))

    def _changed(self, results: Results) -> dict[str, torch.Tensor]:
        """The results that differ from the baseline. A run has no vote on an output that it left unchanged."""
        same = {name for name in results.keys() & self.baseline.keys() if same_bits(results[name], self.baseline[name])}
        return {name: result for name, result in results.items() if name not in same}

    def _footprint(self, name: str, result: torch.Tensor) -> torch.Tensor:
        if name not in self.baseline:
            return torch.ones_like(result, dtype=torch.bool)
        return (bits(result) != bits(self.baseline[name])) & (result != self.baseline[name])  # NaN, and -0.0.

    def _is_counter(self, name: str) -> bool:
        """Whether an output is a counter, flag or lock: integers that all end as one value, which the grid may set."""
        result = self.majority[name]
        if result.is_floating_point() or name not in self.baseline:
            return False
        written = bits(result)[self._footprint(name, result)]
        return bool(written.min() == written.max())

    def _excused(self, name: str, result: torch.Tensor) -> bool:
        agreed = self.majority[name]
        if result.shape != agreed.shape:
            return True  # Another layout.
        theirs, ours = self._footprint(name, agreed), self._footprint(name, result)
        bad = mismatches(result, agreed, self._tolerance(result)) & theirs
        size = int(theirs.sum())
        if int((ours & ~theirs).sum()) > _OTHER_FOOTPRINT * size and int((theirs & ~ours).sum()):
            return True  # The config writes to other places, and not just to fewer.
        if int((bad & ours).sum()) <= self.max_mismatch * size and not (bad & ours & (result != result)).any():
            return not (bad & ~ours).any()  # The written values are right, so none may be missing.
        if int((theirs != ours).sum()) > _OTHER_FOOTPRINT * size and (ours & (result != 0)).any():
            return True  # Footprint and values both differ: another layout.
        # As bits, since CUDA cannot index uint16, uint32 or uint64.
        first, second = (bits(values)[theirs | ours].view(values.dtype) for values in (result, agreed))
        if self.random and _same_distribution(first, second):
            return True
        return _is_permutation(first, second, self.on_gpu) or _same_total(first, second)

    def _tolerance(self, result: torch.Tensor) -> Tolerance:
        if self.tolerance:
            return self.tolerance
        if result.is_floating_point():
            usual = default_tolerance(result.dtype, on_gpu=self.on_gpu)
            return Tolerance(relative=max(0.1, usual.relative), absolute=usual.absolute)
        return Tolerance() if result.dtype == torch.bool else Tolerance(absolute=1.0)

    def _agree(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        if first.shape != second.shape:
            return False
        return same_bits(first, second) or not mismatches(first, second, self._tolerance(second)).any()


def _is_permutation(first: torch.Tensor, second: torch.Tensor, on_gpu: bool) -> bool:
    """Whether two tensors hold the same values in another order, as when an atomic counter hands out slots."""
    tolerance = default_tolerance(first.dtype, on_gpu=on_gpu)
    return not mismatches(first.double().sort().values, second.double().sort().values, tolerance).any()


def _same_total(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are partial sums of one total. Probabilities do not count: their total is always the same."""
    first, second = first.double(), second.double()
    are_probabilities = bool(((second >= 0) & (second <= 1)).all())
    margin = 1e-3 * torch.linalg.vector_norm(first - second) / math.sqrt(first.numel())
    return not are_probabilities and bool((first.sum() - second.sum()).abs() < margin + 1e-6 * second.abs().sum())


def _same_distribution(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same mean and deviation, as random streams that depend on the block size do."""
    first, second = first.double(), second.double()
    margin = max(6 / math.sqrt(first.numel()), 0.02) * second.std(correction=0)
    moments = (first.mean() - second.mean(), first.std(correction=0) - second.std(correction=0))
    return all(bool(difference.abs() <= margin) for difference in moments)
