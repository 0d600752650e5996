import functools
import sys
import textwrap
import threading
import types

import pytest
import torch

from autotune.core.fingerprint import encode, fingerprint

SOURCE = """
import dataclasses, functools, threading
SCALE = 2
TABLE = {"tile": 4}
memo, log, counts, groups, total, lock = {}, [], {"calls": 0}, {"all": []}, 0, threading.Lock()

@dataclasses.dataclass
class Settings:
    depth: int = 3
    uses: int = 0
    def width(self):
        self.uses += 1
        return self.depth * 8
settings = Settings()

@functools.cache
def helper(x):
    return x + 1 if x else helper(1)

def make(offset):
    def kernel(x, step=5):
        global total
        total += 1
        with lock:
            log.append(x)
            counts["calls"] += 1
            groups["all"].append(x)
            memo[x + 1] = [helper(i) * SCALE for i in range(TABLE["tile"])]
        return tools.shift(offset) + settings.width() + step + len(__file__)
    return kernel
kernel = make(7)
"""


def load(source, path="a.py", shift="def shift(x): return x << 1"):
    tools = types.ModuleType("tools")
    exec(shift, vars(tools))
    scope = {"__name__": __name__, "__file__": path, "tools": tools}
    exec(compile(textwrap.dedent(source), path, "exec"), scope)
    return scope["kernel"]


def test_lines_comments_and_the_path_do_not_count():
    moved = "\n\n# A comment.\n" + SOURCE.replace("        with lock:", "\n        # Another.\n        with lock:")
    assert fingerprint(load(SOURCE)) == fingerprint(load(moved, "elsewhere/b.py"))


def test_state_that_the_code_changes_does_not_count():
    used = load(SOURCE)
    used(1)
    assert fingerprint(used) == fingerprint(load(SOURCE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + 1 if", "x + 2 if"),
        ("SCALE = 2", "SCALE = 2.0"),
        ('"tile": 4', '"tile": 8'),
        ("make(7)", "make(8)"),
        ("step=5", "step=6"),
        ("Settings()", "Settings(4)"),
        ("depth * 8", "depth * 9"),
        ("* SCALE", "+ SCALE"),
    ],
)
def test_helpers_and_closed_over_values_count(old, new):
    assert fingerprint(load(SOURCE)).digest != fingerprint(load(SOURCE.replace(old, new))).digest


def test_a_helper_reached_through_a_module_counts():
    assert fingerprint(load(SOURCE)) != fingerprint(load(SOURCE, shift="def shift(x): return x << 2"))


def test_it_is_the_same_under_any_hash_seed(python):
    source = """
        from autotune.core.fingerprint import fingerprint
        NAMES = {"alpha", "beta", "gamma", "delta"}
        print(fingerprint(lambda x: x in NAMES or x in {"p", "q", "r", "s"}).digest)
    """
    assert len({python(source, PYTHONHASHSEED=seed) for seed in "123"}) == 1


def test_weights_count_by_shape_and_dtype():
    def closing_over(weights):
        return fingerprint(lambda x: x @ weights)

    assert closing_over(torch.rand(2, 2)) == closing_over(torch.rand(2, 2)) != closing_over(torch.rand(2, 3))


def test_unlike_values_have_unlike_encodings():
    values = [1, True, 1.0, "1", None, (1,), float("inf"), torch.half, torch.relu, torch.tanh, sys, threading.Lock()]
    values += [functools.partial(max, 1), functools.partial(max, 2), torch.device("cpu"), torch.device("cuda")]
    assert len({repr(encode(value)) for value in values}) == len(values)


def test_a_value_is_not_state_because_an_attribute_has_its_name():
    def closing_over(window):
        def kernel(context):
            context.window = window

        return fingerprint(kernel)

    assert closing_over(1) != closing_over(2)


def test_a_closed_over_layer_counts_by_its_settings():
    def closing_over(layer):
        return fingerprint(lambda x: layer(x))

    assert (
        closing_over(torch.nn.AvgPool1d(2))
        == closing_over(torch.nn.AvgPool1d(2))
        != closing_over(torch.nn.AvgPool1d(4))
    )


def test_a_module_imported_inside_the_function_counts(tmp_path, monkeypatch):
    def kernel():
        import json

        from late_helpers import tile

        return json, tile

    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for text in "tile = 1", "# A comment.\ntile = 1", "tile = 2":
        (tmp_path / "late_helpers.py").write_text(text)
        digests.append(fingerprint(kernel).digest)
    assert digests[0] == digests[1] != digests[2]


def test_a_global_that_shares_its_name_with_an_attribute_does_not_count():
    namespace = {"__name__": "model"}
    exec("def reference(a): return a.T", namespace)
    before = fingerprint(namespace["reference"]).digest
    namespace["T"] = 2048
    assert fingerprint(namespace["reference"]).digest == before
