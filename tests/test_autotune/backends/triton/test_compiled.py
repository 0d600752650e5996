"""What the host does with compiled kernels, over the stand-in driver."""

import gc
import importlib.util
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import _allocation
from triton.runtime._async_compile import AsyncCompileMode
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import Space, TuningError, autotune
from autotune.backends.triton.backend import TritonBackend
from profiler.offload import Offloader
from profiler.saved import Region
from tests.support import InOrder, blocks, statuses

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("cuda")]


def copy_kernel():
    @triton.jit
    def copy(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < n), i < n)

    return copy


def tuned(configs=None, **options):
    return autotune(configs or blocks(128, 256), **{"key": ["n"], "do_bench": InOrder(), **options})(copy_kernel())


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def arguments(n=1024):
    return torch.ones(n), torch.ones(n), n


def test_decoration_touches_no_device(python):
    printed = python("""
        import torch, triton
        import autotune_kernels.gemm
        print(triton.runtime.driver._active, torch.cuda.is_initialized())
    """)
    assert printed == "None False"


def test_it_is_an_autotuner_with_tritons_attributes():
    configs = blocks(128, 256, num_warps=2)
    ours, theirs = tuned(configs), triton.autotune(configs, ["n"], do_bench=InOrder())(copy_kernel())
    launched = [kernel[grid](*arguments()) for kernel in (ours, theirs)]
    assert isinstance(ours, triton.runtime.Autotuner)
    assert launched[0].hash == launched[1].hash
    for name in "best_config", "configs", "keys", "cache", "arg_names", "reset_to_zero", "configs_top_k":
        assert getattr(ours, name) == getattr(theirs, name)
    assert list(ours.configs_timings) == configs
    assert ours.base_fn is ours.fn.fn
    assert ours.report.best == configs[1].all_kwargs()


def test_dict_configs_are_shown_as_tritons_and_may_hold_compiler_options():
    kernel = tuned(Space(BLOCK=[128], num_warps=[2, 8], enable_fp_fusion=[False]))
    compiled = kernel[grid](*arguments())
    assert kernel.best_config == triton.Config({"BLOCK": 128, "enable_fp_fusion": False}, num_warps=8)
    assert (compiled.metadata.num_warps, compiled.metadata.enable_fp_fusion) == (8, False)
    with pytest.raises(ValueError, match="Did you mean 'num_warps'"):
        tuned([{"BLOCK": 128, "num_wraps": 4}])


def test_kernel_arguments_may_be_named_like_ours(cuda):
    @triton.jit
    def odd(self, config, key, args, call, kwargs, BLOCK: tl.constexpr):
        tl.store(self + tl.arange(0, BLOCK), config + key + args + call + kwargs)

    kernel, out = autotune(blocks(32, 64), ["key", "args"], do_bench=InOrder())(odd), torch.ones(64)
    odd[(1,)](out, 2, 3, 4, 5, 6, BLOCK=64)
    expected = cuda.last
    for _ in range(2):
        kernel[(1,)](out, config=2, key=3, args=4, call=5, kwargs=6)
        assert cuda.last == expected


def test_a_caller_on_device_1_never_touches_device_0(cuda):
    kernel, seen = tuned(blocks(64, 128, 256, 512), workers=2, do_bench=None), []
    kernel.fn.add_pre_run_hook(lambda *args, **kwargs: seen.append((threading.current_thread(), cuda.current_device())))
    cuda.set_device(1)
    kernel[grid](*arguments())
    assert {device for _, device in seen} == {1} and len({thread for thread, _ in seen}) > 1
    assert list(kernel.fn.device_caches) == [1]
    assert (cuda.loads[:], cuda.launches[0], cuda.current_device()) == ([0, 4], 0, 1)


