"""A warm call launches exactly what `jit_fn[grid](..., **best)` would."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton import knobs
from triton.runtime.jit import JITFunction

from autotune import Space, autotune
from autotune.backends.triton import fast_launch
from autotune.base import bounded
from tests.support import InOrder, blocks

pytestmark = pytest.mark.standin

OFFSET = tl.constexpr(0)
STORAGE = {dtype: torch.zeros(64, dtype=dtype) for dtype in (torch.float32, torch.float16)}
NAMES = "x", "n", "bias", "stride", "scale", "FLAG"


def probe(x, n, bias, stride, scale=2.0, FLAG: tl.constexpr = False, BLOCK: tl.constexpr = 1, EVEN: tl.constexpr = 0):
    i = tl.arange(0, BLOCK)
    value = scale + FLAG + EVEN + OFFSET
    if bias is not None:
        value += tl.load(bias)
    tl.store(x + i * stride, value, i < n)


def tuned(inner=lambda kernel: kernel, **options):
    jit = triton.jit(probe)
    return autotune(blocks(32, 64, **options), ["n"], buckets={"n": [16]}, do_bench=InOrder())(inner(jit)), inner(jit)


def tensor(dtype, offset):
    return STORAGE[dtype][offset:]


# Each call differs from this one in a way or two, which is what could fool a table, and keeps the binaries few.
USUAL = {"x": tensor(torch.float32, 0), "n": 32, "bias": None, "stride": 2, "scale": 2.0, "FLAG": False}
USUAL |= {"positional": 4, "grid": (3,), "device": 0, "stream": 0, "hook": None, "options": {}}
CHANGES = {
    "x": [
        tensor(torch.float32, 1),
        tensor(torch.float32, 4),
        tensor(torch.float16, 0),
        torch.nn.Parameter(torch.ones(1)),
    ],
    "n": [1, 33, 48],
    "bias": [tensor(torch.float32, 0)],
    "stride": [1, True, 3, 16, -16, 2**31, 2**63],
    "scale": [0.5, 2],
    "FLAG": [True],
    "positional": [0, 1, 6],
    "grid": [(2, 3), [1, 2, 3], lambda meta: (meta["n"], meta["BLOCK"], meta["stride"] % 7 + 1 + meta["FLAG"])],
    "device": [1],
    "stream": [77],
    "hook": ["launch_enter_hook", "launch_exit_hook"],
    "options": [{"enable_fp_fusion": False}, {"launch_cooperative_grid": True}],
}
BINARY_NEUTRAL = ("positional", "grid", "device", "stream", "hook")
change = lambda names: st.sampled_from([{}] + [{name: value} for name in names for value in CHANGES[name]])
calls = st.builds(lambda a, b, c: USUAL | a | b | c, change(CHANGES), change(BINARY_NEUTRAL), change(BINARY_NEUTRAL))


def observe(cuda, kernel, call, **config):
    names = [name for name in NAMES if name in NAMES[: max(4, call["positional"])] or call[name] is not USUAL[name]]
    args, kwargs = (
        [call[name] for name in names[: call["positional"]]],
        {n: call[n] for n in names[call["positional"] :]},
    )
    heard, before = [], sum(cuda.launches)
    hook = lambda metadata: heard.append(metadata.get())
    cuda.set_device(call["device"]), cuda.use_stream(call["stream"])
    with contextlib.ExitStack() as stack:
        if call["hook"]:
            getattr(knobs.runtime, call["hook"]).add(hook)
            stack.callback(getattr(knobs.runtime, call["hook"]).remove, hook)
        compiled = kernel[call["grid"]](*args, **kwargs, **call["options"], **config)
    return cuda.last, compiled, heard, sum(cuda.launches) - before


@pytest.mark.parametrize("variant", ["plain", "heuristics", "hook", "varied", "asks the backend", "unknown Triton"])
def test_warm_calls_launch_what_triton_would(cuda, variant, monkeypatch):
    if variant == "unknown Triton":
        monkeypatch.setattr(fast_launch, "VERSION", (4, 0))
    if variant == "varied":
        monkeypatch.setattr("autotune.frontend.dispatch._VARIED_AFTER", 0)
    if variant == "asks the backend":  # As AMD's is.
        monkeypatch.setattr(triton.backends.backends["nvidia"].compiler, "supports_native_tensor_specialization", False)
    even = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    ours, plain = tuned(even) if variant == "heuristics" else tuned(pre_hook=len if variant == "hook" else None)
    for dtype, n, bias in itertools.product(STORAGE, (1, 32), (None, USUAL["x"])):  # Tune every signature.
        observe(cuda, ours, USUAL | {"x": tensor(dtype, 0), "n": n, "bias": bias})

    @settings(max_examples=60)
    @given(st.lists(calls, min_size=1, max_size=6))
    def same_as_plain(sequence):
        for call in sequence * 3:
            assert observe(cuda, ours, call) == observe(cuda, plain, call, **ours.best_config.all_kwargs())

    same_as_plain()


def warm(inner=lambda kernel: kernel):
    ours, plain = tuned(inner)
    launch = lambda: ours[(1,)](USUAL["x"], 32, None, 2)
    launch(), launch()
    return launch, plain


@pytest.mark.parametrize("inner", [lambda kernel: kernel, triton.heuristics({"EVEN": lambda args: 1})])
def test_a_warm_call_does_not_go_through_tritons_run(cuda, inner):
    launch, _ = warm(inner)
    before, entered = cuda.launches[0], set()
    sys.setprofile(lambda frame, event, argument: entered.add(frame.f_code))
    try:
        launch()
    finally:
        sys.setprofile(None)
    assert cuda.launches[0] == before + 1
    assert launch.__code__ in entered and JITFunction.run.__code__ not in entered


def test_debug_mode_set_later_gets_its_own_binary(cuda, monkeypatch):
    launch, _ = warm()
    monkeypatch.setattr(knobs.runtime, "debug", True)
    assert launch().metadata.debug
    monkeypatch.undo()
    assert not launch().metadata.debug


def test_hooks_added_later_are_called(cuda, monkeypatch):
    (launch, jit), heard = warm(), []
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: heard.append("launch"))
    launch()
    monkeypatch.undo()
    jit.add_pre_run_hook(lambda *args, **kwargs: heard.append("pre-run"))
    launch()
    assert heard == ["launch", "pre-run"]


def test_a_changed_global_is_refused_as_triton_refuses_it(cuda, monkeypatch):
    launch, _ = warm()
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(1))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        launch()


def test_clearing_tritons_cache_is_honoured(cuda):
    launch, jit = warm()
    before = launch()
    jit.device_caches.clear()
    assert launch() is not before


def test_a_kernel_that_needs_scratch_memory_gets_it_from_the_allocator(cuda):
    @autotune(blocks(8, 16), [], do_bench=InOrder())
    @triton.jit
    def tiles(x, BLOCK: tl.constexpr):
        tl.make_tensor_descriptor(x, [16, 32], [32, 1], [BLOCK, 32]).store([0, 0], tl.zeros((BLOCK, 32), tl.float32))

    sizes = []
    triton.set_allocator(lambda size, alignment, stream: sizes.append(size) or torch.empty(size, dtype=torch.int8))
    for programs in 1, 1, 2:
        tiles[(programs,)](torch.ones(16, 32))
    assert sizes[-1] == 2 * sizes[-2] > 0


def test_tuples_are_specialised_item_by_item(cuda):
    @triton.jit
    def pair(items, BLOCK: tl.constexpr):
        tl.store(items[0] + tl.arange(0, BLOCK) * items[1], 0.0)

    ours = autotune(blocks(32, 64), [], do_bench=InOrder())(pair)
    for items in [(tensor(torch.float32, offset), stride) for offset in (0, 1) for stride in (1, 2)] * 2:
        ours[(1,)](items)
        launched = cuda.last
        pair[(1,)](items, BLOCK=64)
        assert launched == cuda.last


def test_an_argument_that_changes_on_every_call_neither_fills_the_table_nor_leaks(cuda):
    ours, _ = tuned()
    launch = lambda strides: [ours[(1,)](USUAL["x"], 32, None, stride) for stride in strides].clear()
    launch(range(2, 100))
    gc.collect()
    size, allocated = len(ours._dispatcher.table), sys.getallocatedblocks()
    launch(range(100, 20_000))
    assert len(ours._dispatcher.table) == size < 32
    assert sys.getallocatedblocks() - allocated < 1000


def test_a_lone_config_is_not_looked_up_again_for_each_key(cuda):
    ours = autotune(blocks(32), ["n"])(triton.jit(probe))
    for n in range(2, 200):
        ours[(1,)](USUAL["x"], n, None, 2)
    assert len(ours._dispatcher.table) < 32


def test_the_table_is_bounded(cuda, monkeypatch):
    monkeypatch.setattr(bounded, "LIMIT", 8)
    ours = autotune(Space(BLOCK=[32]).where(lambda n: n > 0))(triton.jit(probe))
    for n in range(2, 50):
        ours[(1,)](USUAL["x"], n, None, 2)
    assert (len(ours._dispatcher.table), cuda.launches[0]) == (8, 48)
