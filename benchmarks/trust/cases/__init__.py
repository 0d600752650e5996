"""The kernels and their bugs. Each module has a list `CASES`.

A kernel's `BUG` argument names the mistake in its code, and is the same for all configs. The mistake gives a wrong
answer under only some of them, so nothing in a config says that it is the wrong one.

The modules are model-written, without sight of the vote's rules. The lists of mutants come from `draw`. The rules are
fitted to all but `mutants_held_out.jsonl`, so do not read that file or its misses to change a rule.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.trust.case import Case

SEEN_MUTANTS, HELD_OUT_MUTANTS = (Path(__file__).with_name(f"mutants_{part}.jsonl") for part in ("seen", "held_out"))


def written() -> Iterator[Case]:
    for module in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{module.name}").CASES