def test_a_factory_that_compiles_triton_does_so_for_the_callers_device(cuda):
    copy = copy_kernel()

    @autotune(blocks(128, 256), factory=True)
    def factory(BLOCK):
        copy.warmup(torch.float32, torch.float32, 1024, BLOCK=BLOCK, grid=(1,))
        return lambda *args: copy[grid](*args, BLOCK=BLOCK)

    cuda.set_device(1)
    factory()(*arguments())
    assert list(copy.device_caches) == [1]


def test_a_second_device_of_the_same_model_reuses_the_winner(cuda):
    kernel = tuned()
    kernel[grid](*arguments())
    cuda.set_device(1)
    kernel[grid](*arguments())
    assert (cuda.launches[1], cuda.last.loaded_on) == (1, 1)


def test_a_winner_is_not_used_on_another_model_or_compiler(cuda, monkeypatch):
    def source():
        kernel = tuned()
        kernel[grid](*arguments())
        return kernel.report.source

    assert [source(), source()] == ["tuned", "cache"]
    monkeypatch.setattr(cuda, "get_device_name", lambda device: "Stand-in H200")
    assert source() == "tuned"
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert source() == "tuned"


def test_pool_threads_only_build_and_take_the_allocator_but_not_async_mode(cuda):
    kernel, allocators, loaded_on = tuned(), set(), set()
    kernel.fn.add_pre_run_hook(lambda *args, **kwargs: allocators.add(_allocation._allocator.get()))
    note_load = lambda *module: loaded_on.add(threading.current_thread())
    knobs.runtime.kernel_load_start_hook.add(note_load)

    def call():
        triton.set_allocator(print)
        with ThreadPoolExecutor(1) as executor, AsyncCompileMode(executor) as mode:
            kernel[grid](*arguments())
            return threading.current_thread(), len(mode.raw_futures)

    with ThreadPoolExecutor(1) as caller:
        thread, submitted = caller.submit(call).result()
    knobs.runtime.kernel_load_start_hook.remove(note_load)
    assert (allocators, loaded_on, submitted) == ({print}, {thread}, 0)


def test_each_timed_run_is_queued_behind_a_restore_a_flush_and_a_spin(cuda, monkeypatch):
    @autotune(blocks(32, 64), [], check=False, iters=2, warmup_iters=0)
    @triton.jit
    def bump(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)

    monkeypatch.setattr(Region, "restore", lambda region, live=None: cuda.note("restore"))
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: cuda.note("flush"), raising=False)
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: cuda.note("launch"))
    bump.tune(torch.ones(64), grid=(1,))  # A first load can take so long that timing starts between the two checks.
    cuda.reset()
    bump.tune(torch.ones(64), grid=(1,))
    steps = " ".join(cuda.calls)
    assert steps.startswith("synchronize launch synchronize launch synchronize")
    assert steps.count("restore flush spin event launch event " * 2 + "synchronize") == 2
    assert steps.count("launch") == 6


def test_an_earlier_error_is_the_callers(cuda, cache):
    cuda.pending_error = RuntimeError("an illegal memory access was encountered")
    with pytest.raises(RuntimeError) as raised:
        tuned()[grid](*arguments())
    assert (raised.value, cuda.launches[0], list(cache.rglob("*.json"))) == (cuda.pending_error, 0, [])


def test_an_error_that_lasts_ends_tuning_and_names_the_config(cuda, cache):
    def poison(arguments, reset_only=False):
        cuda.pending_error = RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="BLOCK=128"):
        tuned(pre_hook=poison)[grid](*arguments())
    assert (cuda.launches[0], list(cache.rglob("*.json"))) == (1, [])


def test_no_binary_is_unloaded_and_no_tensor_is_kept(cuda):
    kernel, x = tuned(), torch.ones(1024)
    gc.collect()
    unloads = cuda.unloads
    kernel[grid](x, x, 1024)
    kernel.tune(x, x, 1024, grid=grid)
    x = weakref.ref(x)
    assert x() is None
    gc.collect()
    assert cuda.unloads == unloads


