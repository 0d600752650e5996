"""The caller's data ends as if the winner had run once."""

import dataclasses
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import TuningError, autotune
from profiler.offload import Offloader
from tests.support import blocks


def tuned(fn, **options):
    return autotune(blocks(1, 2, 3), **{"cache_results": False, **options})(fn)


@pytest.mark.parametrize("options", [{}, {"check": False}, {"reference": lambda x: x * 2}, {"iters": 3}])
@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda n: np.ones(n)[::-1], lambda n: torch.ones(n) * 1j])
def test_an_in_place_kernel_runs_once(make, options):
    def double(x, BLOCK):
        x *= 2

    x = make(4)
    tuned(double, **options)(x)
    assert (x == make(4) * 2).all()


def test_tensors_inside_containers_are_restored():
    def bump(data, BLOCK):
        for tensor in data["pair"][0], data["pair"][1][0], data["array"]:
            tensor += 1

    data = {"pair": (torch.zeros(1), [torch.zeros(2)]), "array": np.zeros(1), "other": "text"}
    tuned(bump)(data)
    assert [data["pair"][0].sum(), data["pair"][1][0].sum(), data["array"].sum()] == [1, 2, 1]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(1, 3), st.integers(1, 4)), min_size=2, max_size=2), st.booleans()
)
def test_overlapping_strided_views_end_as_after_one_run(views, check):
    def kernel(a, b, BLOCK):
        a.mul_(2)
        b.add_(a.sum())

    def run(fn):
        storage = torch.arange(1.0, 25)
        fn(*(storage.as_strided((size,), (stride,), offset) for offset, stride, size in views))
        return storage.tolist()

    assert run(tuned(kernel, check=check, iters=2, warmup_iters=0)) == run(lambda a, b: kernel(a, b, 1))


def test_a_config_that_writes_past_its_view_does_no_damage():
    def fill(out, BLOCK):
        out.as_strided((8 if BLOCK == 1 else 4,), (1,)).fill_(1 if BLOCK > 1 else 9)

    storage = torch.zeros(12)
    tuned(fill, reference=lambda out: torch.ones(4))(storage[2:6])
    assert storage.tolist() == [0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0]


def test_what_others_write_beside_a_view_meanwhile_is_kept():
    storage = torch.zeros(8)

    def do_bench(call, quantiles):
        storage[6] += 1
        return 1.0

    tuned(lambda out, BLOCK: out.add_(1), do_bench=do_bench)(storage[:2])
    assert storage.tolist() == [1, 1, 0, 0, 0, 0, 3, 0]


def test_the_rng_moves_as_for_one_run():
    def noise(x, BLOCK):
        return x + torch.rand(4)

    def run(fn):
        torch.manual_seed(0)
        return fn(torch.zeros(4)).tolist(), torch.rand(1).item()

    assert run(tuned(noise, reference=lambda x: x + torch.rand(4))) == run(lambda x: noise(x, 1))


def test_autograd_sees_one_run():
    def kernel(x, scratch, BLOCK):
        scratch.add_(1)
        return x.mul_(3)

    leaf, scratch = torch.ones(2, requires_grad=True), torch.zeros(1)
    x = leaf * 2
    tuned(kernel)(x, scratch).sum().backward()
    assert (leaf.grad.tolist(), x._version, scratch._version) == ([6, 6], 1, 1)


def test_tuning_does_not_invalidate_a_tensor_saved_for_backward():
    leaf = torch.ones(2, requires_grad=True)
    saved = leaf.exp()
    tuned(lambda x, BLOCK: x.mul_(2), reference=lambda x: x.mul_(2)).tune(saved)
    saved.sum().backward()
    assert torch.equal(leaf.grad, torch.ones(2).exp())


@pytest.mark.parametrize("inside", [True, False])
def test_inference_tensors_work_inside_and_outside_inference_mode(inside):
    with torch.inference_mode():
        x = torch.ones(2)
    out = torch.full((2,), 5.0)
    with torch.inference_mode(inside):
        tuned(lambda x, out, BLOCK: out.copy_(x), reference=lambda x: x)(x, out)
    assert (out.tolist(), x.is_inference(), out.is_inference()) == ([1, 1], True, False)


