"""Draw mutants of the honest kernels, and print them as lines of a list. It uses none of the product's code.

Run it with TRITON_INTERPRET=1, and with fla and Liger on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import json
import multiprocessing
import random
import signal
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import Heuristics

from benchmarks.trust import cases, mutants, oracle
from benchmarks.trust.case import Arguments, Case, Config
from benchmarks.trust.mistakes import Edit, edits

_TIMEOUT_S = 20
_OTHER_SEEDS = range(1, 5)
_THIRDS = {"seen": {0}, "held-out": {1, 2}}


def draw(case: Case, bugs: Sequence[Case], most: int) -> Iterator[dict[str, Any]]:
    """Mutants that only some configs show, of different kinds. None gives the results of a known bug."""
    arguments, source = case.arguments(), mutants.source_of(case.subject)
    values = {name: [config.get(name) for config in case.right] for name in case.right[0]}
    blocks = {name: each for name, each in values.items() if name in source and {*map(type, each)} == {int}}
    candidates = list(edits(source, blocks, [name for name, value in arguments.items() if type(value) is int]))
    random.Random(case.name).shuffle(candidates)
    honest = _apart(case, None)
    known = [honest, *(_apart(dataclasses.replace(case, bug=bug.bug), None) for bug in bugs)]
    drawn: list[str] = []
    for edit in candidates if honest else ():
        if len(drawn) == most or edit.kind in drawn or not (runs := _apart(case, edit)) or runs in known:
            continue
        known.append(runs)
        wrong = [place for place, (_, passes) in enumerate(runs) if not passes]
        # A result that changes and still passes the oracle is neither clearly right nor clearly wrong.
        is_clear = all(place in wrong or run == honest[place] for place, run in enumerate(runs))
        if is_clear and 0 < len(wrong) < len(runs) and spares_the_rest(case, edit, wrong):
            drawn.append(edit.kind)
            yield {"kernel": case.name, "name": f"mutant-{len(drawn)}", **edit._asdict(), "wrong": wrong}


def spares_the_rest(case: Case, edit: Edit, wrong: Sequence[int]) -> bool:
    """Whether the other configs keep their bits on other data too, also with no ties in it.

    One that skips input may miss no maximum by luck, or because the maximum is everywhere.
    """
    right = [config for place, config in enumerate(case.right) if place not in wrong]
    noisy = dataclasses.replace(case.subject, arguments=lambda: _with_noise(case.subject.arguments()))
    draws = itertools.product((case.subject, noisy), _OTHER_SEEDS)
    others = (dataclasses.replace(case, right=right, subject=subject, seed=seed) for subject, seed in draws)
    return all((honest := _apart(other, None)) and _apart(other, edit) == honest for other in others)


def _with_noise(arguments: Arguments) -> Arguments:
    for value in arguments.values():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            value.data.copy_(value.double() * (1 + torch.rand(value.shape) / 16))
    return arguments


def _apart(case: Case, edit: Edit | None) -> list[tuple[bytes, bool]]:
    """For each config: a hash of its results, and whether they are right. Empty if any raises, crashes or hangs."""
    global _job  # A kernel cannot be pickled, and a forked child inherits this.
    _job = case, edit
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, contextlib.suppress(Exception):
        return pool.submit(_run_job).result()
    return []


_job: tuple[Case, Edit | None]


def _run_job() -> list[tuple[bytes, bool]]:
    signal.alarm(_TIMEOUT_S)
    case, edit = _job
    case = dataclasses.replace(case, subject=mutants.mutated(case.subject, edit)) if edit else case
    return [_run(case, config) for config in case.right]


def _run(case: Case, config: Config) -> tuple[bytes, bool]:
    result, digest = case.launch(arguments := case.arguments(), config), hashlib.sha256()
    for value in tree_leaves([result, [value for name, value in arguments.items() if name != "BUG"]]):
        if hasattr(value, "dtype"):
            digest.update(torch.as_tensor(value).flatten().contiguous().view(torch.uint8).numpy())
    return digest.digest(), oracle.is_right(case, arguments, result, config)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust.draw", description=__doc__)
    parser.add_argument("part", choices=_THIRDS, help="the third of the kernels that rules are fitted to, or the rest")
    parser.add_argument("--most", type=int, default=3, help="how many mutants of one kernel to draw")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    written = list(cases.written())
    for case in written:
        kernel = case.subject.kernel
        is_drawn = not case.kind and not case.warm and not isinstance(kernel, Heuristics)
        if is_drawn and zlib.crc32(kernel.__name__.encode()) % 3 in _THIRDS[options.part]:
            bugs = [each for each in written if each.bug and each.subject.kernel is kernel]
            for row in draw(case, bugs, options.most):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
