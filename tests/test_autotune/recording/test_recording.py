import errno
import pickletools
import shutil
import signal
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import Space, TuningError, autotune, mode
from autotune.base.errors import BadInput
from autotune.batch import unpickling
from autotune.cli import main
from autotune.recording import writer
from autotune.recording.folder import Recording
from tests.support import InOrder, blocks
from tests.test_autotune.recording.conftest import Recorded

SAMPLE = Path(__file__).with_name("format-1")


def taking_anything(**options):
    return autotune([{"PAD": 0}], key=[], **options)(lambda *args, PAD, **kwargs: None)


def counts(recording):
    return [(signature.calls, len(signature.seen)) for signature in recording.signatures]


@pytest.mark.parametrize("name", ["tune", "cached", "off"])
def test_each_distinct_call_is_counted_and_trials_are_not(recorded, name):
    inner = autotune(Space(PAD=[0, 1]), key=[], do_bench=InOrder())(lambda x, scale, PAD: x * scale)
    outer = autotune(Space(STEP=[0, 1]), key=[], do_bench=InOrder())(lambda x, STEP: inner(x, 2.0))
    x = torch.randn(8, 8)
    with mode(name):
        for _ in range(30):
            outer(x)
        for other, scale in (x, 3.0), (x.T, 2.0), (x[:4], 2.0), (torch.randn(65)[1:].view(8, 8), 2.0), (x.clone(), 2.0):
            inner(other, scale)
    assert counts(recorded.read()) == [(35, 5), (30, 1)]


def test_a_miss_under_strict_is_recorded(recorded):
    with mode("strict"), pytest.raises(TuningError):
        autotune(Space(PAD=[0, 1]))(lambda x, PAD: x)(torch.ones(3))
    assert counts(recorded.read()) == [(1, 1)]


def test_warm_calls_that_differ_only_in_aliasing_are_distinct(recorded):
    kernel, (a, b), c = autotune([{"PAD": 0}])(lambda x, y, PAD: None), torch.ones(2, 4), torch.ones(4)
    for _ in range(3):
        kernel(a, a), kernel(a, b), kernel(b, a), kernel(a, c)
    assert counts(recorded.read()) == [(12, 4)]


VIEWS = st.tuples(
    st.integers(0, 1),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.complex64, torch.float8_e5m2]),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=3),
    st.integers(0, 9),
)
SCALARS = st.none() | st.booleans() | st.integers(-(2**33), 2**33) | st.floats() | st.text(max_size=3)


def made(value, storages):
    if isinstance(value, list):
        return [made(item, storages) for item in value]
    if not isinstance(value, tuple):
        return value
    which, dtype, axes, offset = value
    return torch.empty(0, dtype=dtype).set_(storages[which], offset, [n for n, _ in axes], [step for _, step in axes])


@settings(max_examples=40)
@given(st.lists(VIEWS | SCALARS | st.lists(VIEWS, max_size=2), max_size=4), VIEWS)
def test_recording_a_rebuilt_call_gives_the_same_record(tmp_path_factory, arguments, keyword):
    generator = torch.Generator().manual_seed(0)
    storages = [torch.randint(9, (1024,), dtype=torch.uint8, generator=generator).untyped_storage() for _ in range(2)]
    args, extra = made(arguments, storages), made(keyword, storages)
    with pytest.MonkeyPatch.context() as patch, pytest.MonkeyPatch.context() as lenient:
        lenient.setattr("autotune.recording.samples.arguments_with_addresses", lambda named: [])
        first = Recorded(tmp_path_factory.mktemp("first"), patch)
        taking_anything()(*args, extra=extra)
        (kernel, call), expected = first.rebuilt(), [line for _, line in first.read().calls()]
        second = Recorded(tmp_path_factory.mktemp("second"), patch)
        call.launch(kernel)
        assert [line for _, line in second.read().calls()] == expected
        second.stop()
    flat = lambda tensor: tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    assert torch.equal(flat(call.kwargs["extra"]), flat(extra))