def test_read_only_memory_is_never_written(tmp_path):
    np.arange(4.0).tofile(tmp_path / "weights")
    mapped = np.memmap(tmp_path / "weights", mode="r", dtype=float)
    assert tuned(lambda x, BLOCK: x * 2, reference=lambda x: x + x)(mapped).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("after", [0, 2, 8])
def test_data_is_restored_when_tuning_raises(error, after):
    runs = []

    def kernel(x, BLOCK):
        x += 1
        runs.append(BLOCK)
        if len(runs) > after:
            raise error

    x = torch.zeros(2)
    with pytest.raises((KeyboardInterrupt, TuningError)):
        tuned(kernel)(x)
    assert (x.tolist(), x._version) == ([0, 0], 0)


@pytest.mark.parametrize("options", [{}, {"reference": lambda x: x + 1}])
def test_nothing_is_kept_alive_afterwards(options, monkeypatch):
    copies, clone = [], Offloader.clone

    def tracked(offloader, tensor):
        copy = clone(offloader, tensor)
        copies.append(weakref.ref(copy))
        return copy

    def kernel(x, out, BLOCK):
        out.copy_(x + 1 / (BLOCK != 2))

    monkeypatch.setattr(Offloader, "clone", tracked)
    kernel, x, out = tuned(kernel, **options), torch.ones(4), torch.ones(4)
    references = [weakref.ref(value) for value in (x, out, x.untyped_storage(), out.untyped_storage())]
    gc.disable()
    try:
        kernel(x, out)
        del x, out
        assert copies and not any(reference() is not None for reference in [*references, *copies])
    finally:
        gc.enable()


def test_every_timed_run_starts_from_the_callers_values():
    seen = set()

    def kernel(counter, lengths, out, BLOCK):
        seen.add((counter.item(), *lengths.tolist()))
        counter += 1
        out[lengths] = 1.0

    tuned(kernel, outputs=["out"])(torch.zeros(1, dtype=torch.int32), torch.tensor([2, 3]), torch.zeros(4))
    assert seen == {(0, 2, 3)}


def test_reset_to_zero_applies_to_trials_only():
    seen = []

    def accumulate(out, BLOCK):
        seen.append(out.item())
        out += 2

    kernel, out = tuned(accumulate, reset_to_zero=["out"], reference=lambda out: out + 2), torch.full((1,), 5.0)
    kernel(out)
    assert (set(seen[:-1]), seen[-1], out.item()) == ({0}, 5, 7)


def test_tritons_hooks_surround_every_trial_run():
    events = []

    def kernel(x, BLOCK):
        events.append("run")
        assert BLOCK != 1

    def pre_hook(arguments, reset_only=False):
        events.append("reset" if reset_only else "pre")
        arguments["x"].zero_()

    def post_hook(arguments, exception):
        events.append(f"post {arguments['BLOCK']} {type(exception).__name__}")

    x = torch.ones(1)
    tuned(kernel, pre_hook=pre_hook, post_hook=post_hook, check=False, iters=1, warmup_iters=0)(x)
    outcomes = "1 AssertionError", "2 NoneType", "3 NoneType", "2 NoneType", "3 NoneType"
    assert events == [step for outcome in outcomes for step in ("pre", "run", f"post {outcome}")] + ["reset", "run"]
    assert x.item() == 1


def test_a_write_far_outside_the_view_happens_once():
    storage = torch.zeros(8, 1 << 20)
    tuned(lambda layer, BLOCK: layer.as_strided((1,), (1,), 7 << 20).add_(1), check=False)(storage[0])
    assert storage[7, 0] == 1


@pytest.mark.parametrize("dimension", [0, 1])
def test_threads_that_tune_on_parts_of_one_tensor_keep_each_others_results(dimension):
    def bump(part, BLOCK):
        part += 1
        time.sleep(0.001)

    kernel, whole = tuned(bump, reference=lambda part: part + 1, iters=3, warmup_iters=0), torch.zeros(6, 6)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(kernel, whole.split([1, 2, 3], dimension)))
    assert whole.unique().tolist() == [1]


def test_generators_and_dataclasses_among_the_arguments_are_restored():
    state = dataclasses.make_dataclass("State", ["total"])(torch.zeros(2))
    kernel = tuned(lambda state, generator, BLOCK: state.total.add_(torch.rand(2, generator=generator)))
    kernel(state, torch.Generator().manual_seed(1))
    assert torch.equal(state.total, torch.rand(2, generator=torch.Generator().manual_seed(1)))
