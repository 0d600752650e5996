import dataclasses
import enum
import functools
import gc
import importlib
import os
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import Space, TuningError, autotune
from autotune.runners.isolated import tensor_transfer
from tests.support import statuses

TWO = Space(BLOCK=[1, 2])


def seen_in_worker(look, *args, **options):
    """What `look(*args)` gives in a worker, as text."""

    @autotune(TWO, key=[], isolate=True, check=False, cache_results=False, iters=1, warmup_iters=0, **options)
    def kernel(*args, BLOCK):
        if BLOCK == 1:
            raise RuntimeError(repr(look(*args)))

    return kernel.tune(*args).trials[0].message.splitlines()[0].removeprefix("RuntimeError: ")


def layout(*arrays):
    addresses = [a.data_ptr() if torch.is_tensor(a) else a.ctypes.data for a in arrays]
    strides = [a.stride() if torch.is_tensor(a) else a.strides for a in arrays]
    return [a.tolist() for a in arrays], strides, addresses[0] % 1024, [at - addresses[0] for at in addresses]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 3), st.booleans()), min_size=1, max_size=3))
def test_views_keep_their_values_strides_alignment_and_overlap(cuts):
    base = torch.arange(32, dtype=torch.int16)
    views = [base[start::step].numpy()[::-1] if as_array else base[start::step] for start, step, as_array in cuts]
    assert seen_in_worker(layout, base, *views) == repr(layout(base, *views))


def test_every_sort_of_argument_arrives_as_it_is():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        scale: float

    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    arguments = (
        *(weight, weight * 2, torch.ones(2).to(torch.float8_e4m3fn), torch.ones(1).expand(2, 2), torch.empty(0, 3)),
        *(torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.cfloat).conj(), frozen, np.array(["a"]), np.zeros(0)),
        *({"a": [torch.ones(1)]}, Pair(torch.ones(1), 0.5), torch.float16, None),
    )

    def look(*arguments):
        plain = [a.detach() if torch.is_tensor(a) else vars(a) if isinstance(a, Pair) else a for a in arguments]
        facts = [(getattr(a, "requires_grad", None), type(a).__name__) for a in arguments]
        return " ".join(repr(plain).split()), facts, arguments[7].flags.writeable

    assert seen_in_worker(look, *arguments) == repr(look(*arguments))


def test_an_argument_larger_than_a_chunk_arrives_whole(monkeypatch):
    x = torch.arange(5_000_001, dtype=torch.int32)
    assert seen_in_worker(lambda x: bool((x == torch.arange(len(x))).all()), x) == "True"


def test_arguments_cross_once_for_all_configs_and_the_callers_are_written_once(monkeypatch):
    sent, send = [], tensor_transfer.send
    monkeypatch.setattr(tensor_transfer, "send", lambda channel, owners: sent.extend(owners) or send(channel, owners))

    @autotune(Space(BLOCK=list(range(6))), isolate=True, strategy="model", workers=1)
    def add_one(x, BLOCK):
        x += 1

    add_one(x := torch.zeros(8))
    assert (x.tolist(), len(sent), len(add_one.report.trials)) == ([1.0] * 8, 1, 6)


def test_torchs_modes_and_the_environment_go_along(monkeypatch, tmp_path):
    def look():
        modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        return *modes, torch.get_float32_matmul_precision(), os.environ.get("FLAVOUR"), os.getcwd()

    before = seen_in_worker(look)
    with monkeypatch.context() as patch, torch.autocast("cpu"), torch.inference_mode():
        patch.setenv("FLAVOUR", "lime")
        patch.chdir(tmp_path)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        try:
            assert seen_in_worker(look) == repr(look())
        finally:
            torch.set_default_dtype(torch.float32)
            torch.set_float32_matmul_precision("highest")
    assert seen_in_worker(look) == before == repr(look())


def test_closures_share_their_variables_and_caches_and_recursion_work():
    count = 0

    def bump():
        nonlocal count
        count += 1

    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert seen_in_worker(lambda: (bump(), count, factorial(4))) == "(None, 1, 24)"


def test_gradients_and_the_state_of_enums_and_cached_properties_arrive():
    class Shape(enum.Enum):
        WIDE = 2, 8

        def __init__(self, rows, columns):
            self.area = rows * columns

    class Holder:
        @functools.cached_property
        def answer(self):
            return 42

    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.full((1,), 5.0)
    look = lambda weight: (weight.grad.item(), Shape.WIDE.area, Holder().answer)
    assert seen_in_worker(look, weight) == "(5.0, 16, 42)"


