import pytest

from tests.test_autotune.runners.launching_functions import LaunchingFunctions

pytestmark = pytest.mark.interpreter


class TestInTheInterpreter(LaunchingFunctions):
    device = "cpu"
