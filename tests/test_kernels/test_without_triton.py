"""A CPU build of torch comes with no Triton."""

import json

SCRIPT = """
    import contextlib, importlib, io, json, pathlib, sys
    sys.modules["triton"] = None  # Importing it now fails, as if it were not installed.
    from autotune.cli import main

    errors = {}
    for name in "gemm", "scaled_gemm", "conv2d", "fused_moe", "rmsnorm", "cpu_gemm":
        try:
            importlib.import_module(f"autotune_kernels.{name}")
        except ImportError as error:
            errors[name] = str(error)
    pathlib.Path("shapes.csv").write_text("M,N,K\\n8,8,8\\n")
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert main(["run", "gemm", "-i", "shapes.csv", "--dry-run"]) == 2
    print(json.dumps(errors | {"run": stderr.getvalue()}))
"""


def test_each_triton_kernel_names_the_extra_and_the_c_kernel_needs_none(python):
    errors = json.loads(python(SCRIPT))
    assert list(errors) == ["gemm", "scaled_gemm", "conv2d", "fused_moe", "rmsnorm", "run"]
    assert all('pip install "jit-autotune[triton]"' in error for error in errors.values()), errors
