"""What an edit or another compiler keeps, and how a miss explains itself."""

import importlib
import itertools
import sys
import textwrap

import pytest
import torch
import triton

from autotune import TuningError, mode
from autotune.cli import main
from autotune.core.fingerprint import fingerprint
from autotune.tuning.request import KernelSpec

X = torch.randn(8)
FUNCTION = """
    from autotune import Space, autotune
    from tests.support import Stopwatch

    WATCH, FACTOR = Stopwatch(), 2

    def helper(x):
        return x * FACTOR

    @autotune(Space(A=range(30), B=range(30)), budget=BUDGET, seed=SEED, do_bench=WATCH)
    def kernel(x, A, B):
        DOC
        WATCH.note(1 + abs(A - 17) + abs(B - 4))
        return helper(x) if x is not None else "none"
"""
TRITON = """
    import triton, triton.language as tl
    from autotune import autotune
    from tests.support import InOrder, blocks

    @autotune(blocks(16, 32), key=[], do_bench=InOrder(), check=False)
    @triton.jit
    def kernel(x, BLOCK: tl.constexpr):
        DOC
        tl.store(x + tl.arange(0, BLOCK) % 8, 1.0)REMARK
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """load(source, OLD=new) imports a version of a module, and gives its kernel."""
    monkeypatch.syspath_prepend(tmp_path)
    numbers = itertools.count()

    def load(source, *edit, **values):
        for old, new in [
            *zip(edit[::2], edit[1::2], strict=True),
            *({"DOC": "", "REMARK": "", "BUDGET": 6, "SEED": 0} | values).items(),
        ]:
            source = source.replace(old, str(new))
        (tmp_path / f"{(name := f'edited{next(numbers)}')}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module(name).kernel

    yield load
    for name in [name for name in sys.modules if name.startswith("edited")]:
        del sys.modules[name]


def call(kernel):
    kernel[(1,)](X.clone()) if isinstance(kernel, triton.KernelInterface) else kernel(X)
    return kernel.report


@pytest.mark.parametrize(
    "source", [FUNCTION, pytest.param(TRITON, marks=pytest.mark.standin)], ids=["function", "Triton"]
)
def test_docstrings_and_comments_are_not_code(load, source, request):
    if source is TRITON:
        request.getfixturevalue("cuda")
    call(load(source))
    with mode("strict"):
        for doc in '"""One line."""', '"""Two\n        lines # of it."""':
            assert call(load(source, DOC=doc, REMARK="  # Why.")).source == "cache"


CALLBACKS = """
    import triton
    from autotune import Space, autotune

    def same(x, *others, **named):
        DOC
        return x

    def timer(call, quantiles):
        return same(1.0)

    TWO = [{"A": 1}, {"A": 2}]

    @autotune(OPTIONS)
    def kernel(x, f, A):
        return x
"""


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        "TWO, reference=lambda x: same(x)",
        "TWO, manual_check=lambda out, ref: same(None)",
        "TWO, do_bench=timer",
        "[triton.Config(each, pre_hook=same) for each in TWO]",
        "Space(A=[same, timer])",
        "TWO, key=['f']",
    ],
)
def test_a_docstring_in_a_check_a_timer_a_hook_or_a_value_is_not_code(load, options, from_file, monkeypatch, tmp_path):
    def report(*edit, **values):
        kernel = load(CALLBACKS, *edit, OPTIONS=options, **values)
        kernel(X, sys.modules[kernel.fn.__module__].same if "key" in options else None)
        return kernel.report

    assert report(DOC='"Old."').source == "tuned"
    if from_file:
        main(["export", str(tmp_path / "tuned.csv")])
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
    with mode("strict"):
        assert report(DOC='"New."').source == report().source == "cache"
        if not (from_file and "timer" in options):  # A row does not depend on the timer, nor on another value.
            with pytest.raises(TuningError):
                report(DOC="assert x is not ...")


def test_what_was_stored_under_a_hash_of_the_docstring_is_still_found(load, monkeypatch, tmp_path):
    with monkeypatch.context() as released:
        code = property(lambda spec: fingerprint(spec.backend.fn, beside=spec._all_code, prose=True))
        released.setattr(KernelSpec, "code", code)
        best = call(load(FUNCTION, DOC='"Old."')).best
    main(["export", str(tmp_path / "tuned.csv")])
    with mode("strict"):
        assert call(load(FUNCTION, DOC='"Old."')).best == best
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
        assert call(load(FUNCTION, DOC='"Old."')).best == best


@pytest.mark.standin
def test_a_variable_at_its_default_is_no_new_compiler_and_any_other_is_named(load, cuda, monkeypatch):
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    call(load(TRITON))
    with mode("strict"):
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        assert call(load(TRITON)).source == "cache"
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
        with pytest.raises(TuningError, match="TRITON_DEFAULT_FP_FUSION was not set, and is now false"):
            call(load(TRITON))


@pytest.mark.parametrize(
    ("edit", "cause"), [(("x * FACTOR", "FACTOR * x"), r"in helper\(\)"), ((", 2\n", ", 3\n"), "in FACTOR")]
)
def test_strict_refuses_older_winners_and_names_what_changed(load, edit, cause):
    call(load(FUNCTION))
    with mode("strict"), pytest.raises(TuningError, match=f"the code of kernel has changed, {cause}"):
        call(load(FUNCTION, *edit))


@pytest.mark.parametrize("name", ["cached", "background"])
@pytest.mark.parametrize("from_file", [False, True])
def test_older_winners_are_fallbacks_with_one_warning(load, name, from_file, logged, monkeypatch, tmp_path):
    best = call(load(FUNCTION, BUDGET=20)).best
    if from_file:
        main(["export", str(tmp_path / "tuned.csv")])
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
    with mode(name):
        report = call(kernel := load(FUNCTION, "x * FACTOR", "FACTOR * x"))
        kernel(X[:4])
    (warning,) = logged()
    assert (report.best, report.source, kernel.report.best) == (best, "fallback", best) and "helper()" in warning


def test_a_search_after_an_edit_opens_with_the_old_winner(load):
    best = call(load(FUNCTION, BUDGET=40)).best
    report = call(load(FUNCTION, "x * FACTOR", "FACTOR * x", SEED=1))
    assert report.source == "tuned" and report.trials[0].config == best and len(report.trials) == 6


def test_another_release_is_named_and_not_taken_for_an_edit(load, monkeypatch):
    best = call(load(FUNCTION)).best
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    with (
        mode("strict"),
        pytest.raises(TuningError, match=r"another compiler: it was tuned with torch \S+, and this is torch 9.9.9\.$"),
    ):
        call(load(FUNCTION))
    with mode("cached"):
        assert call(load(FUNCTION)).best == best
