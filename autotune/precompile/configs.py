"""The configs that a call may be served with when nothing is measured. It mirrors `tuning/predictions.py`."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from autotune.core.config import Config
from autotune.core.entry import Key
from autotune.core.times import Known, Times
from autotune.store.tuned_files.index import limit_for, working_rows
from autotune.store.tuned_files.rows import canonical
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import neighbours_config


class Choices:
    """What the tuned files and the cache hold for one kernel, on any GPU that runs the binaries of `recorded_on`."""

    def __init__(self, request: Request, recorded_on: str) -> None:
        rows = [placed.times for placed in working_rows(request.key.kernel)]
        entries = map(Times.of, request.store.entries_for_kernel(request.key))
        stored = [each for each in (*rows, *entries) if each.winner and _arch(each.key.device) == _arch(recorded_on)]
        present = [times for times in stored if _is_present(times.key, request)]
        has_baseline, from_rows = request.spec.settings.has_baseline, set(map(id, rows))
        # Stale winners are fallbacks: for their own signatures, and for any if the kernel has no others.
        stale = [] if has_baseline else [times for times in stored if not _is_present(times.key, request)]
        retuned = {canonical(times.key.signature) for times in present}
        certain = [times for times in present if id(times) in from_rows]
        certain += [times for times in stale if canonical(times.key.signature) not in retuned]
        groups: dict[tuple[str, Hashable], list[Times]] = defaultdict(list)  # Those that one predictor is fitted to.
        for times in present or stale:
            groups[request.fixed_part(times.key), times.key.device if present else times.key.build].append(times)
        self.is_empty = not present
        self._preferred: dict[str, dict[str, Known]] = defaultdict(dict)  # By the fixed part of a signature.
        self._worked: dict[str, dict[str, Known]] = defaultdict(dict)
        for times in certain:
            self._preferred[request.fixed_part(times.key)][times.configs[0].id] = times.configs[0]
        for (part, _), tuned in groups.items():
            winners = {times.configs[0].id: times.configs[0] for times in tuned}
            worked = winners if has_baseline else dict(_passed(tuned))
            limit = _limit(dataclasses.replace(request.key, device=tuned[0].key.device), worked)
            # A predictor may choose any config that has worked, unless it knows only one signature.
            is_alone = len({canonical(times.key.signature) for times in tuned}) == 1
            self._preferred[part] |= limit or (winners if is_alone else worked)
            self._worked[part] |= worked

    def possible_configs(self, request: Request) -> Iterator[Config]:
        """Each config that is this call's winner or could be predicted for it, and then that which a miss falls to."""
        part = request.fixed_part(request.key)
        yield from _legal(self._preferred[part].values(), request) or _legal(self._worked[part].values(), request)
        yield from itertools.islice(request.defaults, 1)


def _is_present(key: Key, request: Request) -> bool:
    return request.is_built_alike(dataclasses.replace(key, device=request.key.device))


def _passed(tuned: Iterable[Times]) -> Iterator[tuple[str, Known]]:
    for times in tuned:
        yield from ((config.id, config) for config, share in zip(times.configs, times.shares(), strict=True) if share)


def _limit(key: Key, worked: dict[str, Known]) -> dict[str, Known]:
    return {id: config for id, config in limit_for(key).items() if id in worked}


def _legal(configs: Iterable[Known], request: Request) -> list[Config]:
    return [found for config in configs if (found := neighbours_config(config.encoded, request)) is not None]


def _arch(device: str) -> str:
    return device.rpartition(" (")[2].partition(",")[0]
