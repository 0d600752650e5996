import pytest

from autotune.batch import unpickling
from autotune.recording import recorder
from autotune.recording.folder import Recording


class Recorded:
    """A folder that this process records into."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        monkeypatch.setenv("AUTOTUNE_RECORD", str(folder))

    def read(self):
        recorder.current().writer.flush()
        return Recording(self.folder)

    def stop(self):
        self._monkeypatch.delenv("AUTOTUNE_RECORD", raising=False)
        recorder.current()

    def rebuilt(self, which=0):
        """The kernel and the call of a signature, as a replay makes them."""
        signature = (recording := self.read()).signatures[which]
        kernel = unpickling.kernel_from(signature.kernel, recording.recipe_of(signature.kernel))
        return kernel, unpickling.call_from(recording.sample_of(signature), signature.facts, None)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    yield (recorded := Recorded(tmp_path / "calls", monkeypatch))
    recorded.stop()
