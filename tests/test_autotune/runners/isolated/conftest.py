import pytest


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("VILLAINS", "")  # So that it is put back.
    return tmp_path / "log"
