"""Tunes for an `Autotuner` that we did not create: a library's subclass, or a kernel from before the patch."""

import copy
from typing import Any

from autotune.backends.triton.backend import TritonBackend
from autotune.core.call import Call
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.results import TuningError
from autotune.frontend.triton import hooks
from autotune.frontend.triton.attributes import options_of
from autotune.frontend.triton.steering import SteeredKernel
from autotune.tuning.policy import Policy
from autotune.tuning.winners import Selection


class AdoptedKernel(hooks.Adopted, SteeredKernel):
    def __init__(self, host: Any, defaults: Options) -> None:
        super().__init__(TritonBackend(host.fn), host.configs, options_of(host, defaults), host)
        self._watch_attributes()

    def __recipe__(self) -> tuple[Any, ...]:
        return "adopted", self._host, self.tuner.config_set.declared

    def use_configs(self, configs: Any) -> None:
        self._host.configs = configs
        self._refresh()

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
            reason = 'nothing is stored, and the mode is "strict"'
            raise self._leave(reason, f"{error} It is left to Triton's autotuner.") from None
        self._host.report = selection.report
        return selection, compiled
