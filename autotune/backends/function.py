"""Plain functions: a config is keyword arguments, and there is nothing to compile."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autotune.core.call import Call, Parameters
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.options import Options
from autotune.core.protocols import Identity, hook_arguments
from autotune.core.results import Report
from autotune.frontend.dispatch import CodeBuilder, Handler, Slot
from autotune.frontend.kernel import TunedKernel, validate
from autotune.frontend.untraced import untraced
from autotune.runners.compile_pool import build_all
from autotune.runners.locks import storage_lock
from profiler.device import Device, device_of
from profiler.tensors import arrays_in


@dataclass(frozen=True)
class FunctionBackend:
    fn: Callable[..., Any]

    def device(self, call: Call) -> Device:
        return device_of(arrays_in(call.named))

    def identity(self, call: Call) -> Identity:
        return Identity(self.device(call).name, f"torch {torch.__version__}")

    def build(self, config: Config, call: Call) -> Opaque:
        return Opaque(functools.partial(self.fn, **config))


@dataclass(frozen=True, eq=False)
class Opaque:
    """A callable with no IR to read: it may read and write any argument."""

    run: Callable[..., Any]
    compiled: Any = field(default=None, kw_only=True)  # The kernel that `run` will find, if it is known.
    writes = reads = None

    def load(self) -> None:
        pass

    def name(self, call: Call) -> Call:
        return call

    def launch_key(self, call: Call) -> Hashable:
        return id(self.run)

    def launch(self, call: Call) -> Any:
        return self.run(*call.args, **call.kwargs)


class PythonKernel(TunedKernel):
    """A decorated function or factory. It stands in for the original: same name, docs and use as a method."""

    _is_factory = False

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.entry(None, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__qualname__)  # type: ignore[attr-defined]

    def _wrap(self, original: Any) -> Parameters:
        functools.update_wrapper(self, original, updated=())
        return Parameters.of(original, getattr(original, "__name__", type(original).__name__))

    def _config_set(self, declared: Any) -> ConfigSet:
        config_set = ConfigSet(declared, self._options.prune_configs_by, takes=self._parameters.names)
        if not declared:
            raise ValueError(f"configs is empty; give {self._parameters.owner} at least one")
        validate(self._parameters, config_set, self._options, is_factory=self._is_factory)
        return config_set

    def _guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        yield from self._tuner.key_builder.guards(slots, code)
        yield from (f"{variable}.get_device()" for _, variable, value in slots if isinstance(value, torch.Tensor))
        containers = [variable for _, variable, value in slots if isinstance(value, (tuple, list, Mapping))]
        if containers:
            yield f"{code.constant(_device_among)}({', '.join(containers)})"
        elif not any(isinstance(slot.value, (torch.Tensor, np.ndarray)) for slot in slots):
            cuda = code.constant(torch.cuda)
            yield f"({cuda}.current_device() if {cuda}.is_initialized() else None)"

    def _handler(
        self,
        config: Config,
        run: Callable[..., Any],
        keywords: dict[str, Any],
        name: Callable[[tuple[Any, ...], dict[str, Any]], Call],
    ) -> Handler:
        shown, hook = self._show(config), config.pre_hook

        def launch(_: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.best_config = shown
            if hook is not None:
                hook(hook_arguments(config, name(args, kwargs)))
            return run(*args, **kwargs, **keywords) if kwargs else run(*args, **keywords) if keywords else run(*args)

        return launch


class TunedFunction(PythonKernel):
    def __init__(self, backend: FunctionBackend, configs: object, options: Options, original: Any) -> None:
        self._set_up(backend, self._wrap(original), configs, options, self._guards, self._call_cold)

    @untraced
    def tune(self, /, *args: Any, **kwargs: Any) -> Report:
        """Tune now, whatever is cached, and leave the arguments untouched."""
        call = self._call(args, kwargs)
        selection, built = self._tuner.retune(call)
        self.kernel = getattr(built, "compiled", None)
        self._publish(selection, call)
        return selection.report

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[Callable[..., Any]]:
        """As in Triton, each allowed config built and not run."""
        call = self._call(args, kwargs)
        configs = self._tuner.config_set.allowed(call)
        return [built.run for built in build_all(self._backend, configs, call, self._options.workers)]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self._bind(args, kwargs))

    def _call_cold(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._call(args, kwargs)
        with storage_lock(call):
            selection, built = self._tuner.resolve(call)
            self.kernel = getattr(built, "compiled", None)
            self._publish(selection, call)
            handler = self._handler(selection.config, self.fn, dict(selection.config), self._call)
            if selection.cacheable:
                self._dispatcher.remember(args, kwargs, lambda guards: handler)
            return handler(None, args, kwargs)


def _device_among(*values: object) -> Device:
    return device_of(arrays_in(values))
