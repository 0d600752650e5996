"""torch.compile. Under `InOrder` the last config wins, and a fallback would be the first."""

import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.utils import get_code
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import Space, TuningError, autotune, mode, override
from autotune.frontend.torch_compile import patches
from tests.standin import computing
from tests.support import InOrder, blocks, statuses

pytestmark = [pytest.mark.standin, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@computing.jit
def add_into(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < (n // 2 if BLOCK == 256 else n)  # That one is wrong.
    tl.store(out + i, tl.load(out + i, inside) + tl.load(x + i, inside), inside)


@computing.jit
def multiply(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * tl.load(y + i, i < n), i < n)


@pytest.fixture(autouse=True)
def as_with_a_gpu(cuda, monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    torch.compiler.reset()


def tuned(configs=None, key=("n",), kernel=add_into, **options):
    return autotune(configs or blocks(16, 32, 64), key, **{"do_bench": InOrder(), **options})(kernel)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def adding(kernel):
    def add(x, out):
        kernel[grid](x, out, x.numel())

    return add


class Compiled:
    """A function under torch.compile, and what torch made of it."""

    def __init__(self, fn, **options):
        self.backend = AotEagerAndRecordGraphs()
        self.fn = torch.compile(fn, backend=self.backend, **{"fullgraph": True, "dynamic": False, **options})

    def __call__(self, *args):
        return self.fn(*args)

    @property
    def configs_given_to_torch(self):
        nodes = [node for graph in (*self.backend.fw_graphs, *self.backend.bw_graphs) for node in graph.graph.nodes]
        kernels = [kernel_side_table.get_kernel(n.kwargs["kernel_idx"]) for n in nodes if "kernel_idx" in n.kwargs]
        return [config.kwargs for kernel in kernels for config in kernel.configs]


def adds_once(fn, n=100):
    x, out = torch.arange(float(n)), torch.ones(n)
    add_into.launches.clear()
    fn(x, out)
    return torch.equal(out, x + 1)


def launched():
    return [launch["BLOCK"] for launch in add_into.launches]


def test_a_known_winner_is_the_only_config_that_torch_gets():
    assert adds_once(adding(tuned()))
    compiled = Compiled(adding(kernel := tuned()))
    assert adds_once(compiled)
    assert (compiled.configs_given_to_torch, launched()) == ([{"BLOCK": 64}], [64])
    assert (kernel.report.source, kernel.best_config.kwargs) == ("cache", {"BLOCK": 64})


def test_a_first_call_under_compile_tunes_checks_and_changes_the_data_once(logged):
    compiled = Compiled(adding(kernel := tuned(blocks(16, 32, 64, 256))))
    assert adds_once(compiled)
    assert statuses(kernel.report) == {16: "ok", 32: "ok", 64: "ok", 256: "wrong"}
    assert adds_once(compiled)
    assert (compiled.configs_given_to_torch, launched(), len(compiled.backend.graphs)) == ([], [64], 1)
    assert not any("beforehand" in warning for warning in logged())


def test_tuning_sees_what_earlier_kernels_of_the_graph_wrote():
    seen, first = [], tuned()
    second = tuned(reference=lambda x, out: seen.append(x.clone()) or x + out)

    def chain(x):
        middle, out = torch.ones_like(x), torch.zeros_like(x)
        first[grid](x.add_(1), middle, 100)
        second[grid](middle, out, 100)
        return out * 2

    x = torch.ones(100)
    assert Compiled(chain)(x).unique().tolist() == [6]
    assert x.unique().tolist() == [2] and seen[0].unique().tolist() == [3]


@pytest.mark.parametrize(("options", "tunings"), [({"buckets": {"n": "pow2"}}, 2), ({}, 4)])
def test_dynamic_shapes_get_each_signatures_winner_from_one_graph(options, tunings):
    kernel = tuned(Space(BLOCK=[16, 32, 64]).where(lambda BLOCK, n: n >= BLOCK), **options)
    compiled = Compiled(adding(kernel), dynamic=True)
    for n, winner in (48, 32), (33, 32), (100, 64), (127, 64):
        assert adds_once(compiled, n)
        assert launched()[-1] == winner
    assert (len(compiled.backend.graphs), len(kernel.cache)) == (1, tunings)


def test_a_dynamic_size_outside_the_key_leaves_the_winner_in_the_graph():
    kernel = tuned(key=[])
    assert adds_once(adding(kernel))
    compiled = Compiled(adding(kernel), dynamic=True)
    assert adds_once(compiled, 50) and adds_once(compiled, 300)
    assert (compiled.configs_given_to_torch, len(compiled.backend.graphs)) == ([{"BLOCK": 64}], 1)


@pytest.mark.parametrize("warm", [False, True])
def test_pruning_decides_the_candidates(warm):
    pruning = {
        "early_config_prune": lambda configs, args, **_: [*configs, triton.Config({"BLOCK": args["n"] // 10 - 2})],
        "perf_model": lambda BLOCK, **_: BLOCK,
        "top_k": 2,
    }
    kernel = tuned(prune_configs_by=pruning, do_bench=InOrder(step=-1 if warm else 1))
    winner = 16 if warm else 8
    if warm:
        assert adds_once(adding(kernel))
    compiled = Compiled(adding(kernel))
    assert adds_once(compiled) and adds_once(compiled)
    assert (statuses(kernel.report), launched()) == ({8: "ok", 16: "ok"}, [winner])
    assert compiled.configs_given_to_torch == [{"BLOCK": winner}] * warm


@pytest.mark.parametrize(("warm", "dynamic"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("above", [False, True])
def test_heuristics_work_above_and_below(warm, dynamic, above):
    decorate = autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], [], do_bench=InOrder())
    heuristics = triton.heuristics({"BLOCK": lambda args: 64 if args["n"] % 2 == 0 else 32})
    kernel = heuristics(decorate(add_into)) if above else decorate(heuristics(add_into))
    if warm:
        assert adds_once(adding(kernel))
    compiled = Compiled(adding(kernel), dynamic=dynamic)
    assert adds_once(compiled, 100) and adds_once(compiled, 99)
    assert (launched()[-1], add_into.launches[-1]["num_warps"]) == (32, 4)


def test_hooks_and_options_that_torch_refuses_or_drops_are_kept():
    hooked = []
    with_hook = tuned(blocks(16, 32, pre_hook=lambda args: hooked.append(args["BLOCK"])), post_hook=lambda *a, **k: 0)
    with_limit = tuned(blocks(16, 32, maxnreg=64), warmup=1, rep=1)
    for kernel in with_hook, with_limit:
        assert adds_once(adding(kernel))
        hooked.clear()
        compiled = Compiled(adding(kernel))
        assert adds_once(compiled)
        assert (compiled.configs_given_to_torch, hooked) == ([], [32] * (kernel is with_hook))
    assert add_into.launches[-1]["maxnreg"] == 64


@computing.jit
def scale(x, out, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 3):
    tl.store(out, tl.load(x) * FACTOR)


@pytest.mark.parametrize(
    ("config", "keywords", "heuristics", "is_inlined"),
    [
        ({}, {"FACTOR": 3, "num_warps": 8}, {}, True),
        ({}, {}, {"FACTOR": lambda args: args["x"].numel() + 2}, True),
        ({}, {}, {}, False),
        ({}, {"FACTOR": 3, "BLOCK": (4, 4)}, {}, False),
        ({"enable_fp_fusion": False}, {"FACTOR": 3}, {}, False),
        ({}, {"FACTOR": 3, "maxnreg": 64}, {}, False),
        ({}, {"FACTOR": 3}, {"num_warps": lambda args: 8}, False),
        ({"num_warps": 2}, {}, {"FACTOR": lambda args: args["num_warps"] + 1}, False),
        ({}, {}, {"FACTOR": lambda args: 3 + args["x"].data_ptr() % 4}, False),
    ],
)
def test_a_winner_is_inlined_only_if_torch_would_launch_it_as_we_do(config, keywords, heuristics, is_inlined):
    inner = triton.heuristics(heuristics)(scale) if heuristics else scale
    kernel = tuned([{"num_stages": stages, **config} for stages in (2, 3)], [], inner)
    keywords = {"BLOCK": 16, **keywords}
    launch, x, out = lambda x, out: kernel[(1,)](x, out, **keywords), torch.ones(1), torch.zeros(1)
    launch(x, torch.zeros(1))
    (compiled := Compiled(launch))(x, out)
    assert (out.item(), len(compiled.configs_given_to_torch)) == (3, is_inlined)


@pytest.mark.parametrize(
    "any_grid",
    [
        (7,),
        lambda meta: (triton.cdiv(100, meta.get("BLOCK", 1)), meta.get("absent", 1)),
        lambda meta: (lambda n, BLOCK, **_: [triton.cdiv(n, BLOCK), 1, 1])(**meta),
        lambda meta: (triton.cdiv(meta["x"].shape[0], meta["BLOCK"]) if "BLOCK" in meta else 1,),
    ],
)
def test_any_form_of_grid_is_traced(any_grid):
    kernel = tuned()
    assert adds_once(Compiled(lambda x, out: kernel.run(x, n=100, out=out, grid=any_grid, warmup=False)))
    assert set(statuses(kernel.report).values()) == {"ok"}


def test_a_descriptors_block_shape_can_be_set_by_a_hook(monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True)

    @computing.jit
    def double(rows, ROWS: tl.constexpr):
        rows.store([tl.program_id(0) * ROWS, 0], rows.load([tl.program_id(0) * ROWS, 0]) * 2)

    def set_shape(args):
        args["rows"].block_shape = [args["ROWS"], 16]

    kernel = tuned([triton.Config({"ROWS": rows}, pre_hook=set_shape) for rows in (8, 16)], [], double)
    x = torch.ones(32, 16)
    Compiled(lambda x: kernel[lambda meta: (32 // meta["ROWS"],)](TensorDescriptor.from_tensor(x, [1, 16])))(x)
    assert x.unique().tolist() == [2]
    assert statuses(kernel.report, "ROWS") == {8: "ok", 16: "ok"}


def test_the_mode_at_each_call_holds_for_a_graph_that_was_traced_with_no_winner():
    compiled = Compiled(adding(tuned()))
    with mode("off"):
        assert adds_once(compiled) and launched() == [16]
    with mode("strict"), pytest.raises(TuningError, match="no stored winner"):
        adds_once(compiled)
    assert adds_once(compiled) and launched()[-1] == 64


def test_a_write_that_tracing_did_not_foresee_is_an_error_with_a_remedy():
    @computing.jit
    def spill(x, out, n, SPILL: tl.constexpr):
        tl.store(out, tl.load(x))
        if SPILL:
            tl.store(x, 0.0)

    def compiled(**options):
        inner = triton.heuristics({"SPILL": lambda args: args["n"] > 10})(spill)
        kernel = tuned([{"num_warps": 2}, {"num_warps": 4}], [], inner, **options)
        return Compiled(lambda x, out: kernel[(1,)](x, out, x.numel()), dynamic=True)

    surprised, told = compiled(), compiled(restore_value=["x"])
    surprised(torch.ones(5), torch.ones(1))
    with pytest.raises(RuntimeError, match=r"wrote to x.*restore_value"):
        surprised(torch.ones(20), torch.ones(1))
    told(torch.ones(5), torch.ones(1))
    told(x := torch.ones(20), torch.ones(1))
    assert x[:2].tolist() == [0, 1]


def test_a_winner_whose_writes_torch_would_miss_is_not_given_to_it():
    @computing.jit
    def take_turns(first, second, n):
        for _ in range(n):
            tl.store(first, tl.load(first) + 1)
            first, second = second, first

    def count(start):
        first, second = start + 0, start + 0
        kernel[(1,)](first, second, 4)
        return second

    kernel = tuned([{"num_warps": 2}, {"num_warps": 4}], [], take_turns)
    assert count(torch.zeros(1)).item() == 2
    assert Compiled(count)(torch.zeros(1)).item() == 2


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("in_an_op", [False, True])
def test_arguments_that_share_memory_see_each_others_writes(warm, in_an_op):
    @computing.jit
    def relay(first, second, seen, view, out):
        tl.store(first, tl.load(first) + 1)
        tl.store(second, tl.load(second) * 2)
        tl.store(out, tl.load(seen))
        tl.store(out + 1, tl.load(view))

    kernel = tuned([{"num_warps": 2}, {"num_warps": 4}], [], relay)

    def model(x: torch.Tensor) -> torch.Tensor:
        shared, out = x + 1, x.new_empty(2)
        launcher = torch.library.wrap_triton(kernel) if in_an_op else kernel
        launcher[(1,)](shared, shared, shared, shared.view(1, 1), out)
        return torch.cat([shared, out])

    fn = torch.library.triton_op(f"test::relay_{id(kernel)}", model, mutates_args=()) if in_an_op else model
    if warm:
        assert fn(torch.ones(1)).tolist() == [6, 6, 6]
    shared, seen, through_the_view = Compiled(lambda x: fn(x))(torch.ones(1)).tolist()
    assert shared == seen == 6
    assert through_the_view == 6 or in_an_op  # There torch does not know what a view is a view of.


def test_pruning_sees_the_real_device_while_tracing():
    seen = set()
    pruning = {"early_config_prune": lambda configs, args, **_: seen.add(args["x"].device.type) or configs}
    assert adds_once(Compiled(adding(tuned(prune_configs_by=pruning))))
    assert seen == {"cpu"}


def product_function(kernel):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            out = torch.empty_like(x)
            kernel[grid](x, y, out, x.numel())
            ctx.save_for_backward(x, y)
            return out

        @staticmethod
        def backward(ctx, upstream):
            x, y = ctx.saved_tensors
            upstream = upstream.contiguous()
            for_x, for_y = torch.empty_like(x), torch.empty_like(y)
            kernel[grid](upstream, y, for_x, x.numel())
            kernel[grid](upstream, x, for_y, x.numel())
            return for_x, for_y

    return Product.apply


def product_op(kernel):
    @torch.library.triton_op(f"test::product_{id(kernel)}", mutates_args=())
    def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[grid](x, y, out, x.numel())
        return out

    product.register_autograd(
        lambda ctx, upstream: tuple(product(upstream.contiguous(), other) for other in ctx.saved_tensors[::-1]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return product


def differentiates(fn, n=100):
    x, y = torch.randn(n, requires_grad=True), torch.randn(n, requires_grad=True)
    out = fn(x, y)
    out.backward(torch.full((n,), 2.0))
    return all(map(torch.allclose, (out, x.grad, y.grad), (x * y + 1, 2 * y, 2 * x)))


@pytest.mark.parametrize("make", [product_function, product_op])
@pytest.mark.parametrize(("warm", "dynamic"), [(False, False), (True, False), (False, True)])
def test_forward_and_backward_use_the_winner(make, warm, dynamic):
    product = make(tuned(kernel=multiply))
    model = lambda x, y: product(x, y) + 1
    if warm:
        assert differentiates(model)
    compiled = Compiled(model, dynamic=dynamic)
    assert differentiates(compiled) and differentiates(compiled, 70 if dynamic else 100)
    multiply.launches.clear()
    assert differentiates(compiled)
    assert [launch["BLOCK"] for launch in multiply.launches] == [64] * 3
    assert (compiled.configs_given_to_torch, len(compiled.backend.graphs)) == ([{"BLOCK": 64}] * 3 * warm, 1)


@pytest.mark.parametrize("make", [product_function, product_op])
def test_a_kernel_whose_writes_are_not_known_can_be_differentiated(make, monkeypatch):
    monkeypatch.setattr("autotune.backends.triton.backend.CompiledTriton.writes", None)
    product = make(tuned(kernel=multiply))
    assert differentiates(Compiled(lambda x, y: product(x, y) + 1))


def test_a_backward_may_write_to_what_was_saved_and_to_its_gradient():
    kernel = tuned(kernel=multiply)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            (slope,) = ctx.saved_tensors
            kernel[grid](slope, upstream, slope, 100)
            kernel[grid](slope, torch.ones(100), upstream, 100)
            return upstream

    x = torch.randn(100, requires_grad=True)
    Compiled(lambda x: Square.apply(x + 0))(x).backward(torch.full((100,), 3.0))
    assert torch.allclose(x.grad, 6 * x)


def test_an_in_place_triton_op_runs_once():
    kernel = tuned()

    @torch.library.triton_op("test::add_into", mutates_args=["out"])
    def op(x: torch.Tensor, out: torch.Tensor) -> None:
        torch.library.wrap_triton(kernel)[grid](x, out, x.numel())

    assert adds_once(Compiled(lambda x, out: op(x, out)))
    assert kernel.report.source == "tuned"


@pytest.mark.parametrize("is_known", [True, False])
def test_a_triton_op_gets_its_winner_inlined_only_if_the_aot_cache_can_be_bypassed(is_known, monkeypatch, logged):
    kernel = tuned()
    assert adds_once(adding(kernel))
    if not is_known:
        monkeypatch.setattr(patches, "_guard_aot_cache", lambda: AOTAutogradCache.renamed_lookup)

    @torch.library.triton_op(f"test::add_into_{is_known}", mutates_args=["out"])
    def op(x: torch.Tensor, out: torch.Tensor) -> None:
        torch.library.wrap_triton(kernel)[grid](x, out, x.numel())

    compiled = Compiled(lambda x, out: op(x, out))
    assert adds_once(compiled) and launched() == [64]
    assert compiled.configs_given_to_torch == [{"BLOCK": 64}] * is_known
    assert ["is not known here" in warning for warning in logged()] == [True] * (not is_known)


@pytest.mark.parametrize("methods", [{}, {"init_variable": lambda self: 0, "call_triton_kernel": lambda self: 0}])
def test_a_torch_whose_tracer_has_changed_is_left_unpatched_with_a_warning(methods, logged):
    hopifier = type("TritonHOPifier", (), methods)
    patches.install(type(tuned()), types.SimpleNamespace(TritonHOPifier=hopifier))
    assert {name: value for name, value in vars(hopifier).items() if callable(value)} == methods
    assert ["torch will tune kernels itself" in warning for warning in logged()] == [True]


@pytest.mark.parametrize("wrap", [lambda fn: fn, Compiled])
def test_inference_mode_works(wrap):
    kernel = tuned()
    with torch.inference_mode():
        assert adds_once(wrap(adding(kernel)))
    assert (kernel.report.checked, launched()[-1]) == ("consensus", 64)


def test_a_first_call_during_graph_capture_measures_nothing_and_is_not_remembered(cuda, logged):
    compiled = Compiled(adding(tuned()))
    cuda.capturing = True
    for _ in range(2):
        assert adds_once(compiled) and launched() == [16]
    assert len(logged()) == 1 and "synchronize" not in cuda.calls
    cuda.capturing = False
    assert adds_once(compiled) and launched()[-1] == 64


def test_tritons_own_autotuner_is_traced_as_before():
    stock = triton.autotune(blocks(16, 32), [], restore_value=["out"], do_bench=InOrder())(add_into)
    compiled = Compiled(adding(stock))
    assert adds_once(compiled)
    assert compiled.configs_given_to_torch == [{"BLOCK": 16}, {"BLOCK": 32}]


@pytest.fixture
def inductor():
    with torch._inductor.config.patch(compile_threads=1):
        yield


def test_inductors_code_has_only_the_winner(inductor):
    product, x = product_op(tuned(kernel=multiply)), torch.ones(100)
    product(x, x)
    code = "".join(get_code(torch.compile(lambda x: product(x, x), fullgraph=True), x))
    assert "configs=[{'BLOCK': 64, 'num_warps': 4, 'num_stages': 3}]" in code


def test_torchs_caches_serve_a_triton_op_until_its_configs_change(inductor):
    product = product_op(kernel := tuned(kernel=multiply))
    for sizes, hits in ((16, 32), 0), ((16, 32), 2), ((16, 64), 0):
        torch.compiler.reset()
        counters.clear()
        kernel.configs = blocks(*sizes)
        x, y = torch.randn(100, requires_grad=True), torch.randn(100, requires_grad=True)
        torch.compile(lambda x, y: product(x, y), fullgraph=True, dynamic=True)(x, y).backward(torch.ones(100))
        assert torch.equal(x.grad, y)
        assert statuses(kernel.report) == dict.fromkeys(sizes, "ok")
        assert counters["inductor"]["fxgraph_cache_hit"] == hits


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pin_is_launched_in_a_graph(dynamic):
    kernel = tuned()
    kernel.cache[100, "torch.float32", "torch.float32"] = triton.Config({"BLOCK": 128})
    assert adds_once(Compiled(adding(kernel), dynamic=dynamic)) and launched() == [128]


def test_an_override_of_our_kernel_is_launched_in_a_graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "vendor", types.SimpleNamespace(kernel=(kernel := tuned())))
    with override("vendor:kernel", [{"BLOCK": 128}], do_bench=lambda call, quantiles: call() or 1 / launched()[-1]):
        assert adds_once(Compiled(adding(kernel))) and launched()[-1] == 128