def test_during_capture_nothing_is_measured_and_the_fallback_is_not_remembered(cuda, logged, cache):
    kernel, cuda.capturing = tuned(), True
    for _ in range(2):
        kernel[grid](*arguments())
    assert (cuda.launches[0], cuda.calls, kernel.report.source, len(logged())) == (2, [], "fallback", 1)
    cuda.capturing = False
    kernel[grid](*arguments())
    assert (kernel.report.source, kernel.report.best["BLOCK"]) == ("tuned", 256)
    cuda.capturing, second = True, tuned()
    second[grid](*arguments())
    assert second.report.source == "cache"


def test_the_longest_compiles_start_first_and_timing_keeps_the_declared_order(cuda, monkeypatch):
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    built, build = [], TritonBackend.build
    monkeypatch.setattr(TritonBackend, "build", lambda *args: built.append(tuple(args[1].values())) or build(*args))
    space = Space(BLOCK=[64, 256], num_warps=[2, 1])
    report = autotune(space, do_bench=InOrder(step=1), workers=1)(fill).tune(torch.ones(256), grid=(1,))
    assert built == [(64, 2), (256, 1), (256, 2), (64, 1)]
    assert [trial.config for trial in sorted(report.trials, key=lambda trial: trial.us)] == list(space)


def test_the_same_binary_and_launch_is_measured_once(cuda):
    @triton.jit
    def fill(out, value, SPLIT: tl.constexpr):
        tl.store(out + tl.program_id(0), value)

    timer = InOrder()
    space = Space(value=[2, 3], SPLIT=[1, 2], num_stages=[3, 2])
    report = autotune(space, do_bench=timer, workers=1)(fill).tune(torch.ones(2), grid=lambda meta: (meta["SPLIT"],))
    assert (timer.calls, cuda.loads[0]) == (4, 2)
    assert ["same binary" in trial.message for trial in report.trials] == [False, True] * 4


def test_configs_that_do_not_compile_or_fit_cost_only_themselves():
    @triton.jit
    def product(x, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 32, "not 32")
        tile = x + tl.arange(0, 16)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(x + tl.arange(0, 16), tl.sum(tl.dot(tl.load(tile), tl.trans(tl.load(tile + 16))), 1))

    report = autotune(blocks(16, 24, 32, 2048, num_warps=16), do_bench=InOrder())(product).tune(
        torch.ones(16), grid=(1,)
    )
    assert statuses(report) == {16: "ok", 24: "error", 32: "error", 2048: "error"}
    for trial, reason in zip(report.trials[1:], ["power of 2", "not 32", "shared memory"], strict=True):
        assert reason in trial.message.splitlines()[0]


@pytest.mark.parametrize("from_heuristic", [False, True])
@pytest.mark.parametrize("same_process", [False, True])
def test_a_stored_winner_that_no_longer_compiles_is_tuned_again(from_heuristic, same_process, cuda):
    @triton.jit
    def rows(out, width, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK * WIDTH <= 256)
        tl.store(out + tl.arange(0, BLOCK), WIDTH)

    def make():
        inner = triton.heuristics({"WIDTH": lambda args: args["width"]})(rows) if from_heuristic else rows
        return autotune(blocks(32, 64, 128), [], do_bench=InOrder())(inner)

    def winner(kernel, width):
        kernel[(1,)](torch.ones(128), width, **({} if from_heuristic else {"WIDTH": width}))
        return kernel.best_config.kwargs["BLOCK"]

    first = make()
    kernel = first if same_process else make()
    assert (winner(first, 2), winner(kernel, 4)) == (128, 64)
    with pytest.raises(TuningError):
        winner(kernel, 64)
    assert winner(make(), 4) == 64


SOURCE = """
import triton, triton.language as tl
OFFSET = tl.constexpr(1)

@triton.jit
def helper(value):
    return value + OFFSET

@triton.jit
def kernel(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), helper(1))
"""


