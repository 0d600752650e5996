"""Tile waste and waves: the steps in a config's speed, which a smooth function of the sizes cannot follow.

Which parameter divides which size, and how many tiles the device runs at once, are found from the times.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.times import Encoded
from autotune.prediction.signatures import Floats

_Split = tuple[int, int]  # The column of a size, and that of the parameter that divides it.

# The grid is chosen among rough widths, and then its width among all.
_ROUGH_WIDTHS, _WIDTHS = (34, 48, 58, 68, 82, 96, 114, 136, 192, 272), range(16, 321, 2)
_MOST_GRIDS = 120
_MOST_TERMS = 6
_LEAST_GAIN = 20  # A term must explain this many times what one of pure noise would.


@dataclass(frozen=True)
class Term:
    """The logarithm of the work done over the work needed, when a grid of tiles runs `width` at a time."""

    splits: tuple[_Split, ...]
    width: int = 1
    last_wave_only: bool = False  # Count only the idle part of the last of several waves.

    def __call__(self, sizes: Floats, parameters: Floats) -> Floats:
        """A row for each signature, and a column for each config."""
        parts = [sizes[:, size, None] / parameters[:, parameter] for size, parameter in self.splits]
        tiles, needed = np.ceil(parts[0]), parts[0]
        for part in parts[1:]:
            tiles, needed = tiles * np.ceil(part), needed * part
        waves = tiles / self.width
        return np.asarray(
            np.log(np.ceil(waves) / (np.maximum(waves, 1) if self.last_wave_only else needed / self.width))
        )


def parameters_of(configs: Sequence[Encoded]) -> Floats:
    """A row for each config: 1, for a size that is not tiled, and then each parameter that may be a tile's side."""
    names = sorted({name for config in configs for name in config})
    columns = [[_side(config.get(name)) for config in configs] for name in names]
    return np.array([[1.0] * len(configs), *(column for column in columns if len(set(column)) > 1)]).T


def chosen_terms(sizes: Floats, parameters: Floats, values: Floats, whiten: Callable[[Floats], Floats]) -> list[Term]:
    """The terms that explain `values`. `whiten` removes from a matrix what a smooth function explains, and flattens."""
    left = whiten(values)

    def loss_explained(term: Term) -> float:
        column = whiten(term(sizes, parameters))
        return round(float(min(float(column @ left), 0) ** 2 / (column @ column + 1e-6)), 9)

    splits = list(itertools.product(range(sizes.shape[1]), range(parameters.shape[1])))
    terms = sorted((Term((split,)) for split in splits if split[1]), key=loss_explained, reverse=True)
    if not terms:
        return []
    grids = itertools.islice(_grids([term.splits[0] for term in terms]), _MOST_GRIDS)
    grid = max((Term(grid, width) for grid in grids for width in _ROUGH_WIDTHS), key=loss_explained).splits
    width = max(_WIDTHS, key=lambda width: sum(loss_explained(Term(grid, width, last)) for last in (False, True)))
    terms += [Term(grid, width * resident, last) for resident in (1, 2, 3, 4) for last in (False, True)]

    columns, chosen = np.array([whiten(term(sizes, parameters)) for term in terms]), list[Term]()
    while len(chosen) < _MOST_TERMS:
        gains = np.round((columns @ left) ** 2 / ((columns**2).sum(axis=1) + 1e-6), 9)
        if gains[best := int(gains.argmax())] <= _LEAST_GAIN * (left @ left) / len(left):
            break
        chosen.append(terms[best])
        unit = columns[best] / np.linalg.norm(columns[best])
        left, columns = left - unit * (unit @ left), columns - np.outer(columns @ unit, unit)
    return chosen


def _grids(splits: Sequence[_Split]) -> Iterator[tuple[_Split, ...]]:
    """The grids of one or two axes, those of the first splits first. A second axis may be a size that is not tiled."""
    whole = sorted({(size, 0) for size, _ in splits})
    for at, split in enumerate(splits):
        yield (split,)
        others = (*splits[:at], *(whole if at < 2 else ()))
        yield from ((other, split) for other in others if other[0] != split[0] and other[1] != split[1])


def _side(value: object) -> float:
    return float(value) if isinstance(value, (int, float)) and 1 <= value < 2**53 else 1.0
