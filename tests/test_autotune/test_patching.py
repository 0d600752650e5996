import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import autotuner

from autotune import autotune, patch_triton
from autotune.frontend.kernel import TunedKernel
from tests.support import InOrder, blocks

TRITONS = autotuner.autotune


@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, i < n), i < n)


def is_ours():
    return isinstance(triton.autotune(blocks(16, 32), key=["n"])(double), TunedKernel)


def test_the_patch_lasts_until_it_is_undone():
    patch = patch_triton()
    assert is_ours()
    assert triton.runtime.autotune is triton.autotune
    patch.undo()
    assert triton.autotune is triton.runtime.autotune is TRITONS


def test_patches_nest_and_an_error_undoes_them():
    with pytest.raises(KeyError), patch_triton():
        with patch_triton() as inner:
            pass
        inner.undo()
        assert is_ours()
        raise KeyError
    assert triton.autotune is TRITONS


def test_what_torch_calls_and_what_libraries_subclass_are_left_alone():
    stock = autotuner.Autotuner
    with patch_triton():
        assert (autotuner.autotune, autotuner.Autotuner, triton.runtime.Autotuner) == (TRITONS, stock, stock)


def test_a_library_finds_tritons_parameters_in_their_order():
    with patch_triton():
        ours = list(inspect.signature(triton.autotune).parameters)
    assert ours[:12] == list(inspect.signature(TRITONS).parameters)


def test_a_slip_that_triton_lets_pass_leaves_that_kernel_to_triton(logged):
    options = {"configs": blocks(16, 32), "key": ["n"], "prune_configs_by": {"configs_top_k": 2}}
    with pytest.raises(ValueError, match="configs_top_k"):
        autotune(**options)
    with patch_triton():
        assert type(triton.autotune(**options)(double)) is autotuner.Autotuner
    (warning,) = logged()
    assert "double is left to Triton's autotuner" in warning and "configs_top_k" in warning


def test_what_both_refuse_is_an_error():
    with patch_triton(), pytest.raises(ValueError, match="budget"):
        triton.autotune(blocks(16, 32), key=["n"], budget=0)(double)


@pytest.mark.interpreter
def test_a_kernel_stays_ours_after_the_patch_is_undone():
    with patch_triton():
        kernel = triton.autotune(blocks(16, 32), key=["n"], do_bench=InOrder())(double)
    x = torch.ones(16)
    kernel[(1,)](x, 16)
    assert x.unique().tolist() == [2]
    assert kernel.report.source == "tuned"


def test_patching_waits_for_triton_to_be_imported(python):
    printed = python("""
        import importlib.util, os, sys
        import autotune

        before = list(sys.meta_path)
        autotune.patch_triton().undo()
        assert sys.meta_path == before
        patch = autotune.patch_triton()
        assert importlib.util.find_spec("triton").submodule_search_locations
        assert "triton" not in sys.modules and "torch" not in sys.modules

        from triton import autotune as imported
        import triton
        patch.undo()
        print(imported.__module__, triton.autotune.__module__)
    """)
    assert printed == "autotune.decorator triton.runtime.autotuner"
