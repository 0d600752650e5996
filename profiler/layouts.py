"""The vote among configs that lay out partial results differently. It compares what the caller would merge them to."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from profiler.ballots import Answer, Context, Verdict, Voter, by_values
from profiler.likelihood import Ranking
from profiler.merges import Merge, Parts, dequantising, merges_of
from profiler.probes import ProbeFailed
from profiler.tolerance import default_tolerance
from profiler.triggers import Camps

_SAMPLE = 4096  # The elements of each merged result that are kept.
_MANY = 16  # Fewer merged values could agree by chance.
_NEAR = 0.25  # If no merge makes two layouts agree, one that brings them this close is taken to be the caller's.
_GROSS, _ODDS = 0.03, 3
_LEAST_GROUP, _MOST_FIELDS = 4, 4


class _Merged(NamedTuple):
    """A sample of one layout's merged result."""

    values: torch.Tensor
    size: float
    terms: int = 0  # How many values were merged.
    slack: torch.Tensor | float = 0.0  # How far quantising may have moved each value.

    def gap(self, other: _Merged) -> float:
        if self.values.shape != other.values.shape or not other.size:
            return math.inf
        excess = ((self.values - other.values).abs() - self.slack - other.slack).clamp(min=0)
        return float(torch.linalg.vector_norm(excess)) / other.size


