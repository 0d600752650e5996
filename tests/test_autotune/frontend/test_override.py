"""`override`, and the baseline check, in the interpreter."""

import importlib
import itertools
import sys
import textwrap

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from autotune import Space, TuningError, mode, override, patch_triton
from tests.support import statuses

pytestmark = pytest.mark.interpreter
LIBRARY = """
    import triton, triton.language as tl

    def double(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, 2 * tl.load(x + i, EVEN | (i < n)), EVEN | (i < n))

    plain = triton.jit(double)
    even = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(triton.jit(double))
    sized = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(triton.jit(double))
    halved = triton.heuristics({"n": lambda args: args["n"] // 2})(triton.jit(double))
    hooked = []
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda args: hooked.append(args["BLOCK"])) for size in (4, 8)]
    fits = {"early_config_prune": lambda configs, named, **_: configs[1:]}
    tuned = triton.autotune(configs, ["n"], prune_configs_by=fits)(triton.jit(double))

    @triton.jit
    def unmasked(x, out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 2 * tl.load(x + tl.arange(0, BLOCK) % n))

    @triton.jit
    def only_small(x, out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 64)
        double_block(x, out, n, BLOCK)

    double_block = plain
"""


def by_block(meta):
    return (-(-int(meta["n"].handle.data.item()) // meta["BLOCK"]),)  # The interpreter has made n a tensor.


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    (tmp_path / "vendor.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("vendor")
    sys.modules.pop("vendor", None)


def fewest_programs(call, quantiles):
    call()
    return [interpreter_builder.grid_dim[0]] * 3


def faster_each_time():
    """A timer under which the last config wins."""
    times = (0.5**number for number in itertools.count())
    return lambda call, quantiles: [next(times)] * 3


def sizes(*blocks):
    return [{"BLOCK": block} for block in blocks]


def launch(kernel, grid, n, *args, **keywords):
    """Launch twice, and return the number of programs."""
    for _ in range(2):
        x, out = torch.randn(n), torch.zeros(n)
        kernel[grid](x, out, n, *args, **keywords)
        assert torch.equal(out, 2 * x)
    return interpreter_builder.grid_dim[0]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("configs", [sizes(8, 32), Space(BLOCK=[8, 32])])
def test_the_users_configs_replace_the_call_sites_until_undo(library, is_imported, configs):
    if is_imported:
        library()
    patch = override("vendor:plain", configs, do_bench=fewest_programs)
    assert patch.report is None
    assert launch(library().plain, by_block, 64, BLOCK=16) == launch(library().plain, by_block, 64, 16, False) == 2
    assert (statuses(patch.report), patch.report.checked) == ({16: "ok", 8: "ok", 32: "ok"}, "baseline")
    patch.undo()
    assert launch(library().plain, by_block, 64, BLOCK=16) == 4 and "run" not in vars(library().plain)


def test_a_block_that_the_grid_does_not_cover_loses_even_if_the_output_already_holds_the_answer(library):
    x = torch.randn(64)
    with override("vendor:plain", sizes(32, 8), do_bench=faster_each_time()) as patch:
        library().plain[(4,)](x, 2 * x, 64, BLOCK=16)
    assert (patch.report.best, statuses(patch.report)) == ({"BLOCK": 32}, {16: "ok", 32: "ok", 8: "wrong"})


def test_the_baseline_decides_even_against_a_majority(library):
    configs = [{"BLOCK": 8, "num_warps": warps} for warps in (1, 2, 4, 8)]
    with override("vendor:plain", configs, do_bench=faster_each_time()) as patch:
        launch(library().plain, (4,), 64, BLOCK=16)
    assert patch.report.best == {"BLOCK": 16, "num_warps": 4}


def test_a_block_that_writes_past_the_output_loses_and_damages_nothing(library):
    x, buffer = torch.randn(16), torch.full((64,), 7.0)
    with override("vendor:unmasked", sizes(32), do_bench=faster_each_time()) as patch:
        library().unmasked[(1,)](x, buffer[:16], 16, 16)
    assert statuses(patch.report) == {16: "ok", 32: "wrong"} and (buffer[16:] == 7).all()


@pytest.mark.parametrize("name", ["tune", "cached"])
@pytest.mark.parametrize("options", [{}, {"key": []}])
def test_a_winner_serves_only_the_sizes_that_it_was_checked_at(library, name, options):
    with override("vendor:plain", sizes(32), do_bench=faster_each_time(), **options) as patch:
        launch(library().plain, (1,), 20, BLOCK=64)
        assert patch.report.best == {"BLOCK": 32}
        with mode(name):
            launch(library().plain, (1,), 40, BLOCK=64)
        assert patch.report.best == {"BLOCK": 64}


def test_a_winner_serves_only_the_grid_that_it_was_checked_with(library):
    with override("vendor:plain", sizes(16), do_bench=faster_each_time()) as patch:
        launch(library().plain, (4,), 64, BLOCK=64)
        assert patch.report.best == {"BLOCK": 16}
        launch(library().plain, (1,), 64, BLOCK=64)


@pytest.mark.parametrize("options", [{}, {"buckets": {"n": "pow2"}}])
@pytest.mark.parametrize("other", [lambda meta: (1,), (1,)])
def test_a_winner_serves_only_the_grid_function_that_it_was_checked_with(library, other, options):
    with override("vendor:plain", sizes(16), do_bench=faster_each_time(), **options):
        assert launch(library().plain, by_block, 64, BLOCK=64) == 4
        launch(library().plain, other, 64, BLOCK=64)


def test_zeros_at_the_end_of_the_first_input_do_not_hide_a_block_that_is_too_small(library):
    with override("vendor:plain", sizes(32), do_bench=faster_each_time()) as patch:
        library().plain[(1,)](torch.randn(64) * (torch.arange(64) < 32), torch.zeros(64), 64, BLOCK=64)
    assert statuses(patch.report) == {64: "ok", 32: "wrong"}


def test_a_heuristic_that_replaces_its_own_input_runs_once(library):
    with override("vendor:halved", [{"num_warps": 2}], do_bench=faster_each_time()):
        library().halved[(1,)](torch.ones(64), out := torch.zeros(64), n=64, BLOCK=64)
    assert out.count_nonzero() == 32


def test_with_buckets_a_winner_serves_its_bucket_but_no_override_without_them(library, cache):
    with override("vendor:plain", sizes(32), do_bench=fewest_programs, buckets={"n": "pow2"}):
        assert [launch(library().plain, by_block, n, BLOCK=8) for n in (40, 50, 64)] == [2, 2, 2]
    assert len(list(cache.rglob("*.json"))) == 1
    with override("vendor:plain", sizes(32), do_bench=fewest_programs), mode("strict"), pytest.raises(TuningError):
        launch(library().plain, by_block, 64, BLOCK=8)


def test_on_placeholder_data_the_baseline_stays_until_real_data_comes(library, logged):
    with override("vendor:plain", sizes(32), do_bench=fewest_programs) as patch:
        library().plain[by_block](torch.zeros(64), torch.zeros(64), 64, BLOCK=8)
        assert (patch.report.best, patch.report.checked) == ({"BLOCK": 8}, "none") and "baseline stays" in logged()[0]
        assert launch(library().plain, by_block, 64, BLOCK=8) == 2 and patch.report.checked == "baseline"


def test_heuristics_follow_the_config_and_give_the_baseline(library):
    x, buffer = torch.randn(64), torch.zeros(64)
    with override("vendor:even", sizes(32), do_bench=fewest_programs) as patch:
        library().even[by_block](x[:48], buffer[:48], 48, BLOCK=16)
    assert patch.report.best == {"BLOCK": 32} and torch.equal(buffer[:48], 2 * x[:48]) and not buffer[48:].any()
    with override("vendor:sized", sizes(16), do_bench=faster_each_time()) as patch:
        assert launch(library().sized, by_block, 48) == 3 and statuses(patch.report) == {64: "ok", 16: "ok"}


@pytest.mark.parametrize("is_patched", [False, True])
def test_an_autotuned_kernel_is_held_to_its_first_legal_config_and_keeps_its_hook(library, is_patched):
    with patch_triton() as whole, override("vendor:tuned", sizes(32), do_bench=fewest_programs) as patch:
        if not is_patched:
            whole.undo()
        assert launch(library().tuned, by_block, 64) == 2
    assert statuses(patch.report) == {8: "ok", 32: "ok"}
    assert library().tuned.best_config.kwargs == {"BLOCK": 32} and library().hooked[-1] == 32


def test_an_override_comes_before_all_kernels(library, cache):
    with patch_triton(all_kernels=True), override("vendor:plain", sizes(32), do_bench=fewest_programs):
        assert launch(library().plain, by_block, 64, BLOCK=8) == 2
    assert len(list(cache.rglob("*.json"))) == 1


def test_a_manual_check_gets_the_baselines_output_as_its_reference(library):
    seen = []
    check = lambda out, ref, BLOCK: seen.append(torch.equal(out, ref)) or BLOCK != 32
    with override("vendor:plain", sizes(16, 32), do_bench=fewest_programs, manual_check=check) as patch:
        assert launch(library().plain, by_block, 64, BLOCK=8) == 4
    assert all(seen) and patch.report.checked == "manual"


def test_a_baseline_that_fails_needs_a_reference(library):
    with override("vendor:only_small", sizes(32)), pytest.raises(TuningError, match="BLOCK=64"):
        launch(library().only_small, by_block, 64, BLOCK=64)
    with override("vendor:only_small", sizes(32), reference=lambda x: 2 * x):
        assert launch(library().only_small, by_block, 64, BLOCK=64) == 2


def test_trials_can_run_in_a_worker(library):
    with override("vendor:plain", sizes(32, 8), isolate=True, iters=1) as patch:
        launch(library().plain, (4,), 64, BLOCK=16)
    assert statuses(patch.report) == {16: "ok", 32: "ok", 8: "wrong"} and patch.report.checked == "baseline"


@pytest.mark.parametrize(
    ("target", "configs", "message"),
    [
        ("vendor.plain", sizes(8), "package.module:kernel"),
        ("vendor:plian", sizes(8), "plain"),
        ("vendor:double", sizes(8), "not a Triton kernel"),
        ("vendor:plain", [{"BLOK": 8}], "BLOCK"),
        ("vendor:plain", [], "empty"),
        ("vendor:tuned", Space(BLOCK=[8]), "give a list"),
    ],
)
def test_a_mistake_is_named(library, target, configs, message):
    library()
    with pytest.raises((TypeError, ValueError), match=message):
        override(target, configs)


def test_all_kernels_updates_in_place_once(library):
    x = torch.randn(64)
    expected = 2 * x
    with patch_triton(all_kernels=True):
        library().plain[(4,)](x, x, 64, BLOCK=16)
    assert torch.equal(x, expected) and library().plain.report.checked == "baseline"
