"""Try configs in a random order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autotune.config import Config
from autotune.search.domain import Domain


def in_random_order(domain: Domain, seed: int) -> Iterator[Config]:
    """For `Exhaustive` to walk. Each allowed config comes once, even if several parts of a space hold it."""
    seen = set()
    for point in domain.shuffled(np.random.default_rng(seed)):
        if point not in seen and (config := domain.config(point)) is not None:
            seen.add(point)
            yield config
