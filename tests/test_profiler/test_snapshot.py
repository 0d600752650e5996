import numpy as np
import pytest
import torch

from profiler.saved import Region
from profiler.snapshot import Snapshot
from profiler.tensors import memory_of


def test_profiler_imports_nothing_from_autotune(python):
    assert python("import sys, profiler; print('autotune' in sys.modules)") == "False"


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4, 4)[1:, ::2],
        lambda: torch.ones(3).expand(2, 3),
        lambda: torch.tensor(1.0),
        lambda: torch.ones(3, dtype=torch.bool),
        lambda: torch.ones(3).to(torch.float8_e4m3fn),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.nn.Parameter(torch.ones(3)),
        lambda: np.ones((3, 3))[::-1, ::2],
        lambda: np.ones(3, dtype="i2,f4"),
        lambda: np.array(["text"]),
    ],
)
def test_any_kind_of_tensor_or_array_is_restored(make):
    value, saved = make(), Snapshot()
    saved.save(value)
    assert not saved.changed(value)
    for view in memory_of(value):
        view[(0,) * view.ndim] = 0
    assert saved.changed(value)
    saved.close()
    assert repr(value) == repr(make())


def test_a_second_ctrl_c_does_not_cut_the_restore_short(monkeypatch):
    x, saved, restore = torch.ones(2), Snapshot(), Region.restore
    saved.save(x)
    x += 1

    def interrupted(region):
        monkeypatch.setattr(Region, "restore", restore)
        raise KeyboardInterrupt

    monkeypatch.setattr(Region, "restore", interrupted)
    with pytest.raises(KeyboardInterrupt):
        saved.close()
    assert x.tolist() == [1, 1]
