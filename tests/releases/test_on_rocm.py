"""On ROCm the bundled spaces have gained configs since the first release. What it tuned there still counts."""

import pytest

from tests.releases.test_releases import installations  # noqa: F401

pytestmark = pytest.mark.interpreter

ON_ROCM = """
from unittest import mock
import torch, triton

with mock.patch.object(torch.version, "hip", "7.2"):
    from autotune_kernels.gemm import Gemm, gemm, gemm_kernel

if __name__ == "__main__":
    gemm(torch.ones(8, 8).half(), torch.ones(8, 8).half())
    print(gemm_kernel.report.source, any(config.num_stages == 2 for config in gemm_kernel.configs))
"""


def test_a_released_gemm_is_served_and_not_tuned_again(installations):  # noqa: F811
    released, today = installations
    (today.folder / "on_rocm.py").write_text(ON_ROCM)
    (today.folder / "shapes.csv").write_text("M,N,K\n8,8,8\n")
    run = "-m", "autotune", "run", "on_rocm:Gemm", "-i", "shapes.csv", "-o", "gemm.csv"
    assert "1 tuned, 0 done before" in released.python(*run, cache="rocm")
    assert "0 tuned, 1 done before" in today.python(*run, cache="empty")
    for stored in {"cache": "rocm"}, {"cache": "empty", "AUTOTUNE_CONFIGS": "gemm.csv"}:
        assert today.python("on_rocm.py", AUTOTUNE_MODE="strict", **stored).split() == ["cache", "True"]
