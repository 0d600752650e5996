import pytest

from tests.test_autotune.precompile.test_command import Workflow

pytestmark = pytest.mark.gpu


def test_binaries_that_were_built_with_no_gpu_in_sight_compute_on_one(tmp_path):
    workflow = Workflow(tmp_path, CUDA_VISIBLE_DEVICES="")
    served, warnings = workflow.serve(workflow.out, 1, 100, 112)
    assert (served["compiled"], served["total"], warnings) == ([], sum(range(1, 113)), [])