def test_integers_are_kept_whole_and_large_floats_as_a_sample_that_keeps_their_rows(recorded):
    routes, scores = torch.randperm(300_000), torch.randn(2048, 512).cumsum(1).abs().sort(1).values
    taking_anything()(routes, scores)
    kept, like = recorded.rebuilt()[1].args
    assert torch.equal(kept, routes) and like.shape == scores.shape and (like.diff(dim=1) >= 0).all()
    assert like.mean() == pytest.approx(float(scores.mean()), rel=0.3) and len(like.unique(dim=0)) == len(like)
    assert sum(path.stat().st_size for path in (recorded.folder / "values").iterdir()) < routes.nbytes + 300_000


def test_a_large_tensor_that_starts_with_padding_is_not_rebuilt_as_zeros(recorded):
    taking_anything()(torch.cat([torch.zeros(1024, 256), torch.randn(1024, 256)]))
    assert recorded.rebuilt()[1].args[0].std() > 0.3


def test_real_data_replaces_a_warm_up_even_in_a_warm_call_and_a_larger_call_a_smaller(recorded):
    kernel, real = autotune([{"PAD": 0}], key=[])(lambda x, PAD: None), torch.randn(8)
    for x in [torch.zeros(64), *[torch.zeros(8)] * 5, real]:
        kernel(x)
    assert torch.equal(recorded.rebuilt()[1].args[0], real)
    kernel(larger := torch.randn(16))
    assert torch.equal(recorded.rebuilt()[1].args[0], larger)


def test_a_factory_with_its_options_is_made_again_and_no_class_of_ours_is_stored(recorded):
    space = Space(unroll=[1, 2, 4]).where(lambda unroll, factor: unroll < factor)

    @autotune(space, factory=True, buckets={"factor": [4, 8]}, reference=lambda x, factor: x * factor, iters=1)
    def scale(factor, unroll):
        return lambda x: x * factor

    scale(3)(x := torch.randn(4))
    kernel, call = recorded.rebuilt()
    with mode("strict"):
        assert kernel is not scale and torch.equal(call.launch(kernel), 3 * x) and kernel.report.checked == "reference"
    recipe = (recording := recorded.read()).recipe_of(recording.signatures[0].kernel)
    words = {word for _, word, _ in pickletools.genops(recipe["values"][recipe["pickle"]]) if isinstance(word, str)}
    assert {word for word in words if word.startswith("autotune")} == {"autotune.runners.isolated.pickle_code"}


def fill(tiles, x, n, BLOCK: tl.constexpr, TILES: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), tl.sum(tiles.load([0, 0])))


