"""The backend for Triton kernels, which compiles and launches through Triton's own `run`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import max_shared_mem
from triton.runtime import driver
from triton.runtime.autotuner import Heuristics
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITFunction

from autotune.backends.triton import fast_launch
from autotune.backends.triton.interception import is_own_launch
from autotune.backends.triton.ir_access import Access, access_of
from autotune.backends.triton.stages import StagedCompile, Twins
from autotune.base import forks, log
from autotune.core.call import Call, is_descriptor
from autotune.core.config import Config
from autotune.core.fingerprint import digest
from autotune.core.protocols import Identity, Kind
from profiler.device import Device, device_of, triton_device
from profiler.tensors import arrays_in

# The interpreter patches `triton.language`, and keeps the program id in a global.
_interpreter_lock = forks.lock()
CONFIG_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")  # Those of `triton.Config`.
_LAUNCH_OPTIONS = ("launch_cooperative_grid", "launch_pdl", "global_scratch_size")


class TritonBackend:
    """A Triton kernel. `fn` is the decorated object, `target` is `fn` without heuristics, and `jit` is innermost."""

    kind: Kind = "triton"

    def __init__(self, fn: Any) -> None:
        self.fn = self.target = fn
        self.heuristics: list[tuple[str, Callable[[dict[str, Any]], Any]]] = []
        while type(self.target) is Heuristics:
            self.heuristics += self.target.values.items()
            self.target = self.target.fn
        self.jit = self.target
        while hasattr(self.jit.fn, "fn"):
            self.jit = self.jit.fn
        self.interpreted = not isinstance(self.jit, JITFunction)
        self._twins: Twins = {}
        forks.in_child(self, lambda backend: backend._twins.clear())  # Their threads are gone.

    @property
    def original(self) -> Any:
        return self.jit.fn

    @property
    def unspecialised(self) -> set[str]:
        """The parameters that `do_not_specialize` names."""
        jit = self.jit
        listed = (jit.kwargs.get("do_not_specialize") if self.interpreted else jit.do_not_specialize) or ()
        return {name for position, name in enumerate(jit.arg_names) if name in listed or position in listed}

    def device(self, call: Call) -> Device:
        return device_of(arrays_in(call.named)) if self.interpreted else triton_device()

    def identity(self, call: Call) -> Identity:
        if self.interpreted:  # Its times say nothing about a GPU.
            return Identity(f"interpreter on {self.device(call).name}", f"triton {triton.__version__}")
        device = triton_device()
        return Identity(device.name, self._compiler_name(device.index, self.variables()))

    def variables(self) -> dict[str, str]:
        """The variables that change what is compiled, less those that are set to their defaults."""
        given = {} if self.interpreted else get_cache_invalidating_env_vars()
        return {name: value for name, value in given.items() if value != _default_variables().get(name)}

    def former_compilers(self) -> set[str]:
        """What the first release called this compiler, with variables set as now, or as Triton 3.9 asks."""
        if self.interpreted:
            return set()
        asked = {name: value for name, value in _default_variables().items() if name == "TRITON_DEFAULT_FP_FUSION"}
        variants = get_cache_invalidating_env_vars(), asked | self.variables()
        return {self._compiler_name(triton_device().index, variables) for variables in variants}

    def _compiler_name(self, device: int, variables: Mapping[str, str]) -> str:
        revision = digest(f"{triton_revision()}{self.compiler(device)[1].hash()}{sorted(variables.items())}")
        return f"triton {triton.__version__}+{revision}"

    def default_options(self) -> dict[str, Any]:
        """The launch options that the current device's compiler takes, with the values of a launch that sets none."""
        if self.interpreted:
            return {"num_warps": 4, "num_stages": 3, "num_ctas": 1}
        return dict(vars(self.compiler(triton_device().index)[1].parse_options({})))

    def compiler(self, device: int) -> tuple[Any, Any]:
        """The target and compiler backend. Asking creates the device's caches, which threads would race to do."""
        _, _, target, backend, _ = self.jit.device_caches[device]
        return target, backend

    def effort(self, config: Config) -> float:
        """A guess at which configs compile longest. Each warp's share of a tile is unrolled, and stages add to it."""
        if self.interpreted:
            return 0
        powers = dict.fromkeys(compiler_options(), 0.0) | {"num_warps": -1.0, "num_stages": 0.5}
        sizes = {name: value for name, value in config.items() if type(value) is int and value > 0}
        return sum(powers.get(name, 1.0) * math.log2(size) for name, size in sizes.items())

    def build(self, config: Config, call: Call, *, in_full: bool = False) -> CompiledTriton:
        """Unless `in_full`, a config that cannot fit the device raises as soon as that is known."""
        hooked = _dry_run_hook(config, call) if isinstance(self.target, JITFunction) else None
        if hooked is None:
            return CompiledTriton(self, config, None)
        keywords = self.complete(call.grid, hooked.args, {**hooked.kwargs, **config})
        compile = functools.partial(self.compile, call.grid, hooked.args, keywords)
        if in_full:
            return CompiledTriton(self, config, compile())
        device = driver.active.get_current_device()
        staged = StagedCompile(self.compiler(device)[0], max_shared_mem(device), self._twins, call.may_skip)
        return CompiledTriton(self, config, staged.run(compile))

    def build_binary(self, config: Config, call: Call) -> Any:
        """Triton's compiled kernel, even where `build` would leave compiling to the launch."""
        if (kernel := self.build(config, call).kernel) is not None:
            return kernel
        return self.compile(call.grid, call.args, self.complete(call.grid, call.args, {**call.kwargs, **config}))

    def specialisation(self, config: Config, call: Call) -> str:
        """Equal for two launches only if they get one binary. Nothing is compiled."""
        args, kwargs = (hooked := _dry_run_hook(config, call) or call).args, {**hooked.kwargs, **config}
        keywords = self.complete(call.grid, args, kwargs)
        if not fast_launch.supports(self.target):
            return self._asked_specialisation(call.grid, args, keywords)
        _, types, options = self.jit.device_caches[driver.active.get_current_device()][-1](*args, **keywords)
        return repr((types, sorted(options.items())))

    def _asked_specialisation(self, grid: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> str:
        """The slower, public way. Triton gives a hook its key, and compiles nothing if the hook returns True."""
        keys: list[str] = []

        def note(key: object, **details: object) -> bool:
            keys.append(str(key))
            return True

        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = note
            kernel = self.compile(grid, args, keywords)
        return "".join(keys) or str(kernel.hash)

    @staticmethod
    def dtype_named(text: object) -> Any:
        """The dtype of Triton's that prints as this, or None."""
        dtypes = (each for each in vars(triton.language).values() if isinstance(each, triton.language.dtype))
        return next((dtype for dtype in dtypes if str(dtype) == text), None)

    def limits(self) -> dict[str, Any]:
        """What Triton's driver says of the current device."""
        return dict(driver.active.utils.get_device_properties(driver.active.get_current_device()))

    def compile(self, grid: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        kernel = self.target.run(*args, grid=grid, warmup=True, **keywords)
        return kernel.result() if type(kernel).__name__ == "FutureKernel" else kernel

    def complete(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Add what the heuristics compute to `keywords`."""
        if self.heuristics:
            seen = dict(zip(self.jit.arg_names, args), grid=grid, warmup=False, **keywords)  # noqa: B905
            for name, heuristic in self.heuristics:
                keywords[name] = seen[name] = heuristic(seen)
        return keywords

    def launch(self, grid: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """Launch through Triton's public path. `keywords` already include the config and the heuristics' values."""
        token = is_own_launch.set(True)
        try:
            if self.interpreted:
                with _interpreter_lock:
                    return self.target.run(*args, grid=grid, warmup=False, **keywords)
            return self.target.run(*args, grid=grid, warmup=False, **keywords)
        finally:
            is_own_launch.reset(token)


@dataclass(frozen=True, eq=False)
class CompiledTriton:
    """A compiled config. `kernel` is None if it cannot be compiled ahead of the launch, as in the interpreter."""

    backend: TritonBackend
    config: Config
    kernel: Any
    allocates = is_function = False
    parameter_names = ()

    @property
    def writes(self) -> frozenset[str] | None:
        return self._access.writes

    @property
    def reads(self) -> frozenset[str] | None:
        return self._access.reads

    @property
    def writes_indirectly(self) -> bool:
        return self._access.indirect

    @property
    def resources(self) -> dict[str, int | None]:
        if (kernel := self.kernel) is None:
            return {}
        registers, spills = getattr(kernel, "n_regs", None), getattr(kernel, "n_spills", None)  # Known once loaded.
        return {"registers": registers, "spills": spills, "shared_bytes": kernel.metadata.shared}

    def load(self) -> None:
        if self.kernel is not None:
            load(self.kernel)

    def launch_key(self, call: Call) -> Hashable:
        kernel, config, backend = self.kernel, self.config, self.backend
        if kernel is None or config.pre_hook:  # A hook can make any difference.
            return config.id
        keywords = backend.complete(call.grid, call.args, {**call.kwargs, **config})
        values = {**{p.name: p.default for p in backend.jit.params}, **call.named, **keywords}
        grid = call.grid({name: values[name] for name in backend.jit.arg_names}) if callable(call.grid) else call.grid
        passed = [
            repr(values[name]) if isinstance(values[name], (int, float, tuple)) else id(values[name])
            for name, kind in kernel.src.signature.items()
            if kind != "constexpr" and name in keywords and values[name] is not call.kwargs.get(name)
        ]
        options = [getattr(kernel.metadata, name, None) for name in _LAUNCH_OPTIONS]
        return kernel.kernel, kernel.packed_metadata, (*map(int, grid), 1, 1)[:3], *options, *passed

    def launch(self, call: Call) -> None:
        keywords = self.backend.complete(call.grid, call.args, {**call.kwargs, **self.config})
        self.backend.launch(call.grid, call.args, keywords)

    @functools.cached_property
    def _access(self) -> Access:
        access = Access()
        if self.kernel is not None:
            # IR that this release cannot read only means that every argument is saved.
            with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
                access = access_of(self.kernel)
        if access.indirect:
            name = self.backend.jit.__name__
            log.warn(
                f"{name} writes through an address that it reads or computes, as from a table of pointers. Tuning "
                "restores only the memory of its arguments; save and restore any other in pre_hook and post_hook.",
                once=(name, self.backend.jit.cache_key),
            )
        return access


def load(kernel: Any) -> None:
    kernel._init_handles()
    if isinstance(kernel.run, functools.partial):  # How Triton remembers that it did not fit the device.
        kernel.run()


@functools.cache
def triton_revision() -> str:
    return digest(triton_key())


@functools.cache
def _default_variables() -> dict[str, str]:
    groups = (type(group) for group in vars(triton.knobs).values() if isinstance(group, triton.knobs.base_knobs))
    knobs = (knob for group in groups for knob in vars(group).values() if isinstance(knob, triton.knobs.env_bool))
    return {knob.key: str(knob.default).lower() for knob in knobs}


class _MetaTensor(torch.Tensor):
    """A tensor's shape and dtype, with no memory for a hook to write to."""

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("this tensor has no memory")


def _dry_run_hook(config: Config, call: Call) -> Call | None:
    """The call as the config's hook will leave it, since the block shapes that the hook sets are compiled in.

    The hook gets copies of the descriptors, and meta tensors. If it fails on those, the result is None, and the config
    is compiled at its first launch.
    """
    real: list[tuple[Any, Any]] = []

    def to_meta(value: Any) -> Any:
        if is_descriptor(value):
            real.append((value, value.base))
            value.base = to_meta(value.base)
        elif isinstance(value, torch.Tensor):
            meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return meta.as_subclass(_MetaTensor)
        return value

    if config.pre_hook is None:
        return call
    own = call.with_own_descriptors()
    try:
        on_meta = own.map(to_meta)
        if real:
            config.pre_hook(on_meta.hook_arguments(config))
    except Exception:
        return None
    for descriptor, base in real:
        descriptor.base = base
    return own


@functools.cache
def compiler_options() -> frozenset[str]:
    """The launch options of every installed backend. Reading them touches no device."""
    names = {*CONFIG_OPTIONS, "debug"}
    for backend in triton.backends.backends.values():
        for name, value in vars(sys.modules[backend.compiler.__module__]).items():
            if name.endswith("Options") and dataclasses.is_dataclass(value):
                names.update(field.name for field in dataclasses.fields(value))
    return frozenset(names)
