"""Everything that a runner needs for one tuning. A worker is sent a copy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.options import Options
from autotune.core.protocols import Backend, Compiled
from autotune.runners.checks.base import Check
from autotune.runners.checks.baseline import BaselineCheck, ExactCheck
from autotune.runners.checks.consensus import ConsensusCheck
from autotune.runners.checks.reference import ExplicitCheck
from autotune.runners.launcher import TrialLauncher


@dataclass(frozen=True)
class Built:
    """The outcome of a build that was made earlier."""

    result: Compiled | Exception
    seconds: float


@dataclass(frozen=True)
class Slice:
    """A small part of a tuning: these configs against the best so far, checked and timed in few runs."""

    configs: Sequence[Config]
    built: Mapping[str, Built]  # By config id.
    is_last: bool
    needs_real_data: bool = False  # Its trials are dropped if the check could not have failed.

    def __reduce__(self) -> tuple[object, ...]:
        return Slice, (self.configs, {}, self.is_last)  # A worker builds its own.


@dataclass(frozen=True)
class RunRequest:
    name: str
    backend: Backend
    call: Call
    options: Options
    key_id: str = ""
    mentions: Collection[str] = ()  # The names in the kernel's code.
    vote_weights: Mapping[str, int] = field(default_factory=dict)  # By config id, where more than 1.
    hooks: Sequence[object] = ()  # The configs' hooks, sent first so that an unpicklable hook is reported at once.
    worker_variables: Mapping[str, str] = field(default_factory=dict)  # Added to a worker's environment.
    screens: bool = False  # Each batch is checked in full before its trials go out, for a search that learns.
    baseline: Config | None = None  # The config that others are held to.
    has_call_site: bool = False  # The baseline is the caller's own choice, and not merely the first config.
    slice: Slice | None = None

    def check(self, launcher: TrialLauncher) -> Check:
        options, baseline = self.options, self.baseline
        if baseline is not None and options.exact:
            first = Check() if self.has_call_site and not options.reference else self._usual_check(launcher)
            return ExactCheck(launcher, options, baseline, first)
        if baseline is not None and options.check and not options.reference:
            return BaselineCheck(launcher, options, baseline)
        return self._usual_check(launcher)

    def _usual_check(self, launcher: TrialLauncher) -> Check:
        if not self.options.check:
            return Check()
        if self.options.checks_explicitly:
            return ExplicitCheck(launcher, self.options)
        return ConsensusCheck(launcher, self.options, self.backend.original, self.mentions, self.vote_weights)
