"""Each bundled Triton kernel against its reference, with every config that its space allows."""

import pytest
import torch

import profiler
from tests.test_kernels.cases import CASES, random_tensors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_every_allowed_config_compiles_and_is_right(name, dtype):
    kernel, case = CASES[name]
    kernel.cache.clear()
    profiler.assert_close(*case(random_tensors(dtype, "cuda")))
    report = kernel.report
    assert (report.source, report.checked) == ("tuned", "reference")
    # Only a config that needs more of the card than it has may fail, and no more than half of them.
    failures = [trial.message for trial in report.trials if trial.status != "ok"]
    assert [message for message in failures if "out of resource" not in message] == []
    assert 2 * len(failures) <= len(report.trials)
