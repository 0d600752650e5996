"""A small tuning and its input, for the tests of what trials leave behind."""

import torch

from autotune import autotune
from tests.support import blocks


def tuned(fn, configs=None, **options):
    return autotune(configs or blocks(1, 2, 3), **{"iters": 2, "warmup_iters": 1, **options})(fn)


def data():
    return torch.tensor([1.0, -2.0, 3.0, 5.0])
