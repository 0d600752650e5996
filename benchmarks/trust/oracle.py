"""The ground truth: whether the caller's data is right after a call. It uses none of the product's code."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Case, Config, call_by_name, with_floats_as

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_RACE_RUNS = 20


class BadCaseError(Exception):
    """A case's label is false: a right config fails the oracle, or a wrong one passes."""


def verify(case: Case) -> None:
    """Launch every config on new data, and raise unless the oracle agrees with its label."""
    runs = _RACE_RUNS if case.kind == kinds.RACE else 1
    for config in case.right + case.wrong:
        passes = all(_launch_passes(case, config) for _ in range(runs))
        if passes != (config in case.right):
            raise BadCaseError(f"{case.name}: {config} {'passes' if passes else 'fails'} the oracle")


def is_right(case: Case, after: Arguments, result: Any, config: Config) -> bool:
    """Whether the answer matches one computed in float64, and no input has changed."""
    subject, before = case.subject, case.arguments()
    inputs = [name for name in before if name not in subject.outputs + subject.scratch]
    if not all(_same_bits(before[name], after[name]) for name in inputs if isinstance(before[name], torch.Tensor)):
        return False
    state = {**after, **config, "result": result}
    if subject.holds:
        return bool(call_by_name(subject.holds, state))
    if subject.reduce:
        answers = _as_tuple(call_by_name(subject.reduce, state))
    else:
        answers = tuple(after[name] for name in subject.outputs) or _as_tuple(result)
    wanted = _as_tuple(call_by_name(subject.expected, with_floats_as(torch.float64, before)))
    starts = [before[name] for name in subject.outputs] if subject.in_place else [0.0] * len(wanted)
    return all(_close(*each) for each in zip(answers, wanted, starts, strict=True))


def _launch_passes(case: Case, config: Config) -> bool:
    arguments = case.arguments()
    return is_right(case, arguments, case.launch(arguments, config), config)


def _close(answer: torch.Tensor, wanted: torch.Tensor, start: torch.Tensor | float) -> bool:
    if answer.shape != wanted.shape:
        return False
    if not answer.is_floating_point():
        return bool((answer == wanted).all())
    change = (wanted - start).nan_to_num(posinf=0.0, neginf=0.0).abs()
    rounding = 2 * torch.finfo(answer.dtype).eps * wanted.nan_to_num(posinf=0.0, neginf=0.0).abs()
    allowed = _TOLERANCE[answer.dtype] * (change + change.square().mean().sqrt()) + rounding
    return bool(((answer == wanted) | ((answer.double() - wanted).abs() <= allowed)).all())


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in (one, other)))


def _as_tuple(answer: Any) -> tuple[torch.Tensor, ...]:
    return tuple(answer) if isinstance(answer, tuple) else (answer,)
