import re

import pytest

from tests.conftest import ROOT


@pytest.mark.interpreter
def test_the_example_tunes_and_then_loads(python):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "source: tuned, checked: reference" in python(example)
    assert "source: cache" in python(example)
