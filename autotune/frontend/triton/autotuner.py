"""What `@autotune`, and `triton.autotune` under the patch, return for a Triton kernel."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from triton.runtime.autotuner import Autotuner

from autotune.backends.triton.backend import TritonBackend
from autotune.base.import_hooks import when_imported
from autotune.core.options import Options
from autotune.core.results import Report
from autotune.core.toolchains import Reduction
from autotune.frontend.torch_compile import patches
from autotune.frontend.triton.copying import reduce_kernel
from autotune.frontend.triton.hooks import is_replaced, keep_autotuner_hooked
from autotune.frontend.triton.steering import SteeredKernel
from autotune.runners.compile_pool import build_all
from autotune.tuning.policy import default_policy
from profiler.untraced import untraced


class TritonAutotuner(SteeredKernel, Autotuner):  # type: ignore[misc]
    _follows_triton = False

    def __init__(self, backend: TritonBackend, configs: object, options: Options) -> None:
        super().__init__(backend, configs, options)
        self._usual_run: object = None  # The `Autotuner.run` that was last found not to be a replacement.
        # Libraries and torch read the attributes that Triton's constructor sets.
        stock = Autotuner(backend.fn, self.arg_names, None, [], None, None, options.pre_hook, options.post_hook,
                          dict(options.prune_configs_by), do_bench=options.do_bench)  # fmt: skip
        for name, value in vars(stock).items():
            if not hasattr(type(self), name) and name not in vars(self):
                setattr(self, name, value)
        self.reset_to_zero, self.restore_value = list(options.reset_to_zero), list(options.restore_value)
        self.num_warmups, self.num_reps, self.use_cuda_graph = options.warmup, options.rep, options.use_cuda_graph
        self.cache_results = options.cache_results
        self._watch_attributes()

    @untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if Autotuner.run is not self._usual_run or "run" in self.__dict__ or type(self).run is not _RUN or grid is None:
            self._usual_run = None if is_replaced(Autotuner.run) else Autotuner.run
            return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)
        return MethodType(self._dispatcher.spread, grid)  # The quickest way to bind an argument.

    @untraced
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_replaced(Autotuner.run):
            keep_autotuner_hooked()
            return Autotuner.run(self, *args, **{"warmup": False, **kwargs})
        return self.run_tuned(*args, **kwargs)

    def tune(self, /, *args: Any, grid: Any, **kwargs: Any) -> Report:
        """Tune now, whatever is cached, and leave the arguments untouched."""
        call = self._call(grid, args, kwargs)
        selection, compiled = self.tuner.retune(call, default_policy())
        self._announce(selection, compiled, call)
        return selection.report

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile every allowed config, in parallel, and launch none. A dtype may stand in for a tensor.

        Under "cached" and "strict", only the config that would be launched is compiled.
        """
        call = self.warmup_call(grid, args, kwargs)
        if chosen := self.build_choice(call):
            return chosen
        self._backend.identity(call)
        configs = self.tuner.config_set.allowed(call)
        return [built.kernel for built in build_all(self._backend, configs, call, self._options.workers)]

    def __copy__(self) -> "TritonAutotuner":
        return self._clone(copy.copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TritonAutotuner":
        return self._clone(lambda value: copy.deepcopy(value, memo))

    def __reduce__(self) -> Reduction:
        self._refresh()
        return reduce_kernel(self, self.pins())

    def _clone(self, duplicate: Callable[[Any], Any]) -> "TritonAutotuner":
        """A kernel with its own configs, pins and winners. It shares the code and the binaries."""
        self._refresh()
        declared = self.tuner.config_set.declared
        configs = duplicate(declared) if isinstance(declared, list) else declared
        clone = type(self)(TritonBackend(self._backend.fn), configs, self._options)
        clone.cache.update(duplicate(self.pins()))
        clone.tuner.winners.memory_store = self.tuner.winners.memory_store.copy()
        for name, value in vars(self).items():  # What the program has added, such as a `run`.
            if name == "best_config" or not (name in vars(clone) or name.startswith("_")):
                setattr(clone, name, value if callable(value) else duplicate(value))
        return clone


class PatchedAutotuner(TritonAutotuner):
    """A kernel that was written for `triton.autotune`."""

    _follows_triton = True

    def __init__(self, backend: TritonBackend, configs: object, options: Options) -> None:
        super().__init__(backend, configs, options)
        del self.best_config, self.configs_timings, self.bench_time


_RUN = TritonAutotuner.run
when_imported(patches.MODULE, functools.partial(patches.install, TritonAutotuner))
