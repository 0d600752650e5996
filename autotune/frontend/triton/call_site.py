"""A tuned kernel whose calls bring a config of their own, which is the baseline for the configs that replace it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.backends.triton.backend import CONFIG_OPTIONS
from autotune.base.bounded import remember
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.fingerprint import Json
from autotune.core.protocols import Compiled
from autotune.core.signature import KeyBuilder
from autotune.core.space import Space
from autotune.frontend.triton import hazards
from autotune.frontend.triton.kernel import TritonKernel
from autotune.tuning.request import CallSite, KernelSpec
from autotune.tuning.winners import Selection
from profiler.untraced import untraced


class CallSiteConfigs(ConfigSet):
    """The call's own config, and then the `rivals` of that. What a rival does not set stays as in the call."""

    def __init__(
        self, declared: Space | list[Any], baseline_of: Callable[[Call], Config], rivals: Callable[[Config], Any]
    ) -> None:
        super().__init__(declared, {}, CONFIG_OPTIONS)
        self.is_single, self._baseline_of, self._rivals = False, baseline_of, rivals
        self._by_baseline: dict[str, ConfigSet] = {}

    def allowed(self, call: Call, device: str = "") -> ConfigView:
        baseline = self._baseline_of(call)
        if (configs := self._by_baseline.get(baseline.id)) is None:
            remember(self._by_baseline, baseline.id, configs := ConfigSet(self.around(baseline), {}))
        return configs.allowed(call, device)

    def around(self, baseline: Config) -> Space | list[Config]:
        if isinstance(rivals := self._rivals(baseline), Space):
            return Space(**{name: [value] for name, value in baseline.items()}) + rivals._completed(baseline)
        read = map(self.read, rivals)
        return [baseline, *(Config({**baseline, **rival}, rival.pre_hook or baseline.pre_hook) for rival in read)]


@dataclass(frozen=True, kw_only=True)
class CallSiteKeys(KeyBuilder):
    """Signatures that include the call's own config, so that two call sites do not share a baseline."""

    baseline_of: Callable[[Call], Config]
    tuned: Collection[str]

    def signature(self, call: Call) -> dict[str, Json]:
        named = {name: value for name, value in call.named.items() if name not in self.tuned}
        baseline = {f"baseline.{name}": value for name, value in self.baseline_of(call).encoded.items()}
        return super().signature(dataclasses.replace(call, named=named)) | baseline


class CallSiteKernel(TritonKernel):
    _sizes: Collection[str] = ()  # See `CallSite`.
    _first_tuned: int  # The position of the first parameter that configs set.

    @untraced
    def launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > (first := self._first_tuned):  # Only a keyword can be replaced.
            args, kwargs = args[:first], dict(zip(self.arg_names[first:], args[first:], strict=True), **kwargs)
        return self._dispatcher.entry(grid, args, kwargs)

    def _configure(self, declared: Any) -> None:
        super()._configure(declared)
        positions = [place for place, name in enumerate(self.arg_names) if name in self.tuner.config_set.names]
        self._first_tuned = min(positions, default=2**30)

    def _spec(self, config_set: ConfigSet) -> KernelSpec:
        return dataclasses.replace(super()._spec(config_set), call_site=CallSite(self._sizes, self._why_not_tuned))

    def _why_not_tuned(self, call: Call, baseline: Compiled) -> str | None:
        return hazards.why_not_tuned(call, baseline, self.tuner.spec.code.names)

    def _baseline_of(self, call: Call) -> Config:
        """The call's values for all that some config sets."""
        names, named = self.tuner.config_set.names, call.named
        given = {name: named[name] for name in names if named.get(name) is not None}
        defaults = {} if len(given) == len(names) else self._backend.default_options()
        return Config({name: given.get(name, None if name in self.arg_names else defaults.get(name)) for name in names})

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], computed: Collection[str] = ()) -> dict[str, Any]:
        return self._parameters.bind(args, kwargs, computed, whole=self._sees_whole_call)

    def _publish_winner(self, selection: Selection, shown: Any, call: Call) -> None:
        """Nothing reads a `cache` of such a kernel."""