@pytest.mark.standin
def test_a_triton_call_keeps_its_descriptor_and_the_grid_of_every_config(recorded, cuda):
    class Model:
        def __reduce__(self):
            raise TypeError("the grid function must not be stored")

        rows = 3

    model, tiles = Model(), triton.heuristics({"TILES": lambda args: args["n"] // args["BLOCK"]})
    kernel = autotune(blocks(16, 32), ["n"], do_bench=InOrder(), check=False)(tiles(triton.jit(fill)))
    with mode("off"):
        descriptor = TensorDescriptor.from_tensor(torch.randn(16, 16), [8, 8])
        kernel[lambda meta: (meta["TILES"], model.rows)](descriptor, torch.ones(64), 64)
    rebuilt, call = recorded.rebuilt()
    call.launch(rebuilt)
    assert (cuda.last.grid, call.args[0].block_shape) == ((2, 3, 1), [8, 8])
    assert torch.equal(call.args[0].base, descriptor.base) and counts(recorded.read()) == [(2, 1)]


@pytest.mark.parametrize(
    ("argument", "reason"),
    [(lambda: torch.tensor([torch.ones(2).data_ptr()]), "holds addresses"), (lambda: (n for n in ()), "pickle")],
)
def test_a_call_that_cannot_be_rebuilt_is_still_counted_and_says_why(recorded, argument, reason):
    taking_anything()(argument())
    with pytest.raises(LookupError, match=reason):
        recorded.rebuilt()
    assert counts(recorded.read()) == [(1, 1)]


def test_past_the_limit_calls_are_still_counted_with_one_warning(recorded, monkeypatch, logged):
    monkeypatch.setenv("AUTOTUNE_RECORD_MIB", "1")
    kernel = autotune([{"PAD": 0}])(lambda x, PAD: len(x))
    assert [kernel(torch.randperm(n)) for n in (100_000, 90_000, 80_000)] == [100_000, 90_000, 80_000]
    (warning,) = logged()
    assert "limit of 1 MiB" in warning and counts(recorded.read()) == [(1, 1)] * 3
    assert sum(path.stat().st_size for path in recorded.folder.rglob("*")) <= 1 << 20


def test_on_a_full_disk_the_program_goes_on_with_one_warning(recorded, monkeypatch, logged):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "atomic_write", full)
    kernel = autotune([{"PAD": 0}])(lambda x, PAD: len(x))
    assert [kernel(torch.ones(n)) for n in (1, 2)] == [1, 2] and len(recorded.read().signatures) == 2
    (warning,) = logged()
    assert "No space left" in warning


PROGRAM = """
    import multiprocessing, os, sys, time, torch
    from autotune import autotune

    kernel = autotune([{"PAD": 0}], key=[])(lambda x, PAD: None)

    def call(times):
        for _ in range(times):
            kernel(torch.ones(4))

    call(10)
    (child := multiprocessing.get_context("fork").Process(target=call, args=(100,))).start()
    child.join()
    if os.environ.get("DIE"):
        time.sleep(2.5)
        os.kill(os.getpid(), 9)
"""


def test_runs_and_forked_children_add_up_and_a_kill_loses_only_the_last_moments(python, tmp_path):
    killed = python(PROGRAM, wait=False, AUTOTUNE_RECORD="calls", DIE="1")
    python(PROGRAM, AUTOTUNE_RECORD="calls")
    assert killed.wait(60) == -signal.SIGKILL and counts(Recording(tmp_path / "calls")) == [(220, 1)]


def test_the_listing_has_the_most_called_first_with_the_sizes_that_varied(recorded, capsys):
    @autotune([{"PAD": 0}], key=["n"], buckets={"n": "pow2"})
    def rare(n, PAD):
        pass

    for n in 3, 5, 7, 8:
        rare(n)
    for _ in range(9):
        taking_anything()()
    recorded.read()
    assert main(["calls", str(recorded.folder)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "<lambda>: 9 calls, 1 signature" and lines[-1] == "2 kernels, 3 signatures, 13 calls"
    assert lines[4:8:2] == ["rare: 4 calls, 2 signatures", "3 3 n=8; n=5..8"]


def test_format_1_opens_whole():
    recording = Recording(SAMPLE)
    (signature,) = recording.signatures
    assert (signature.kernel.name, signature.calls, signature.ranges["x.shape[0]"]) == ("scaled", 3, (2, 3))
    kernel = unpickling.kernel_from(signature.kernel, recording.recipe_of(signature.kernel))
    call = unpickling.call_from(recording.sample_of(signature), signature.facts, None)
    assert kernel is scaled and call.launch(kernel).tolist() == [2, 4, 6]


@autotune(Space(PAD=[0, 1]), key=[], iters=1)
def scaled(x, factor, PAD):
    return x * factor


def test_damage_is_named_and_the_rest_is_kept(tmp_path, logged):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "calls"))
    (log,) = folder.glob("*.calls")
    text = log.read_text()
    log.write_text(text + "{not json\n" + '{"call": 9, "of"')
    for path in (folder / "values").iterdir():
        path.write_bytes(b"cut")
    (signature,) = (recording := Recording(folder)).signatures
    assert signature.calls == 3 and "1 lines are damaged" in logged()[0]
    with pytest.raises(LookupError, match="is damaged"):
        recording.sample_of(signature)
    log.write_text(text.replace('"format":1', '"format":2'))
    with pytest.raises(BadInput, match="format 2"):
        Recording(folder)
    assert main(["calls", str(tmp_path)]) == main(["run", str(tmp_path / "none"), "-o", "t.csv"]) == 2


@pytest.mark.parametrize("resave", [bytes.rstrip, lambda text: text.replace(b"\n", b"\r"), b"\xef\xbb\xbf".__add__])
def test_a_log_that_an_editor_has_saved_loses_no_call(tmp_path, resave):
    folder = shutil.copytree(SAMPLE, tmp_path / "calls")
    (path,) = folder.glob("*.calls")
    path.write_bytes(resave(path.read_bytes()))
    assert [signature.calls for signature in Recording(folder).signatures] == [3]
