"""Tuning on a GPU that has room for a plain call and little more."""

import ctypes
import threading

import pytest
import torch
import triton
import triton.language as tl
import triton.testing

import profiler
from autotune import Space, autotune
from profiler.device import Gpu
from profiler.snapshot import Snapshot
from tests.support import InOrder, blocks, statuses

pytestmark = pytest.mark.gpu

FLOATS_PER_MIB = 1 << 18
WRONG, IDLE = 128, 256  # Under InOrder these two configs are the fastest.
SIZES = 16, 32, 64, WRONG
CHECKS = {
    "consensus": {},
    "reference": {"reference": lambda x, out: torch.cat([out[: len(x)] + x, out[len(x) :]])},
    "manual": {"manual_check": lambda result, ref, x: bool((result[: len(x)] == 1 + x).all() & (result >= 1).all())},
}


@triton.jit
def add_kernel(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(out + i) + tl.load(x + i) * (7 if BLOCK == 128 else 1))


def add_function(x, out, BLOCK):
    out[: len(x)].add_(x, alpha=7 if BLOCK == WRONG else 1)


def ones(mib):
    return torch.ones(mib * FLOATS_PER_MIB, device="cuda")


def ramp():
    return torch.arange(256.0, device="cuda")


def the_one_warning(logged, words):
    [line] = [line for line in logged() if words in line]
    return line


