"""Python imports this as it starts. It installs each half of the emulation once torch or Triton has been imported."""

import importlib
import importlib.util
import sys


class _AfterImport:
    def __init__(self):
        self._waiting = {"torch": "tests.emulation.operators", "triton": "tests.emulation.launches"}
        self._finding = set()

    def find_spec(self, name, path=None, target=None):
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module(self._waiting.pop(name)).install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterImport())