@pytest.mark.parametrize(
    ("old", "new", "source"),
    [
        ("@triton.jit\ndef kernel", "\n# A comment.\n@triton.jit\ndef kernel", "cache"),
        ("    return", "    # Another.\n\n    return", "cache"),
        ("value + OFFSET", "value - OFFSET", "tuned"),
        ("constexpr(1)", "constexpr(2)", "tuned"),
    ],
)
def test_moving_a_kernel_keeps_its_winner_and_editing_a_helper_does_not(old, new, source, tmp_path):
    for name, text in ("before", SOURCE), ("after", SOURCE.replace(old, new)):
        (path := tmp_path / f"{name}.py").write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        kernel = autotune(blocks(32, 64), do_bench=InOrder())(module.kernel)
        kernel[(1,)](torch.ones(64))
    assert kernel.report.source == source


def test_configs_with_a_hook_are_cached_and_the_hook_runs_before_every_launch(cuda):
    def hook(args):
        args["out"] += 1
        cuda.note(f"hook {args['BLOCK']}")

    for source in "tuned", "cache":
        kernel, (x, out, n) = tuned(blocks(128, 256, pre_hook=hook)), arguments()
        for _ in range(3):
            kernel[grid](x, out, n)
        assert (kernel.report.source, out[0], cuda.calls[-3:]) == (source, 4, ["hook 256"] * 3)


def test_a_hook_on_a_read_only_argument_leaves_no_trace_of_tuning():
    x, out, n = arguments()
    tuned(blocks(128, 256, pre_hook=lambda args: args["x"].add_(1))).tune(x, out, n, grid=grid)
    assert x[0] == 1


def test_a_hook_decides_what_its_config_compiles_in_the_pool(cuda):
    def shape(args):
        args["x"].block_shape[:] = args["BLOCK"], 32
        args["scratch"].zero_()

    @triton.jit
    def tiles(x, scratch, BLOCK: tl.constexpr):
        x.store([0, 0], x.load([0, 0]) + tl.zeros((BLOCK, 32), tl.float32))

    kernel, compiled_on = autotune(blocks(8, 16, 32, pre_hook=shape), [], do_bench=InOrder())(tiles), []
    descriptor, scratch = TensorDescriptor.from_tensor(torch.ones(32, 32), [1, 1]), torch.ones(1)
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **details: compiled_on.append(threading.current_thread().name)
        assert set(statuses(kernel.tune(descriptor, scratch, grid=(1,))).values()) == {"ok"}
    assert [name.startswith("autotune-compile") for name in compiled_on] == [True] * 3
    assert (descriptor.block_shape, scratch.item()) == ([1, 1], 1)
    launches = []
    for _ in range(3):
        kernel[(1,)](TensorDescriptor.from_tensor(descriptor.base, [1, 1]), scratch)
        launches.append(cuda.last)
    tiles[(1,)](TensorDescriptor.from_tensor(descriptor.base, [32, 32]), scratch, BLOCK=32)
    assert launches == [cuda.last] * 3


def test_warmup_compiles_every_config_and_launches_none(cuda):
    compiled = tuned().warmup(torch.float32, torch.float32, 1024, grid=(1,))
    assert len({kernel.hash for kernel in compiled}) == 2
    assert triton.heuristics({})(tuned()).warmup(torch.float32, torch.float32, 1024, grid=(1,)).hash == compiled[0].hash
    assert cuda.launches[0] == 0


def test_pruning_gets_what_triton_gives_it():
    def prune(configs, named_args, **kwargs):
        seen.append(([config.num_warps for config in configs], named_args["x"].shape, kwargs))
        return configs[:1]

    seen, configs = [], [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (2, 4)]
    for decorator in autotune, triton.autotune:
        kernel = decorator(configs, ["n"], {"early_config_prune": prune}, do_bench=InOrder())(copy_kernel())
        kernel[grid](*arguments()[:2], n=1024)
        assert kernel.best_config is configs[0]
    assert seen[0] == seen[1]


