import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Where the ops leave their notes, and the commands their files."""
    monkeypatch.setenv("NOTES", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # Or these runs would take turns with all others on the machine.
    monkeypatch.chdir(tmp_path)
    return tmp_path
