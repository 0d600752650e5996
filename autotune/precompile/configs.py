"""The configs that a call may be served with when nothing is measured. It mirrors `tuning/predictions.py`."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autotune.core.config import Config
from autotune.core.entry import Key
from autotune.core.times import Known, Times
from autotune.store.tuned_files.index import limit_for, working_rows
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import neighbours_config


class Choices:
    """What the tuned files and the cache hold for one kernel, on any GPU that runs the binaries of `recorded_on`."""

    def __init__(self, request: Request, recorded_on: str) -> None:
        def fits(times: Times) -> bool:
            here, there = request.key, times.key
            is_same = (there.code, there.compiler) == (here.code, here.compiler)
            return is_same and times.winner is not None and _arch(there.device) == _arch(recorded_on)

        rows = list(filter(fits, (placed.times for placed in working_rows(request.key.kernel))))
        entries = filter(fits, map(Times.of, request.store.entries_for_kernel(request.key)))
        groups: dict[tuple[str, str], list[Times]] = defaultdict(list)  # Those that one predictor is fitted to.
        for times in itertools.chain(rows, entries):
            groups[request.fixed_part(times.key), times.key.device].append(times)
        self.is_empty = not groups
        self._preferred: dict[str, dict[str, Known]] = defaultdict(dict)  # By the fixed part of a signature.
        self._worked: dict[str, dict[str, Known]] = defaultdict(dict)
        for times in rows:
            self._preferred[request.fixed_part(times.key)][times.configs[0].id] = times.configs[0]
        for (part, _), tuned in groups.items():
            winners = {times.configs[0].id: times.configs[0] for times in tuned}
            worked = winners if request.spec.settings.has_baseline else dict(_passed(tuned))
            # A predictor may choose any config that has worked, unless it knows only one signature.
            likely = winners if len({times.key.id for times in tuned}) == 1 else worked
            self._preferred[part] |= _limit(tuned[0].key, worked) or likely
            self._worked[part] |= worked

    def possible_configs(self, request: Request) -> Iterator[Config]:
        """Each config that is this call's winner or could be predicted for it, and then that which a miss falls to."""
        part = request.fixed_part(request.key)
        yield from _legal(self._preferred[part].values(), request) or _legal(self._worked[part].values(), request)
        yield from itertools.islice(request.defaults, 1)


def _passed(tuned: Iterable[Times]) -> Iterator[tuple[str, Known]]:
    for times in tuned:
        yield from ((config.id, config) for config, share in zip(times.configs, times.shares(), strict=True) if share)


def _limit(key: Key, worked: dict[str, Known]) -> dict[str, Known]:
    return {id: config for id, config in limit_for(key).items() if id in worked}


def _legal(configs: Iterable[Known], request: Request) -> list[Config]:
    return [found for config in configs if (found := neighbours_config(config.encoded, request)) is not None]


def _arch(device: str) -> str:
    return device.rpartition(" (")[2].partition(",")[0]