def add_when_full(leave_free, kind, check, out_mib, free_mib, sizes=SIZES):
    x, out = ramp(), ones(out_mib)
    kernel = autotune(blocks(*sizes), [], do_bench=InOrder(), **CHECKS[check])(kind)
    leave_free(free_mib)
    (kernel if kind is add_function else kernel[lambda meta: (256 // meta["BLOCK"],)])(x, out)
    assert statuses(kernel.report) == {size: "wrong" if size == WRONG else "ok" for size in sizes}
    assert kernel.report.checked == check
    assert torch.equal(out[:256].cpu(), x.cpu() + 1) and (out[256:].cpu() == 1).all()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("kind", [add_kernel, add_function], ids=["triton", "function"])
def test_with_4_mib_free_a_wrong_config_loses_and_data_is_changed_once(leave_free, logged, kind, check):
    add_when_full(leave_free, kind, check, out_mib=12, free_mib=4)
    the_one_warning(logged, "kept in host memory")


def test_copies_move_under_inference_mode_and_a_default_device(leave_free):
    with torch.inference_mode(), torch.device("cuda"):
        add_when_full(leave_free, add_function, "reference", out_mib=12, free_mib=20)


def test_on_the_host_a_check_that_cannot_fail_still_says_so(leave_free, logged):
    kernel = autotune(Space(BLOCK=[1, 2]), reference=lambda x: x * 2, do_bench=InOrder())(lambda x, BLOCK: x.mul_(2))
    x = ones(12).zero_()
    leave_free(4)
    kernel(x)
    assert kernel.report.checked == "none"
    the_one_warning(logged, "a kernel that did nothing")


@pytest.mark.parametrize("free_mib", [20, 120])
def test_a_256_mib_output_is_restored_and_voted_on(leave_free, free_mib):
    add_when_full(leave_free, add_kernel, "consensus", out_mib=256, free_mib=free_mib, sizes=(16, 32))


def test_copies_of_read_only_arguments_give_their_room_to_the_function(leave_free, logged):
    @autotune(Space(BLOCK=[16, 32, WRONG]), do_bench=InOrder())
    def head(a, b, BLOCK):
        workspace = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        return a[:8] + b[:8] * (7 if BLOCK == WRONG else 1) + workspace[:8].zero_()

    a, b = ones(160), ones(160)
    leave_free(350)
    assert head(a, b).tolist() == [2] * 8
    assert (head.report.best, head.report.checked) == ({"BLOCK": 32}, "consensus")
    the_one_warning(logged, "kept in host memory")


@pytest.mark.parametrize("free_mib", [16, 28, 64])  # Memory runs out at another step each time.
@pytest.mark.parametrize("check", ["consensus", "reference", "manual"])
def test_a_new_result_is_checked_wherever_memory_runs_out(leave_free, check, free_mib):
    options = {} if check == "consensus" else {"reference": lambda x: x + 1}
    if check == "manual":  # This refuses tensors on two devices.
        options["manual_check"] = lambda out, ref: torch.testing.assert_close(out, ref)
    kernel = autotune(Space(BLOCK=SIZES), do_bench=InOrder(), **options)(
        lambda x, BLOCK: x + (7 if BLOCK == WRONG else 1)
    )
    x = ones(12)
    leave_free(free_mib)
    assert (kernel(x).cpu() == 2).all()
    assert statuses(kernel.report) == {16: "ok", 32: "ok", 64: "ok", WRONG: "wrong"}
    assert kernel.report.checked == check


@pytest.mark.parametrize("options", [{}, {"reference": lambda out: torch.full_like(out, 3)}], ids=["vote", "reference"])
def test_an_output_with_gaps_is_still_poisoned(leave_free, options):
    @autotune(Space(BLOCK=[16, 32, 64, IDLE]), outputs=["out"], do_bench=InOrder(), **options)
    def fill(out, BLOCK):
        if BLOCK != IDLE:
            out[1:].fill_(3)

    whole = ones(24).fill_(3).view(-1, 4)
    whole[:, 2:] = 5
    leave_free(4)
    fill(whole[:, :2])
    assert statuses(fill.report) == {16: "ok", 32: "ok", 64: "ok", IDLE: "wrong"}
    assert (whole.cpu() == torch.tensor([3, 3, 5, 5])).all()


@pytest.mark.parametrize("manual", [None, lambda out, ref: profiler.assert_close(out, ref)], ids=["default", "manual"])
def test_checks_on_the_host_allow_for_tf32_as_on_the_gpu(leave_free, manual):
    @autotune(Space(BLOCK=[1, 2]), reference=lambda x: x * 2, manual_check=manual, do_bench=InOrder())
    def double(x, BLOCK):
        x *= 2.002

    x = ones(12)
    leave_free(4)
    double(x)
    assert statuses(double.report) == {1: "ok", 2: "ok"}


@pytest.mark.parametrize(
    "options",
    [{"reference": lambda x: x + ones(12)}, {"manual_check": lambda out, ref: torch.equal(out, ones(12).add_(1))}],
    ids=["reference", "manual_check"],
)
def test_a_check_that_fits_nowhere_is_given_up_and_not_reported_as_done(leave_free, logged, options):
    kernel = autotune(Space(BLOCK=[1, 2]), do_bench=InOrder(), **options)(lambda x, BLOCK: x.add_(1))
    x = ones(12)
    leave_free(4)
    kernel(x)
    assert {kernel.report.checked, *(trial.checked for trial in kernel.report.trials)} == {"none"}
    assert "no room" in the_one_warning(logged, "unchecked")
    assert (x.cpu() == 2).all()


def test_a_bug_in_a_check_is_raised_and_the_data_restored(leave_free):
    kernel = autotune(Space(BLOCK=[1, 2]), manual_check=lambda out, ref: 1 / 0)(lambda x, BLOCK: x.add_(1))
    x = ones(12)
    leave_free(4)
    with pytest.raises(ZeroDivisionError):
        kernel(x)
    assert (x.cpu() == 1).all()


@pytest.mark.parametrize(
    "timer",
    [{}, {"iters": 2}, {"use_cuda_graph": True, "iters": 2}, {"do_bench": triton.testing.do_bench}],
    ids=["race", "iters", "graph", "do_bench"],
)
def test_a_timer_without_room_is_replaced_by_plain_events(leave_free, logged, monkeypatch, timer):
    if "use_cuda_graph" not in timer:  # A graph is given up even where the flush buffer fits.
        monkeypatch.setattr(Gpu, "flush_bytes", 100 << 20)
    kernel = autotune(Space(BLOCK=[1, 2]), check=False, **timer)(lambda x, BLOCK: x[:8].add_(1))
    x = ones(12)
    leave_free(6)
    kernel(x)
    assert statuses(kernel.report) == {1: "ok", 2: "ok"}
    assert x[:8].tolist() == [2] * 8
    the_one_warning(logged, "no cache flush")


def test_a_config_that_is_too_large_by_itself_costs_the_others_nothing(logged):
    places = set()

    def check(out, ref):
        places.add(out.device.type)
        return torch.equal(out, ref)

    @autotune(Space(BYTES=[1, 1 << 45, 2]), reference=lambda x: x + 1, manual_check=check)
    def add_one(x, BYTES):
        torch.empty(BYTES, dtype=torch.uint8, device="cuda")
        x += 1

    add_one(ramp())
    assert statuses(add_one.report, "BYTES") == {1: "ok", 1 << 45: "error", 2: "ok"}
    assert (places, logged()) == ({"cuda"}, [])


def test_a_factory_builds_again_once_the_copies_have_moved(leave_free):
    copied = threading.Event()

    @autotune(Space(MIB=[1, 24]), factory=True, check=False, do_bench=InOrder())
    def factory(MIB):
        assert MIB == 1 or copied.wait(60)
        torch.empty(MIB << 20, dtype=torch.uint8, device="cuda")
        return lambda x: copied.set()

    x = ones(24)
    leave_free(32)
    factory()(x)
    assert statuses(factory.report, "MIB") == {1: "ok", 24: "ok"}


@pytest.mark.parametrize("on_host", [False, True])
def test_restoring_needs_no_device_memory(leave_free, on_host):
    x, snapshot = ones(32), Snapshot()
    snapshot.save(x)
    snapshot.offloader.move(on_host=on_host)
    x[-1] = 2
    leave_free(0)
    assert snapshot.changed(x)
    snapshot.close()
    assert (x.cpu() == 1).all()


def test_bench_says_when_it_cannot_flush(leave_free, monkeypatch):
    monkeypatch.setattr(Gpu, "flush_bytes", 100 << 20)
    x = ramp()
    leave_free(4)
    with pytest.warns(UserWarning, match="not flushed"):
        assert len(profiler.bench(x.neg_, warmup_iters=0, iters=3).samples) == 3


@pytest.mark.emulated_gpu(reason="it limits the memory of the worker's process")
def test_an_isolated_worker_moves_its_copies_too(python):
    source = """
        import torch
        from autotune import Space, autotune

        @autotune(Space(BLOCK=[1, 2, 3]), reference=lambda x: x[:8] + 1, isolate=True, iters=1, warmup_iters=0)
        def head(x, BLOCK):
            torch.empty(48 << 20, dtype=torch.uint8, device="cuda")
            return x[:8] + (7 if BLOCK == 3 else 1)

        head(torch.ones(10 << 20, device="cuda"))
        print(*(trial.status for trial in head.report.trials), head.report.checked)
    """
    output = python(source, EMULATED_CUDA_MEMORY_MIB="120")
    assert "ok ok wrong reference" in output and "kept in host memory" in output


@triton.jit
def centre_rows(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + i, i < n, 0.0)
    tl.store(out + i, row - tl.sum(row) / n, i < n)


@pytest.mark.skipif(bool(torch.version.hip), reason="only NVIDIA's driver keeps the stack")
def test_the_stack_that_a_spilling_loser_grew_is_given_back():
    def stack_bytes():
        ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(size := ctypes.c_size_t()), 0)
        return size.value

    def in_order(call, quantiles):
        seen.append(stack_bytes())
        return len(seen)

    x, seen = torch.randn(100, device="cuda"), []
    before, configs = stack_bytes(), [triton.Config({"BLOCK": size}, num_warps=1) for size in (128, 16384)]
    kernel = autotune(configs, ["n"], do_bench=in_order, strategy="exhaustive")(centre_rows)
    kernel[(1,)](x, torch.empty_like(x), 100)
    assert kernel.report.best["BLOCK"] == 128 and seen[-1] > before == stack_bytes()
