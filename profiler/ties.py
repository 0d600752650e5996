"""Tells whether two configs' indices differ only in ties, where the scores are computed inside the kernel."""

import contextlib

import torch

from profiler.probes import ProbeFailed, Results, Run
from profiler.symmetry import reordered

_SAMPLES = 16


def are_ties(run: Run, inputs: Results, name: str, result: torch.Tensor, agreed: torch.Tensor) -> bool:
    """Whether `run`, whose output `name` is `agreed`, finds the places in `result` just as good.

    A config that prefers one place to another follows its data when the two are exchanged. In a tie it stays put.
    """
    if result.dtype not in (torch.int32, torch.int64):
        return False
    generator = torch.Generator().manual_seed(0)
    differing = (result != agreed).flatten().nonzero().flatten().cpu()
    sample = differing[torch.randperm(len(differing), generator=generator, device="cpu")[:_SAMPLES]].tolist()
    ours, theirs = (dict(zip(sample, each.flatten()[sample].tolist(), strict=True)) for each in (result, agreed))

    def stays(element: int, other: int, length: int) -> bool:
        order, place = torch.arange(length, device="cpu"), theirs[element]
        order[place], order[other] = other, place
        after = run({key: reordered(values, {length: order}) for key, values in inputs.items()}).get(name)
        return after is not None and after.shape == agreed.shape and int(after.flatten()[element]) == place

    places = [*ours.values(), *theirs.values()]
    with contextlib.suppress(ProbeFailed):
        for length in sorted({size for values in inputs.values() for size in values.shape}):
            if all(0 <= place < length for place in places) and all(stays(at, ours[at], length) for at in sample):
                # Along an axis that the indices do not count, it would stay put whatever is exchanged.
                others = torch.randint(length, (_SAMPLES,), generator=generator, device="cpu").tolist()
                if 2 * sum(stays(sample[0], other, length) for other in others) < _SAMPLES:
                    return True
    return False
