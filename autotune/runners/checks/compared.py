"""The outputs on which configs are compared with each other, and the rules for comparing them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune.core.options import Options
from autotune.runners.checks.inputs import Inputs
from autotune.runners.checks.outputs import Outputs, holds_numbers
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.agreement import Output
from profiler.device import Gpu
from profiler.tensors import holds_arrays, map_arrays
from profiler.tolerance import gpu_tolerances

_TOLERANCE = "rtol", "atol", "max_mismatch"


class ComparedOutputs:
    """What a kernel returns, if that holds numbers and `outputs` is not given. Otherwise its output arguments."""

    def __init__(self, launcher: TrialLauncher, options: Options) -> None:
        self._launcher, self._options = launcher, options
        self._outputs = Outputs(launcher, options.outputs)
        self._returns = False
        self._returned_arguments: dict[str, None] = {}

    def observe(self, loaded: LoadedConfig, result: Any) -> None:
        """Learn from a config's first run. This may launch the config again."""
        self._outputs.observe(loaded, result)
        if not self._options.outputs and holds_numbers(result):
            self._returns = True
            self._returned_arguments |= dict.fromkeys(self._outputs.aliased_arguments(loaded, result))

    def prepare(self, trusted: Sequence[LoadedConfig]) -> tuple[Inputs, Callable[[str], Output]]:
        """Learn from these configs what may be poisoned. Returns the way to run a config, and each output's rules."""
        first, launcher, outputs = trusted[0], self._launcher, self._outputs
        for loaded in trusted:
            outputs.learn_poison(loaded, self._names(loaded))
        launcher.reset(first)
        inputs = Inputs(launcher, outputs, first, self._read)
        outputs.poisoner.apply()
        before = map_arrays(launcher.offloader.clone, outputs.tensors(first, self._names(first)))
        updated, settings = outputs.updated(first), {name: getattr(self._options, name) for name in _TOLERANCE}
        data = inputs.read_only.values() or inputs.tensors.values()
        settings["is_from_floats"] = not data or any(tensor.is_floating_point() for tensor in data)
        return inputs, lambda name: Output(before=before.get(name), is_updated=name in updated, **settings)

    def tolerances(self) -> contextlib.AbstractContextManager[None]:
        """A GPU's tolerances hold even for copies that were moved to the host."""
        return gpu_tolerances() if isinstance(self._launcher.device, Gpu) else contextlib.nullcontext()

    def why_no_check(self, inputs: Inputs, winner: LoadedConfig, *, has_outputs: bool) -> str | None:
        """Why a wrong config could have agreed with the others, or None."""
        if has_outputs:
            return inputs.why_no_check(winner, inputs.run(winner, {}).values())
        # A kernel that writes through a table of pointers has had a warning of its own.
        is_idle = not winner.compiled.writes_indirectly and holds_arrays(winner.call.named)
        return "no config changed any output" if is_idle else None

    def _names(self, loaded: LoadedConfig) -> list[str]:
        return list(self._returned_arguments) if self._returns else self._outputs.names(loaded)

    def _read(self, loaded: LoadedConfig, result: Any) -> dict[str, torch.Tensor]:
        return self._outputs.results(loaded, self._names(loaded), result if self._returns else None)
