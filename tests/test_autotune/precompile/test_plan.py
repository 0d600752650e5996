"""The plan for a recording holds every binary that Triton would want in serving. Nothing is compiled for it."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import autotune, mode
from autotune.backends.triton import fast_launch
from autotune.cli import main
from autotune.precompile import command
from autotune.precompile.plan import KernelPlan, TooMany
from autotune.runners.compile_pool import CompilePool
from autotune.tuning.policy import Policy
from profiler.device import triton_device
from tests.support import InOrder, blocks
from tests.test_autotune.recording.conftest import recorded  # noqa: F401

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("cuda")]


def rows(x, m, n, stride, BLOCK: tl.constexpr, WIDTH: tl.constexpr = 1, EVEN: tl.constexpr = False):
    tl.store(x + tl.program_id(0) * stride + tl.arange(0, BLOCK), 1.0)


def matrix(m, n):
    return torch.zeros(m, n), m, n, n


def kernel_of(configs=(16,), key=(), jit=None, **options):
    return autotune(blocks(*configs), list(key), check=False, **options)(jit or triton.jit(rows))


@pytest.fixture
def planned(recorded):  # noqa: F811
    def plan(kernel, room=5000):
        recording = recorded.read()
        (made := KernelPlan(recording, recording.signatures[0].kernel, kernel, room)).add(recording.calls())
        assert not made.problems
        return made

    return plan


def needed(kernel, *args, block=16, **kwargs):
    request = kernel.request((1,), args, kwargs, Policy("cached"))
    config = next(config for config in request.allowed if config["BLOCK"] == block)
    return request.spec.backend.specialisation(config, request.call)


@pytest.mark.parametrize("is_known_release", [True, False])
def test_sizes_that_varied_together_take_three_specialisations(planned, monkeypatch, is_known_release):
    kernel = kernel_of()
    for n in 64, 128:
        kernel[(1,)](*matrix(16, n))
    monkeypatch.setattr(fast_launch, "supports", lambda jit: is_known_release)
    assert planned(kernel).jobs.keys() == {needed(kernel, *matrix(16, n)) for n in (1, 100, 112)}


def test_sizes_that_varied_apart_are_combined_unless_they_are_not_specialised(planned):
    kernel = kernel_of(jit=triton.jit(rows, do_not_specialize=["stride"]))
    for m, n in (16, 64), (32, 64), (32, 128):
        kernel[(1,)](*matrix(m, n))
    assert planned(kernel).jobs.keys() == {needed(kernel, *matrix(m, n)) for m in (1, 3, 16) for n in (1, 3, 16)}
    with pytest.raises(TooMany):
        planned(kernel, room=8)


@pytest.mark.parametrize("arguments", [lambda n: matrix(16, n), lambda n: (torch.zeros(n, 64), 64, n, 64)])
def test_one_call_stands_for_its_bucket_whether_or_not_equal_numbers_follow(planned, arguments):
    kernel = kernel_of(key=["n"], buckets={"n": "pow2"})
    kernel[(1,)](*arguments(64))
    wanted = {needed(kernel, *arguments(n)) for n in range(33, 65)}
    assert wanted <= planned(kernel).jobs.keys()


def test_heuristics_and_the_callers_constexprs_follow_the_size(planned):
    even = triton.heuristics({"EVEN": lambda meta: meta["n"] % 64 == 0 and meta["x"].shape[0] > 1})
    kernel = kernel_of(jit=even(triton.jit(rows)))
    for n in 20, 200:
        kernel[(1,)](*matrix(2, n), WIDTH=triton.next_power_of_2(n))
    wanted = {needed(kernel, *matrix(2, n), WIDTH=triton.next_power_of_2(n)) for n in range(1, 257)}
    assert planned(kernel).jobs.keys() == wanted and len(wanted) > 12


def test_a_pointer_that_was_once_unaligned_may_be_so_at_any_size(planned):
    kernel, x = kernel_of(), torch.zeros(200)
    for start, n in (0, 16), (1, 32):
        kernel[(1,)](x[start:], 16, n, 16)
    assert planned(kernel).jobs.keys() == {needed(kernel, x[at:], 16, n, 16) for at in (0, 1) for n in (1, 2, 16)}


def test_a_descriptor_gets_its_block_from_the_configs_hook_and_a_dtype_is_kept(planned):
    def load(source, sizes, KIND: tl.constexpr, BLOCK: tl.constexpr):
        source.load([0])

    def hook(meta):
        meta["source"].block_shape = [meta["BLOCK"]]

    def arguments(n):
        return TensorDescriptor.from_tensor(torch.zeros(n), [8]), (n, 16), tl.float16

    kernel = autotune([triton.Config({"BLOCK": 16}, pre_hook=hook)], [])(triton.jit(load))
    for n in 64, 128:
        kernel[(1,)](*arguments(n))
    assert planned(kernel).jobs.keys() == {needed(kernel, *arguments(n)) for n in (1, 2, 16)}


def test_a_call_that_has_no_sample_is_made_from_its_layout(planned):
    def store(table, n, value, KIND: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(tl.load(table).to(tl.pointer_type(KIND)), value)

    x = torch.zeros(8)
    kernel, arguments = kernel_of(jit=triton.jit(store)), (torch.tensor([x.data_ptr()]), 5, float("inf"), tl.float32)
    kernel[(1,)](*arguments)
    assert list(planned(kernel).jobs) == [needed(kernel, *arguments)]


def test_past_a_default_that_does_not_build_the_next_is_built_as_in_serving(planned):
    kernel = kernel_of((24, 32, 64))  # 24 is no power of two.
    with mode("off"):
        launched = kernel[(1,)](*matrix(16, 64))
    with CompilePool(triton_device(), 1) as pool:
        built = command._build([planned(kernel)], pool, result := command.Result())
    assert [each.hash for each in built] == [launched.hash] and not result.failures
    assert result.remarks[0].startswith("rows: 1 binary cannot be built")


def test_the_configs_are_those_that_could_be_predicted_and_the_default(planned, tmp_path, monkeypatch):
    def blocks_planned():
        return {job.config["BLOCK"] for job in planned(kernel).jobs.values()}

    kernel = kernel_of((16, 32, 64), ["n"], do_bench=InOrder())
    kernel[(1,)](*matrix(16, 64))
    assert blocks_planned() == {16, 64}
    kernel[(1,)](*matrix(16, 128))
    assert blocks_planned() == {16, 32, 64}
    assert main(["export", str(tmp_path / "tuned.csv"), "--max-configs", "1"]) == 0
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
    assert blocks_planned() == {16, 64}


def test_after_an_edit_the_stale_winner_is_built_since_it_is_the_fallback(planned):
    kernel_of((16, 32, 64), ["n"], do_bench=InOrder())[(1,)](*matrix(16, 64))
    edited = kernel_of((16, 32, 64), ["n"], jit=triton.jit(rows, do_not_specialize=["m"]))
    assert {job.config["BLOCK"] for job in planned(edited).jobs.values()} == {16, 64}
    with mode("cached"):
        edited[(1,)](*matrix(16, 64))
    assert edited.report.best["BLOCK"] == 64


@pytest.mark.parametrize("name", ["cached", "strict"])
def test_warmup_builds_only_what_would_be_launched(cuda, name):
    kernel = kernel_of((16, 32, 64), ["n"], do_bench=InOrder())
    winner = kernel[(1,)](*matrix(16, 64))
    with mode(name):
        for n in 64, 128:
            assert [each.hash for each in kernel.warmup(*matrix(16, n), grid=(1,))] == [winner.hash]
    assert len(kernel.warmup(*matrix(16, 64), grid=(1,))) == 3


def test_warmup_of_a_function_and_of_a_factory_builds_only_winners():
    function = autotune(blocks(1, 2, 3), check=False, do_bench=InOrder())(lambda n, BLOCK: BLOCK)
    factory = autotune(blocks(1, 2, 3), check=False, do_bench=InOrder(), factory=True)(lambda n, BLOCK: BLOCK.__mul__)
    assert function(8) == factory(8)(1) == 3
    with mode("strict"):
        assert [run(8) for run in function.warmup(8)] == [run(1) for run in factory.warmup(8)] == [3]
        assert len(factory.warmup(9)) == 3
