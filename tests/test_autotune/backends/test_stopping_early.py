"""Configs that are stopped after TTGIR, held against Triton's full compiles."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

import profiler
from autotune import Space, autotune, mode
from autotune.backends.triton import stages
from autotune.backends.triton.needs import needs_of_binary
from autotune.backends.triton.stages import StagedCompile
from autotune.core.faults import Skipped
from tests.support import InOrder, statuses

pytestmark = pytest.mark.standin
TARGETS = {
    "A100": GPUTarget("cuda", 80, 32),
    "H100": GPUTarget("cuda", 90, 32),
    "B200": GPUTarget("cuda", 100, 32),
    "MI300": GPUTarget("hip", "gfx942", 64),
    "RDNA3": GPUTarget("hip", "gfx1100", 32),
}


def product(a, b, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        left = tl.load(a + step * M * K + rows * K + depth[None, :])
        total = tl.dot(left, tl.load(b + step * K * N + depth[:, None] * N + columns), total)
    tl.store(c + rows * N + columns, total)


def fill(x, BLOCK: tl.constexpr, UNUSED: tl.constexpr = 0):
    tl.static_assert(BLOCK != 8)
    tl.store(x + tl.arange(0, BLOCK), 1.0)


@pytest.fixture(autouse=True)
def lowered(tmp_path, monkeypatch, cuda):
    """An empty Triton cache, and the number of warps of each config that gets as far as LLVM."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    compiler, seen = triton.backends.backends["nvidia"].compiler, []
    make = compiler.make_llir
    monkeypatch.setattr(compiler, "make_llir", lambda *args: seen.append(args[3].num_warps) or make(*args))
    return seen


def compiler_of(target, m, n, k, **options):
    signature = dict.fromkeys("abc", "*fp16") | {"steps": "i32"} | dict.fromkeys("MNK", "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source = ASTSource(triton.jit(product), signature, {"M": m, "N": n, "K": k}, aligned)
    return lambda: triton.compile(source, target, options)


def files_of(kernel):
    return {name: Path(path).read_bytes() for name, path in kernel.metadata_group.items()}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_config_is_stopped_by_exactly_what_its_binary_needs_and_else_gets_tritons_own_files(target, monkeypatch):
    compile = compiler_of(target, 64, 32, 32, num_stages=2)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TRITON_CACHE_DIR", str(triton.knobs.cache.dir) + "-full")
        full = compile()
    with pytest.raises(OutOfResources) as stopped, monkeypatch.context() as patch:
        patch.setattr(stages, "needs_of_binary", lambda kernel: pytest.fail("it was compiled in full"))
        StagedCompile(target, full.metadata.shared - 1, {}).run(compile)
    assert (stopped.value.required, stopped.value.name) == (full.metadata.shared, "shared memory")
    fitting = StagedCompile(target, full.metadata.shared, {}).run(compile)
    assert fitting.hash == full.hash and files_of(fitting) == files_of(full)
    (early,) = Path(triton.knobs.cache.dir).rglob("autotune-needs.json")
    assert json.loads(early.read_text()) == vars(needs_of_binary(full))


def test_a_config_that_fits_with_room_to_spare_is_not_examined(monkeypatch, lowered):
    monkeypatch.setattr(stages, "needs_of", lambda *args: pytest.fail("the passes were run"))
    StagedCompile(TARGETS["H100"], 227 << 10, {}, True).run(compiler_of(TARGETS["H100"], 64, 32, 32, num_stages=2))
    assert lowered == [4]


@pytest.mark.skipif(stages.VERSION == (3, 6), reason="it fails on such a tile before TTGIR")
def test_too_much_tensor_memory_stops_a_config(lowered):
    with pytest.raises(OutOfResources, match="tensor memory"):
        StagedCompile(TARGETS["B200"], 1 << 30, {}).run(compiler_of(TARGETS["B200"], 256, 512, 16, num_warps=8))
    assert lowered == []


def test_too_many_threads_stop_a_config(lowered):
    with pytest.raises(OutOfResources, match="threads"):
        StagedCompile(TARGETS["H100"], 1 << 30, {}).run(compiler_of(TARGETS["H100"], 16, 16, 16, num_warps=64))
    assert lowered == []


@pytest.mark.parametrize(
    ("name", "m", "n", "warps", "message"),
    [
        ("A100", 128, 128, 2, "256 registers a thread, of 255"),
        ("H100", 256, 128, 4, "256 registers a thread, of 255"),
        ("H100", 256, 256, 16, "128 registers a thread, of 128"),
        ("MI300", 256, 256, 2, "512 registers a thread, of 512"),
        ("RDNA3", 128, 128, 2, "256 registers a thread, of 256"),
        ("H100", 128, 128, 4, None),
        ("MI300", 256, 256, 4, None),
        ("B200", 256, 128, 4, None),  # Its accumulators are in tensor memory.
    ],
)
def test_a_certain_spill_is_read_from_the_ir(name, m, n, warps, message, monkeypatch):
    class Lowered(Exception):
        pass

    def refuse(*args):
        raise Lowered

    for backend in triton.backends.backends.values():
        monkeypatch.setattr(backend.compiler, "make_llir", refuse)
    with pytest.raises(Skipped if message else Lowered, match=message):
        StagedCompile(TARGETS[name], 1 << 30, {}, True).run(compiler_of(TARGETS[name], m, n, 16, num_warps=warps))


@pytest.mark.parametrize("target", [TARGETS["H100"], TARGETS["MI300"]], ids=["H100", "MI300"])
def test_a_twin_gets_the_files_that_triton_would_have_made(target, monkeypatch):
    source = ASTSource(
        triton.jit(fill), {"x": "*fp32", "BLOCK": "constexpr", "UNUSED": "constexpr"}, {"BLOCK": 64, "UNUSED": 0}
    )
    first, second = (lambda stages=stages: triton.compile(source, target, {"num_stages": stages}) for stages in (1, 4))
    twins = {}
    StagedCompile(target, 1 << 30, twins).run(first)
    with monkeypatch.context() as patch:
        for backend in triton.backends.backends.values():
            patch.setattr(backend.compiler, "make_llir", lambda *args: pytest.fail("it was compiled again"))
        twin = StagedCompile(target, 1 << 30, twins).run(second)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton.knobs.cache.dir) + "-full")
    assert files_of(twin) == files_of(second())