class LayoutVote:
    """`verdicts` are those on the unmerged values, and `answers` say which configs give the same ones."""

    def __init__(
        self, context: Context, answers: Mapping[str, Answer], verdicts: Mapping[Voter, Verdict], ranking: Ranking
    ) -> None:
        self._context, self._answers, self._verdicts, self._ranking = context, answers, verdicts, ranking
        self.cleared: dict[Voter, Verdict] = {}  # The new verdicts on configs that agree once merged.
        self.merged: defaultdict[Voter, set[str]] = defaultdict(set)  # The outputs on which they do.
        floats = [name for name, answer in answers.items() if answer.value.is_floating_point()]
        self._varying = [name for name in floats if len(self._layouts([name])) > 1]
        self._may_be_scratch = len(self._varying) < len(floats) and not context.no_scratch
        self._axes = {name: axis for name in self._varying if (axis := self._axis_of_parts(name)) is not None}

    def hold(self) -> dict[Voter, Verdict]:
        """The verdicts on the configs whose merged results differ from the likeliest."""
        weights = {name: self._weights(name) for name in self._varying}
        names = (name for name in self._varying if not any(name in others for others in weights.values()))
        return next(filter(None, (self._judge(name, weights[name]) for name in names)), {})

    def _judge(self, name: str, weights: Sequence[str]) -> dict[Voter, Verdict]:
        codes, value = self._codes(name)[:1], self._answers[name].value
        layouts = self._layouts(names := [name, *weights, *codes])
        # Among many values, the largest decide a log-sum-exp, whatever the layout.
        is_reduced = all(self._context.is_reduced(name, layout[0].run({})[name]) for layout in layouts)
        usual = merges_of(name, self._axes.get(name), weights, is_reduced=is_reduced)
        merges = [dequantising(codes[0], name)] if codes else list(usual)
        merged: dict[Merge, list[_Merged]] = {merge: [] for merge in merges}
        for layout in layouts:
            parts = self._parts(layout[0], names)
            for merge, results in merged.items():
                results.append(_sample(merge, parts, name))
        if codes and not all(result.size for result in merged[merges[0]]):  # Groups of a form that we do not know.
            return {}
        dtypes = (tensor.dtype for tensor in (value, *(() if codes else self._context.inputs.values())))
        tolerance = default_tolerance(*dtypes, on_gpu=value.is_cuda).relative
        if any(all(each.gap(results[0]) <= tolerance for each in results) for results in merged.values()):
            self._clear(itertools.chain(*layouts), names, len(layouts))
            return {}
        if (found := self._likeliest(merged, layouts, names, tolerance)) is None:
            return {}
        merge, agreed = found
        results, verdicts = merged[merge], dict[Voter, Verdict]()
        likeliest, counts = results[agreed[0]], {results[at].terms for at in agreed}
        # Under the tolerance of coarse inputs, layouts may agree by chance.
        closely = default_tolerance(value.dtype, on_gpu=value.is_cuda).relative / 10
        may_be_means = len(agreed) > len(counts) == 1  # Those of equal parts add up alike, and of unequal ones do not.
        for layout, result in zip(layouts, results, strict=True):
            if (gap := result.gap(likeliest)) <= tolerance:
                self._clear(layout, names, len(agreed))
            elif not may_be_means or result.terms in counts:
                theirs, ours = (sum(each.gap(side) <= closely for each in results) for side in (likeliest, result))
                is_gross = gap > _GROSS and theirs >= _ODDS * max(ours, 1)
                if is_gross or len(result.values) >= _MANY:
                    why = f"the {merge.name} of {name} differs by {gap:.2%} from that of other configs"
                    pair = layout[0], layouts[agreed[0]][0]
                    is_proven = is_gross and (not may_be_means or self._differ_on_constants(pair, name))
                    verdicts |= dict.fromkeys(layout, Verdict(objection=why, is_proven=is_proven))
        return verdicts

    def _differ_on_constants(self, voters: tuple[Voter, Voter], name: str) -> bool:
        """Whether constant inputs are seen to give other values. Means do not, however the parts are chosen."""
        with contextlib.suppress(ProbeFailed):
            if inputs := self._context.constants():
                ours, theirs = (voter.run(inputs)[name].clone() for voter in voters)
                return not self._context.output(name).is_close(ours, theirs)
        return False

    def _likeliest(
        self, merged: Mapping[Merge, list[_Merged]], layouts: Camps, names: Sequence[str], tolerance: float
    ) -> tuple[Merge, list[int]] | None:
        """The merge that the caller seems to use, and the layouts that are likeliest to be right under it."""
        for merge in filter(lambda each: each.slack, merged):  # Dequantising may give an input back.
            shape = self._answers[names[-1]].value.shape
            for source in (_kept(each.double()) for each in self._context.inputs.values() if each.shape == shape):
                exact = _Merged(source, float(torch.linalg.vector_norm(source)))
                if restoring := [at for at, result in enumerate(merged[merge]) if result.gap(exact) <= tolerance]:
                    return merge, restoring
        camps = {merge: _camps(results, tolerance / 10) for merge, results in merged.items() if merge.is_distinct}
        # Sums of squares come near to adding up. They stand beside means, in another output or along a short axis.
        shape, axis = self._answers[names[0]].value.shape, self._axes.get(names[0])
        has_fields = len(shape) > (axis or 0) + 1 and 1 < shape[-1] <= _MOST_FIELDS
        is_alone = self._axes.keys() <= {*names} and not has_fields
        fitting = [merge for merge in camps if self._fits(merged[merge], camps[merge], is_alone and merge.is_sum)]
        if not fitting:
            return None
        merge = min(fitting, key=lambda each: (len(camps[each]), _nearest(merged[each])))
        sides = [[voter for at in camp for voter in layouts[at]] for camp in camps[merge]]
        side, *level = self._ranking.best(sides, are_merged=True)
        return None if level else (merge, camps[merge][side])

    def _clear(self, voters: Iterable[Voter], names: Sequence[str], layouts: int) -> None:
        """Note that outputs agree once merged. Equal totals end no dispute, and may be chance in two `layouts`."""
        is_in_parts = len(names) > 1 or names[0] in self._axes
        are_sums = layouts > 2 and self._context.is_reduced(names[0], self._answers[names[0]].value)
        for voter in voters if is_in_parts or are_sums else ():
            self.merged[voter].update(names)
            verdict = self._verdicts[voter]
            if is_in_parts and not verdict.has_defect and verdict.differing <= verdict.scratch | self.merged[voter]:
                self.cleared[voter] = dataclasses.replace(verdict, objection=None)

    def _fits(self, results: Sequence[_Merged], camps: Sequence[Sequence[int]], is_alone: bool) -> bool:
        """Whether a merge brings layouts together as only the caller's would."""
        agreeing = max(map(len, camps))
        if len(results[0].values) < _MANY or self._may_be_scratch:
            return agreeing > 2 and 2 * agreeing >= len(results)
        return agreeing > 1 or (is_alone and _nearest(results) < _NEAR)

    def _layouts(self, names: Sequence[str]) -> list[list[Voter]]:
        """The configs that write all these outputs and may yet win, grouped by their values."""
        answers = [self._answers[name] for name in names]
        writing = set(self._verdicts).intersection(*(itertools.chain(*answer.camps) for answer in answers))
        return by_values(
            (voter for voter in self._verdicts if voter in writing and self._may_win(voter, names[0])), answers
        )

    def _may_win(self, voter: Voter, name: str) -> bool:
        """Only dequantising ends a dispute, since a sum also hides the zeros of a store past the end."""
        may_have_other_groups = bool(self._codes(name)) and not self._answers[name].has_one_layout(voter)
        verdict = self._verdicts[voter]
        return not verdict.is_proven and (may_have_other_groups or not verdict.objection)

    def _axis_of_parts(self, name: str) -> int | None:
        """The only axis along which configs write different numbers of slices, if there is one."""
        counts = set()
        for layout in self._layouts([name]):
            written = self._context.output(name).written(layout[0].run({})[name])
            slices = (written.movedim(axis, 0).reshape(size, -1) for axis, size in enumerate(written.shape))
            counts.add(tuple(int(each.any(1).sum()) for each in slices))
        axes = [axis for axis, each in enumerate(zip(*counts, strict=False)) if len(set(each)) > 1]
        return axes[0] if len(axes) == 1 and len(set(map(len, counts))) == 1 else None

    def _weights(self, name: str) -> list[str]:
        """The outputs that have one value for each row of this one's parts, as a log-sum-exp does."""
        rows, axis = self._answers[name].value.shape[:-1], self._axes.get(name)
        voter = self._answers[name].voters[0]
        shapes = {other: result.shape for other, result in voter.run({}).items()} if axis is not None else {}
        return [other for other, along in self._axes.items() if along == axis and shapes.get(other) == rows]

    def _codes(self, name: str) -> list[str]:
        """The outputs that this one could be the scales of."""
        least = _LEAST_GROUP * self._answers[name].value.numel()
        values = ((other, answer.value) for other, answer in self._answers.items())
        return [other for other, value in values if value.dtype is torch.int8 and value.numel() >= least]

    def _parts(self, voter: Voter, names: Sequence[str]) -> Parts:
        results, output = voter.run({}), self._context.output
        values = {name: results[name].double().where(output(name).written(results[name]), math.nan) for name in names}
        return Parts(values, voter.sizes.values())


