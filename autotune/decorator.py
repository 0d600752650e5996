"""The `@autotune` decorator, which picks a backend and a wrapper for what it decorates."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from autotune.backends.triton import binaries
from autotune.core import toolchains
from autotune.core.call import Callback
from autotune.core.config_set import parse_configs
from autotune.core.options import Options, parse_buckets, parse_names, parse_pruning
from autotune.core.space import Space
from autotune.core.toolchains import Toolchain


def autotune(
    configs: Space | Iterable[Any] | None,
    key: Iterable[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = True,
    *,
    buckets: Mapping[str, str | Sequence[float] | Callable[[Any], Any]] | None = None,
    factory: bool = False,
    outputs: Iterable[str] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_mismatch: float = 0.0,
    manual_check: Callable[..., object] | None = None,
    check: bool = True,
    exact: bool | None = None,
    budget: int | None = None,
    max_seconds: float | None = None,
    strategy: str = "auto",
    seed: int | None = 0,
    warmup_iters: int | None = None,
    iters: int | None = None,
    isolate: bool | None = None,
    timeout: float | None = None,
    workers: int | None = None,
) -> Callable[[Any], Any]:
    """Tune a Triton kernel, a factory or a plain function at its first call for each signature.

    The first twelve parameters are those of `triton.autotune`.

    Args:
        configs: A list of `triton.Config` or dicts, or a `Space`.
        key: The arguments whose values (for a tensor, its shape) pick the winner. Left out: every tensor's
            shape, and every int, bool or str. Dtypes and the device always count.
        prune_configs_by: `early_config_prune`, `perf_model` and `top_k`, as in Triton.
        reset_to_zero: Arguments to zero before each trial. The real launch gets the caller's values.
        restore_value: Arguments to put back before each trial. Seldom needed: written arguments always are.
        pre_hook: `f(arguments, reset_only=False)`, called before each trial run.
        post_hook: `f(arguments, exception)`, called after each trial run.
        warmup: Milliseconds of warm-up for each config, instead of adaptive timing.
        rep: Milliseconds of timed runs for each config, instead of adaptive timing.
        use_cuda_graph: Time replays of a captured graph.
        do_bench: `f(call, quantiles=...)` giving milliseconds. It is the only judge, unless it wraps Triton's own.
        cache_results: Keep winners on disk.
        buckets: `{name: "pow2" | [edges] | function}`. Values in one bucket share a winner.
        factory: The function builds a callable. Automatic for `@tilelang.jit`.
        outputs: The arguments to check. Default: the return value, else the arguments that are written.
        reference: Gives the right answer. It names the kernel arguments that it wants.
        rtol: Replaces the relative part of the default tolerance.
        atol: Makes the bound `atol + rtol * |ref|`.
        max_mismatch: The fraction of elements that may exceed the tolerance.
        manual_check: `f(out, ref, ...)` in place of the tolerance. Rejects with false or `AssertionError`.
        check: False turns all checking off.
        exact: Only configs whose outputs have the bits of the first legal config's may win. Default: `AUTOTUNE_EXACT`.
        budget: The most distinct configs to try, failed ones included.
        max_seconds: No more configs are started after this long.
        strategy: "exhaustive", "random" or "model". "auto" tries all of a list, or of a `Space` of up to 100, unless
            `budget` is smaller; otherwise it searches with the model, 100 configs by default.
        seed: The same seed and the same timings give the same trials.
        warmup_iters: A fixed number of warm-up runs, instead of adaptive timing.
        iters: A fixed number of timed runs, instead of adaptive timing.
        isolate: Try configs in a worker process, so that a crash costs one config. Default: `AUTOTUNE_ISOLATE`.
        timeout: Seconds that a config gets to compile, and for each run; 60 by default. Implies `isolate`.
        workers: Compile threads. Default: this process's share of the cores.
    """
    given, declared = dict(locals()), parse_configs(configs)
    given.update(
        key=parse_names("key", key),
        buckets=parse_buckets(buckets),
        prune_configs_by=parse_pruning(prune_configs_by),
        reset_to_zero=parse_names("reset_to_zero", reset_to_zero) or (),
        restore_value=parse_names("restore_value", restore_value) or (),
        use_cuda_graph=bool(use_cuda_graph),
        cache_results=bool(cache_results),
        outputs=parse_names("outputs", outputs),
        reference=None if reference is None else Callback("reference", reference),
        manual_check=None if manual_check is None else Callback("manual_check", manual_check, ("out", "ref")),
        seed=0 if seed is None else seed,
    )
    options = Options(**{name: value for name, value in given.items() if name not in ("configs", "factory")})
    decorator = Decorator(declared, options, factory)
    decorate = lambda fn: decorator(fn)  # Stored hashes may cover the name of what is returned.
    vars(decorate)["decorator"] = decorator
    return decorate


def decorator_for(*args: Any, **kwargs: Any) -> Decorator:
    """The checked arguments of a call of `autotune`."""
    return cast(Decorator, vars(autotune(*args, **kwargs))["decorator"])


@dataclass(frozen=True)
class Decorator:
    configs: Any
    options: Options
    factory: bool
    follows_triton: bool = False  # It stands in for `triton.autotune`.

    def __call__(self, fn: Any) -> Any:
        binaries.serve_if_named()  # The program may have set the variable after importing us.
        """Pick the backend and the wrapper. They are imported here because they import torch, and some Triton."""
        require_own_profiler()
        from autotune.backends.factory import FactoryBackend
        from autotune.backends.function import FunctionBackend
        from autotune.frontend.function import TunedFactory, TunedFunction

        backend: Any = next(filter(None, (toolchain.backend_for(fn) for toolchain in toolchains.loaded())), None)
        if backend is None:
            if not callable(fn):
                raise TypeError(f"@autotune goes on a Triton kernel, a factory or a function; got {fn!r}")
            backend = FactoryBackend(fn) if self.factory else FunctionBackend(fn)
        if backend.kind != "triton":
            return (TunedFactory if backend.kind == "factory" else TunedFunction)(backend, self.configs, self.options)
        if self.factory:
            raise TypeError("factory=True is for a function that builds a callable; remove it from this Triton kernel")
        from autotune.frontend.triton.autotuner import PatchedAutotuner, TritonAutotuner

        return (PatchedAutotuner if self.follows_triton else TritonAutotuner)(backend, self.configs, self.options)


def require_own_profiler() -> None:
    spec = importlib.util.find_spec("profiler")  # Finding the user's file does not run it.
    folders = spec and spec.submodule_search_locations
    if spec and not any(os.path.exists(os.path.join(folder, "closeness.py")) for folder in folders or ()):
        raise ImportError(
            f"{spec.origin or folders} shadows the `profiler` package that autotune comes with; "
            "rename it, or take its folder off the module search path"
        )


def _load_triton() -> Toolchain:
    from autotune.backends.triton.toolchain import TritonToolchain

    return TritonToolchain()


def _load_tilelang() -> Toolchain:
    from autotune.backends.tilelang import TileLangToolchain

    return TileLangToolchain()


toolchains.register("triton", _load_triton)
toolchains.register("tilelang", _load_tilelang)
binaries.serve_if_named()
