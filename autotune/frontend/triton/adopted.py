"""Tunes for an `Autotuner` that we did not create: a library's subclass, or a kernel from before the patch."""

import contextlib
import copy
from typing import Any

from triton.runtime.autotuner import Autotuner

from autotune.backends.triton.backend import TritonBackend
from autotune.base import log, tally
from autotune.core.call import Call
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.results import TuningError
from autotune.frontend.triton import hooks
from autotune.frontend.triton.attributes import is_tritons, options_of
from autotune.frontend.triton.steering import SteeredKernel
from autotune.tuning.policy import Policy
from autotune.tuning.winners import Selection


class _Missed(Exception):
    """Nothing is stored for this call, and the mode forbids us to tune."""


class AdoptedKernel(hooks.Adopted, SteeredKernel):
    def __init__(self, host: Any, defaults: Options) -> None:
        super().__init__(TritonBackend(host.fn), host.configs, options_of(host, defaults), host)
        self._watch_attributes()

    def _changed_configs(self) -> Any:
        is_changed = self._host.configs != self._as_shown or self.tuner.config_set.is_outdated
        return list(self._host.configs) if is_changed else None

    def _configure(self, declared: Any) -> None:
        super()._configure(declared)
        self._as_shown = copy.copy(self._host.configs)

    def _resolve(self, call: Call, policy: Policy, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        try:
            selection, compiled = super()._resolve(call, policy, may_measure=may_measure)
        except TuningError as error:
            # Deployments that predate the tuning of such kernels have nothing stored for them.
            if policy.mode != "strict" or hooks.tunes_all_kernels() or not self.tuner.config_set.allowed(call).parts():
                raise
            log.warn(f"{error} It is left to Triton's autotuner.", once=(self._parameters.owner, "left to Triton"))
            tally.leave(self._backend.original, 'nothing is stored, and the mode is "strict"')
            raise _Missed from None
        self._host.report = selection.report
        return selection, compiled

    def run_tuned(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        with contextlib.suppress(_Missed):
            return super().run_tuned(*args, grid=grid, warmup=warmup, **kwargs)
        return hooks.original(Autotuner)(self._host, *args, grid=grid, warmup=warmup, **kwargs)


def adopt(host: Any, defaults: Options) -> hooks.Adopted:
    """Our kernel for an `Autotuner`. Raises if only Triton can tune it."""
    if not is_tritons(host._bench):
        raise TypeError("it has a _bench of its own")
    return AdoptedKernel(host, defaults)
