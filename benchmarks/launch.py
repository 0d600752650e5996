"""Host time of a warm call, over that of a `triton.autotune` launch."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime import Autotuner, JITFunction

from autotune import autotune, patch_triton
from autotune.tuning.policy import Policy, as_default
from benchmarks import subjects
from benchmarks.harness import Result, host_us

_ADD_EVEN = triton.heuristics({"EVEN": lambda args: args["n"] % 1024 == 0})
_MATMUL_EVEN = triton.heuristics({"EVEN": lambda args: args["K"] % 64 == 0})


def run(device: str = "cpu") -> Iterator[Result]:
    add = subjects.ADD_CONFIGS, ["n"], subjects.add_kernel, subjects.add_arguments(device)
    matmul = subjects.MATMUL_CONFIGS[:2], ["M", "N", "K"], subjects.matmul_kernel, subjects.matmul_arguments(device)
    add_cdiv = lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)
    matmul_cdiv = lambda meta: (triton.cdiv(meta["M"], meta["BLOCK_M"]), triton.cdiv(meta["N"], meta["BLOCK_N"]))
    for name, kernel, grid, cdiv, even in (
        ("matmul", matmul, subjects.matmul_grid, matmul_cdiv, _MATMUL_EVEN),
        ("add", add, subjects.add_grid, add_cdiv, _ADD_EVEN),
    ):
        yield _compare(f"warm launch, {name}", *kernel, grid, 0.30, 0.15)
        yield _compare(f"warm launch, {name}, heuristics above, cdiv grid", *kernel, cdiv, 0.50, 0.35, above=even)
        yield _compare(f"warm launch, {name}, heuristics below, cdiv grid", *kernel, cdiv, 0.50, 0.35, below=even)

    hook = lambda metadata: None
    triton.knobs.runtime.launch_enter_hook.add(hook)
    yield _compare("warm launch, add, with a launch hook (no fast path)", *add, subjects.add_grid, 1.0, 1.0)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    hooked = [triton.Config(config.kwargs, pre_hook=hook) for config in subjects.ADD_CONFIGS]
    yield _compare("warm launch, add, with a config hook", hooked, *add[1:], subjects.add_grid, 1.0, 1.0)
    yield from _taken_over(device)
    yield from _python_kernels(device)
    yield _in_a_graph(device)


def _compare(
    name: str,
    configs: list[Any],
    key: list[str],
    make: Callable[[], Any],
    args: tuple[Any, ...],
    grid: Any,
    must: float,
    goal: float,
    above: Callable[[Any], Any] = lambda kernel: kernel,
    below: Callable[[Any], Any] = lambda kernel: kernel,
) -> Result:
    ours, theirs = (
        above(tuner(configs, key, do_bench=subjects.one_launch)(below(make()))) for tuner in (autotune, triton.autotune)
    )
    plain, best = above(below(make())), configs[0].all_kwargs()
    us = host_us(
        {
            "ours": lambda: ours[grid](*args),
            "triton.autotune": lambda: theirs[grid](*args),
            "plain jit": lambda: plain[grid](*args, **best),
        }
    )
    return Result(name, us["ours"] / us["triton.autotune"], _describe(us), must, goal)


class _Subclass(Autotuner):  # type: ignore[misc]
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return super().run(*args, **kwargs)


def _taken_over(device: str) -> Iterator[Result]:
    """Kernels that we did not decorate, over the same launch with no patch."""
    matmul, args = subjects.MATMUL_CONFIGS[0].all_kwargs(), subjects.matmul_arguments(device)
    x, y, out, _ = add_args = subjects.add_arguments(device)
    sizes = itertools.cycle([(x[:n], y[:n], out[:n], n) for n in range(513, 1024)])

    def subclassed() -> Any:
        jit = subjects.add_kernel()
        return _Subclass(jit, jit.arg_names, subjects.ADD_CONFIGS, ["n"], None, None, do_bench=subjects.one_launch)

    launches: list[tuple[str, Callable[[], Any], Callable[[Any], object]]] = [
        ("--all, matmul", subjects.matmul_kernel, lambda kernel: kernel[(1, 1)](*args, **matmul)),
        ("--all, add", subjects.add_kernel, lambda kernel: kernel[(1,)](*add_args, BLOCK=1024)),
        ("--all, add, 511 sizes", subjects.add_kernel, lambda kernel: kernel[(1,)](*next(sizes), BLOCK=1024)),
        ("a subclass of Autotuner, add", subclassed, lambda kernel: kernel[subjects.add_grid](*add_args)),
    ]
    for name, make, launch in launches:
        ours, theirs = make(), _out_of_the_patchs_reach(make())
        with patch_triton(all_kernels=True), as_default(Policy("tune", {"do_bench": subjects.one_launch})):
            us = host_us({"ours": functools.partial(launch, ours), "unpatched": functools.partial(launch, theirs)})
        yield Result(f"warm launch, {name}, over unpatched", us["ours"] / us["unpatched"], _describe(us), 1.0, 0.5)


def _out_of_the_patchs_reach(kernel: Any) -> Any:
    """Bind Triton's own `run`, so that this peer can be timed in turn with a patched kernel."""
    if isinstance(kernel, Autotuner):
        _out_of_the_patchs_reach(kernel.fn)
    run = (Autotuner if isinstance(kernel, Autotuner) else JITFunction).run
    # A copy, since the patch replaces the code of `Autotuner.run` itself.
    kernel.run = types.FunctionType(run.__code__, run.__globals__, closure=run.__closure__).__get__(kernel)
    return kernel