def _sample(merge: Merge, parts: Parts, name: str) -> _Merged:
    values = _kept(merge.apply(parts))
    # A single total may cancel to nearly zero, and still carries the rounding errors of its terms.
    terms = parts[name].nan_to_num(0.0, 0.0, 0.0) if len(values) == 1 else values
    size = max(float(torch.linalg.vector_norm(each)) for each in (values, terms))
    return _Merged(values, size, int((~parts[name].isnan()).sum()), _kept(merge.slack(parts)) if merge.slack else 0.0)


def _kept(merged: torch.Tensor) -> torch.Tensor:
    values = merged.flatten()
    if len(values) > _SAMPLE:
        places = torch.randint(len(values), (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
        values = values[places.to(values.device)]
    return values.nan_to_num(0.0, 0.0, 0.0).cpu()


def _camps(results: Sequence[_Merged], tolerance: float) -> list[list[int]]:
    """The indices of the results, grouped by agreement."""
    camps: list[list[int]] = []
    for index, result in enumerate(results):
        if camp := next((camp for camp in camps if result.gap(results[camp[0]]) <= tolerance), None):
            camp.append(index)
        else:
            camps.append([index])
    return camps


def _nearest(results: Sequence[_Merged]) -> float:
    """The least gap between two results, as a share of the values' spread. Equal numbers of parts are near anyway."""
    spreads = [
        each._replace(size=float(torch.linalg.vector_norm(each.values - each.values.mean()))) for each in results
    ]
    pairs = itertools.combinations(spreads, 2)
    return min((first.gap(second) for first, second in pairs if first.terms != second.terms), default=math.inf)