def test_configs_with_the_same_ttgir_and_options_are_compiled_once(lowered):
    space = Space(BLOCK=[64], UNUSED=[0, 1], num_stages=[1, 2], num_warps=[1, 2], maxnreg=[None, 64])
    kernel = autotune(space, do_bench=InOrder(), check=False, workers=4)(triton.jit(fill))
    kernel[(1,)](torch.zeros(64))
    assert sorted(lowered) == [1, 1, 2, 2] and {trial.status for trial in kernel.report.trials} == {"ok"}


SMALL = {"M": 16, "N": 16, "K": 16, "num_warps": 1}
TOO_LARGE = {"M": 64, "N": 64, "K": 256, "num_warps": 4, "num_stages": 5}
SPILLING = {"M": 128, "N": 64, "K": 16, "num_warps": 1, "num_stages": 1}


def tuned(configs, **options):
    kernel = autotune(configs, key=[], do_bench=InOrder(), check=False, **options)(triton.jit(product))
    kernel[(1,)](*torch.zeros(3, 64, dtype=torch.half), 2)
    return kernel


@pytest.mark.parametrize("options", [{}, {"isolate": True}])
def test_only_what_can_win_is_compiled_and_each_trial_says_what_it_needs(lowered, options):
    kernel = tuned([SPILLING, TOO_LARGE, SMALL], **options)
    with mode("strict"):
        assert tuned([SPILLING, TOO_LARGE, SMALL]).report.trials == kernel.report.trials
    spilling, large, small = kernel.report.trials
    assert (spilling.status, large.status, small.status) == ("skipped", "error", "ok") and len(lowered) <= 1
    assert "would spill" in spilling.message and large.message.startswith("OutOfResources: out of resource: shared")
    assert (large.shared_bytes > 227 << 10, large.registers, small.registers > 0, small.spills) == (True, None, True, 0)
    assert all(trial.compile_s > 0 for trial in kernel.report.trials)
    assert "registers  spills  shared_bytes  compile_s" in str(kernel.report)


def test_a_spilling_config_is_compiled_if_nothing_else_works_or_all_are_asked_for():
    (spilling, _) = tuned([SPILLING, TOO_LARGE], cache_results=False).report.trials
    assert spilling.status == "ok" and spilling.spills > 0
    assert statuses(tuned([SMALL, SPILLING]).report, "M") == {16: "ok", 128: "skipped"}
    report = tuned([SMALL, SPILLING], strategy="exhaustive").report
    assert statuses(report, "M") == {16: "ok", 128: "ok"} and "winner spills" in str(report)


def test_a_release_that_is_not_known_is_compiled_in_full(lowered, monkeypatch):
    monkeypatch.setattr(stages, "VERSION", (3, 10))
    assert statuses(tuned([SMALL, TOO_LARGE]).report, "M") == {16: "ok", 64: "error"} and sorted(lowered) == [1, 4]


def test_inspect_opens_any_config_even_one_that_cannot_fit():
    kernel = tuned([SMALL, TOO_LARGE])
    facts = profiler.inspect(kernel, config=TOO_LARGE, validate=True)
    assert facts["shared_memory"] == kernel.report.trials[1].shared_bytes and "shared memory" in facts["problems"][0]
    assert profiler.inspect(kernel, config=kernel.report.best)["ir"] == profiler.inspect(kernel)["ir"]
    with pytest.raises(ValueError, match="call it once"):
        profiler.inspect(autotune([SMALL])(triton.jit(product)), config=SMALL)


def test_warmup_goes_on_past_a_config_that_fails():
    kernel = autotune([{"BLOCK": 8}, {"BLOCK": 16}])(triton.jit(fill))
    assert len(kernel.warmup(torch.float32, grid=(1,))) == 1
    kernel.configs = [{"BLOCK": 8}]
    with pytest.raises(triton.CompilationError):
        kernel.warmup(torch.float32, grid=(1,))