def _python_kernels(device: str) -> Iterator[Result]:
    x, y, out, n = subjects.add_arguments(device)
    peer = triton.autotune(subjects.ADD_CONFIGS, ["n"], do_bench=subjects.one_launch)(subjects.add_kernel())
    tune = functools.partial(autotune, [{"BLOCK": 256}, {"BLOCK": 1024}], do_bench=subjects.one_launch, check=False)

    def function(x: Any, y: Any, out: Any, n: int, BLOCK: int) -> None:
        pass

    def factory(n: int, BLOCK: int) -> Callable[..., None]:
        return lambda x, y, out: None

    tuned_function, tuned_factory, built = tune()(function), tune(factory=True)(factory), factory(n, 256)
    for name, ours, bare in (
        ("function", lambda: tuned_function(x, y, out, n), lambda: function(x, y, out, n, BLOCK=256)),
        ("factory and callable", lambda: tuned_factory(n)(x, y, out), lambda: built(x, y, out)),
    ):
        us = host_us({"ours": ours, "bare": bare, "triton.autotune": lambda: peer[subjects.add_grid](x, y, out, n)})
        added = (us["ours"] - us["bare"]) / us["triton.autotune"]
        yield Result(f"added to a warm call, {name}", added, _describe(us), 0.20, 0.10)


def _in_a_graph(device: str) -> Result:
    """The node that torch.compile traces before a winner is known, without torch's own work around a graph."""
    ours, theirs = (
        tuner(subjects.ADD_CONFIGS, ["n"], do_bench=subjects.one_launch, cache_results=False)(subjects.add_kernel())
        for tuner in (autotune, triton.autotune)
    )
    args = subjects.add_arguments(device)
    calls: dict[str, Callable[[], object]] = {
        "eager": lambda: ours[subjects.add_grid](*args),
        "triton.autotune": lambda: theirs[subjects.add_grid](*args),
    }

    def keep(graph: Any, inputs: list[Any]) -> Any:
        calls["operator"] = functools.partial(graph.forward, *inputs)
        return graph.forward

    with mock.patch("torch.utils._triton.has_triton", lambda: True):  # It looks for a GPU.
        torch.compile(lambda *args: ours[subjects.add_grid](*args), backend=keep, fullgraph=True, dynamic=False)(*args)
    us = host_us(calls)
    return Result(
        "warm launch, add, as torch.compile's operator", us["operator"] / us["triton.autotune"], _describe(us)
    )


def _describe(us: dict[str, float]) -> str:
    return ", ".join(f"{name} {time:.2f} us" for name, time in us.items())