def test_modules_are_seen_as_the_caller_has_them_however_the_code_reaches_them(tmp_path, monkeypatch):
    (tmp_path / "lender").mkdir()
    (tmp_path / "lender" / "conf.py").write_text("import enum\nclass Act(enum.Enum): RELU = 1\nSCALE = TABLE = 1\n")
    (tmp_path / "lender" / "locked.py").write_text("import threading\nLOCK = threading.Lock()\n")
    monkeypatch.syspath_prepend(tmp_path)
    conf, _ = importlib.import_module("lender.conf"), importlib.import_module("lender.locked")
    conf.TABLE = torch.tensor([7])

    def look(act, module):
        from lender.conf import Act

        return act is Act.RELU, module.SCALE, module.TABLE.item(), hasattr(module, "OTHER")

    def needs_an_import():
        from lender.locked import LOCK

        return LOCK.locked()

    try:
        for conf.SCALE in 3, 4:
            assert seen_in_worker(look, conf.Act.RELU, conf) == f"(True, {conf.SCALE}, 7, False)"
        assert seen_in_worker(needs_an_import) == "False"
    finally:
        for name in "lender", "lender.conf", "lender.locked":
            del sys.modules[name]


def test_an_operator_that_only_the_caller_has_is_refused_by_name():
    with torch.library._scoped_library("only_here", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        with pytest.raises(TuningError, match=r"torch\.ops\.only_here\.same is not registered"):
            seen_in_worker(lambda: torch.ops.only_here.same)


def test_no_argument_is_kept_alive_even_after_a_crash():
    @autotune(TWO, isolate=True)
    def kernel(x, BLOCK):
        if BLOCK == 1:
            os._exit(1)

    gc.disable()
    try:
        kernel(x := torch.ones(8))
        gone = weakref.ref(x)
        del x
        assert gone() is None
    finally:
        gc.enable()


def test_a_kernel_may_call_other_tuned_kernels():
    @autotune(TWO)
    def inner(x, BLOCK):
        return x + 1

    @autotune(TWO, factory=True)
    def scaler(scale, BLOCK):
        return lambda x: x * scale

    triple = scaler(3)
    assert seen_in_worker(lambda x: triple(inner(x)).tolist(), torch.ones(1)) == "[6.0]"


def test_warnings_from_the_worker_reach_the_callers_log(logged):
    @autotune(Space(BLOCK=[1, 2, 3]), isolate=True)
    def kernel(x, BLOCK):
        return x * (BLOCK > 1)

    kernel(torch.ones(8))
    assert statuses(kernel.report)[1] == "wrong" and "rejected the config BLOCK=1" in logged()[0]


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TuningError, match=r"the argument args cannot be sent to a worker: .*lock"):
        seen_in_worker(len, lock)
    with pytest.raises(TuningError, match=r"pre_hook cannot be sent to a worker: .*lock"):
        seen_in_worker(len, pre_hook=lambda arguments, reset_only=False: lock)


def test_a_table_of_pointers_is_refused_by_name_and_large_numbers_are_not():
    @autotune(TWO, isolate=True)
    def gather(sizes, table, BLOCK):
        pass

    x, sizes = torch.ones(1 << 16), torch.tensor([1 << 37, 1 << 62, 5])
    for table in torch.tensor([x.data_ptr(), 64, 64]), x.data_ptr():
        with pytest.raises(TuningError, match="the argument table holds addresses"):
            gather(sizes, table)
    assert statuses(gather.tune(sizes, 1 << 40)) == {1: "ok", 2: "ok"}


def test_an_argument_that_does_not_fit_twice_is_refused_by_name(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 42)
    huge = np.memmap(tmp_path / "sparse", np.uint8, "r+")

    @autotune(TWO, isolate=True)
    def kernel(small, huge, BLOCK):
        pass

    with pytest.raises(TuningError, match="the argument huge does not fit twice"):
        kernel(torch.ones(1), huge)


def test_a_script_with_no_main_guard_and_its_modules_are_never_run_again(python, tmp_path):
    (tmp_path / "helpers.py").write_text("print('helpers ran')\nSCALE = 1\ndef scale(x): return x * SCALE\n")
    (tmp_path / "native.py").write_text("import ctypes\nLIBC = ctypes.CDLL(None)\ndef size(n): return LIBC.abs(n)\n")
    output = python("""
        import multiprocessing, os, resource, threading, torch, helpers, native
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        more_files_than_select_takes = [os.dup(1) for _ in range(1100)]
        from autotune import Space, TuningError, autotune
        print("script ran")
        helpers.SCALE = 3
        class Offset:
            def __call__(self, x): return x + 1
        offset, lock = Offset(), threading.Lock()

        @autotune(Space(BLOCK=[1, 2]), isolate=True, reference=lambda x: 3 * x + 1)
        def kernel(x, BLOCK): return offset(helpers.scale(x))
        print(kernel(torch.ones(1)).item(), kernel.report.checked, multiprocessing.get_start_method(allow_none=True))

        @autotune(Space(BLOCK=[1, 2]), isolate=True, reference=lambda n: 5)
        def imported(n, BLOCK): return native.size(n)
        print(imported(-5), imported.report.checked)

        @autotune(Space(BLOCK=[1, 2]), isolate=True)
        def locked(BLOCK):
            with lock: pass
        try: locked()
        except TuningError as error: print(error)
    """).splitlines()
    assert output[:4] == ["helpers ran", "script ran", "4.0 reference None", "5 reference"]
    assert "the kernel cannot be sent to a worker, since it uses the global lock" in output[4]
