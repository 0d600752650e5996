"""After a worker's death: find the config that caused it, by experiments in new workers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from autotune.config import Config
from autotune.isolation import UnexplainedDeaths
from autotune.isolation.blame import Death
from autotune.isolation.hiring import Employer
from autotune.journal import CONVINCING_STRIKES
from autotune.results import Trial

_MOST_UNEXPLAINED = 3


class Inquiry:
    """Each one convicts a config, or counts towards a limit, so a tuning cannot lose workers for ever."""

    def __init__(self, employer: Employer) -> None:
        self.verdicts: dict[str, Trial] = {}
        self._employer = employer
        self._strikes: Counter[str] = Counter()
        self._unexplained = 0

    def hold(self, death: Death) -> None:
        if not death.suspects:
            return self._count_unexplained(death)
        if death.is_hang and not death.was_crowded:  # Nothing held it up, and its arguments had passed their audit.
            return self._convict(death.suspects[0], death)
        for suspect in death.suspects:
            if again := self._death_of(suspect):
                return self._convict(suspect, again) if again.suspects else self._count_unexplained(again)
        victim = death.suspects[0]
        if not death.is_hang and (culprit := self._what_harms(victim, [c for c in death.ran if c is not victim])):
            message = f"after it had run, {victim} could not: {death.message}"
            self.verdicts[culprit.id] = Trial(config=culprit, status="fault", message=message)
        elif not (death.was_crowded and self._employer.compile_fewer()):  # They may have lacked memory, or the GIL.
            self._strikes.update(suspect.id for suspect in death.suspects)
            for suspect in death.suspects:  # The first time may have been a kill from outside.
                if self._strikes[suspect.id] >= CONVINCING_STRIKES:
                    self._convict(suspect, death)

    def _what_harms(self, victim: Config, earlier: Sequence[Config]) -> Config | None:
        """By bisection, the config that leaves a worker unable to run the victim."""
        while earlier and self._death_of(victim, after=earlier):
            if len(earlier) == 1:
                return earlier[0]
            first, second = earlier[: len(earlier) // 2], earlier[len(earlier) // 2 :]
            earlier = first if self._death_of(victim, after=first) else second
        return None

    def _death_of(self, config: Config, after: Sequence[Config] = ()) -> Death | None:
        remote, is_its_turn = self._employer.hire(), False
        try:
            remote.call("evaluate", after, math.inf, about=after)
            is_its_turn = True
            remote.call("evaluate", [config], math.inf, about=[config])
        except Death as death:
            return death.with_traceback(None) if is_its_turn else None
        finally:
            remote.kill()
        return None

    def _convict(self, config: Config, death: Death) -> None:
        self.verdicts[config.id] = Trial(
            config=config, status="timeout" if death.is_hang else "fault", message=death.message
        )

    def _count_unexplained(self, death: Death) -> None:
        self._unexplained += 1
        if self._unexplained == _MOST_UNEXPLAINED:
            raise UnexplainedDeaths(f"with no config running, as in the reference, {death.message}")