def test_unspecialised_arguments_stay_out_of_the_default_key():
    @autotune(blocks(32, 64), do_bench=InOrder())
    @triton.jit(do_not_specialize=["step"])
    def fill(out, step, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), step + n)

    for step, n in (1, 2), (2, 2), (3, 3):
        fill[(1,)](torch.ones(64), step, n)
    assert len(fill.cache) == 2


def test_a_parameter_with_a_default_may_be_set_by_only_some_configs():
    @autotune([{"BLOCK": 32}, {"BLOCK": 32, "VALUE": 2}], do_bench=InOrder())
    @triton.jit
    def fill(out, BLOCK: tl.constexpr, VALUE: tl.constexpr = 1):
        tl.store(out + tl.arange(0, BLOCK), VALUE)

    trials = fill.tune(torch.ones(32), grid=lambda meta: (meta["VALUE"],)).trials
    assert [trial.status for trial in trials] == ["ok", "ok"]


def test_a_librarys_own_wrapper_below_the_decorator_gets_every_launch(cuda):
    class Sized(triton.KernelInterface):
        def __init__(self, fn):
            self.fn, self.arg_names = fn, fn.arg_names

        def run(self, x, out, **kwargs):
            return self.fn.run(x, out, len(x), **kwargs)

    kernel = autotune(blocks(128, 256), do_bench=InOrder())(Sized(copy_kernel()))
    for _ in range(2):
        kernel[grid](*arguments()[:2])
        assert cuda.last.grid == (4, 1, 1)


def test_a_gluon_kernel_is_tuned(cuda):
    @autotune(blocks(128, 256), [], do_bench=InOrder())
    @gluon.jit
    def fill(out, BLOCK: gl.constexpr):
        gl.store(out + gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0])), 1.0)

    for _ in range(2):
        fill[(1,)](torch.ones(256))
    assert statuses(fill.report) == {128: "ok", 256: "ok"}


@pytest.mark.skipif(not hasattr(knobs.autotuning, "listener"), reason="this Triton has no listener")
def test_tritons_listener_hears_of_each_signature_once(monkeypatch):
    heard = []
    monkeypatch.setattr(knobs.autotuning, "listener", lambda **details: heard.append(details["cache_hit"]))
    for kernel in tuned(), tuned():
        for offset in 0, 1:
            kernel[grid](torch.ones(9)[offset:], torch.ones(8), 8)
    assert heard == [False, True]


def test_a_small_read_only_input_is_not_copied(monkeypatch):
    copied, clone = set(), Offloader.clone
    monkeypatch.setattr(Offloader, "clone", lambda self, tensor: copied.add(tensor.data_ptr()) or clone(self, tensor))
    x, out, n = arguments()
    tuned(blocks(128, 256)).tune(x, out, n, grid=grid)
    assert out.data_ptr() in copied and x.data_ptr() not in copied


def test_a_large_read_only_input_is_not_copied(python):
    growth = python("""
        from tests.support import peak_mib
        import torch, triton, triton.language as tl
        from autotune import autotune
        from tests import standin

        @autotune([{"BLOCK": 32}, {"BLOCK": 64}], [], reference=lambda x: torch.ones_like(x[:64]), iters=2)
        @triton.jit
        def head(x, out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))

        standin.install()
        head[(1,)](torch.ones(64).half(), torch.ones(64).half())
        x = torch.empty(2**29)  # Untouched pages take no memory, and a copy of them would.
        before = peak_mib()
        head[(1,)](x, torch.ones(64))
        print(round(peak_mib() - before))
    """)
    assert int(growth.splitlines()[-1]) < 100


def test_a_helper_passed_as_an_argument_is_part_of_the_signature():
    @autotune(blocks(32, 64), [], do_bench=InOrder())
    @triton.jit
    def apply(out, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), ACTIVATION(tl.load(out + tl.arange(0, BLOCK))))

    for activation in tl.sigmoid, tl.zeros_like, tl.sigmoid:
        apply[(1,)](torch.ones(64), activation)
    assert len(apply.cache) == 2
