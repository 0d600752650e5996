import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def unprobed_integers(monkeypatch):
    """As on a GPU, where a bad index would not just raise."""
    monkeypatch.setattr("autotune.runners.checks.inputs._checks_its_indices", lambda loaded: False)
