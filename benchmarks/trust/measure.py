"""Verify and tune the cases. Triton must be in its interpreter, so this needs a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence

import torch

from benchmarks.trust import cases, mutants, oracle, tuning
from benchmarks.trust.case import Case
from benchmarks.trust.score import Outcome

_TIMEOUT_S = 600
_MAX_WORKERS = 8

_cases: dict[str, tuple[Case, bool]] = {}  # With whether each is held out. Forked workers inherit them.


def measure(names: Sequence[str] = (), seen_only: bool = False) -> list[Outcome]:
    """Each tuning has a forked process and an empty cache, since some warnings are given once for each kernel."""
    warnings.simplefilter("ignore")  # NumPy reports the overflows of the seeded bugs.
    torch.set_num_threads(1)
    _load(seen_only)
    if unknown := set(names) - set(_cases):
        raise SystemExit(f"no such case: {', '.join(sorted(unknown))}")
    _finish_imports()
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, _MAX_WORKERS), maxtasksperchild=1) as pool:
        for job in [pool.apply_async(_verify, (name,)) for name in names or _cases]:
            job.get(_TIMEOUT_S)
        jobs = [pool.apply_async(_tune, (name, check)) for name in names or _cases for check in (True, False)]
        return [job.get(_TIMEOUT_S) for job in jobs]


def _load(seen_only: bool) -> None:
    _add(cases.written(), held_out=False)
    written = {name: case for name, (case, _) in _cases.items()}
    _add(mutants.read(cases.SEEN_MUTANTS, written), held_out=False)
    if not seen_only:
        _add(mutants.read(cases.HELD_OUT_MUTANTS, written), held_out=True)


def _add(new: Iterable[Case], *, held_out: bool) -> None:
    for case in new:
        if _cases.setdefault(case.name, (case, held_out))[0] is not case:
            raise oracle.BadCaseError(f"two cases are named {case.name}")


def _finish_imports() -> None:
    """Tune a Triton kernel and a function, so that no worker repeats the imports of a first tuning."""
    for name in "sgd", "ema":
        _tune(name, with_check=True)


def _verify(name: str) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)  # So `torch.empty` gives NaN, and not an earlier answer.
    oracle.verify(_cases[name][0])


def _tune(name: str, with_check: bool) -> Outcome:
    case, held_out = _cases[name]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["AUTOTUNE_CACHE_DIR"] = cache
        try:
            return tuning.tune(case, with_check, held_out)
        except Exception as error:
            raise RuntimeError(f"tuning {name} raised {error!r}") from error
