"""Process-wide state is changed only while it is needed."""

import ast
import csv
import functools
from pathlib import Path

import pytest
import torch

from autotune import TuningError, autotune
from autotune.base.errors import BadInput
from autotune.base.patches import SharedPatch
from autotune.store.tuned_files import formats
from tests.support import InOrder, blocks


def test_the_first_user_applies_a_patch_and_the_last_undoes_it():
    events = []
    patch = SharedPatch(lambda: events.append("apply") or functools.partial(events.append, "undo"))
    with patch:
        with pytest.raises(KeyError), patch:
            raise KeyError
        assert events == ["apply"]
    with patch:
        pass
    assert events == ["apply", "undo", "apply", "undo"]


@pytest.mark.parametrize("works", [True, False])
def test_ast_parse_is_pythons_own_after_a_tuning(works, monkeypatch):
    monkeypatch.setattr("autotune.runners.compile_pool.sys.version_info", (3, 11, 0))
    parse, seen = ast.parse, []

    @autotune(blocks(1, 2), factory=True, do_bench=InOrder())
    def make(BLOCK):
        seen.append(ast.parse)
        return (lambda x: x + 1) if works else None

    if works:
        make()(torch.ones(1))
    else:
        with pytest.raises(TuningError):
            make()(torch.ones(1))
    assert seen[0] is not parse and ast.parse is parse


def test_the_csv_limit_is_lifted_only_while_a_table_is_read():
    limit, header = csv.field_size_limit(), "format,kernel,device,code,signature\n"
    [(_, row)] = formats.parse(Path("a.csv"), f"{header}1,{'k' * (limit + 1)},cpu,c,{{}}\n").rows
    assert len(row["kernel"]) == limit + 1 and csv.field_size_limit() == limit
    with pytest.raises(BadInput):
        formats.parse(Path("a.csv"), "no header\n")
    assert csv.field_size_limit() == limit
