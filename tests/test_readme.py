import os
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

README = (ROOT / "README.md").read_text()


@pytest.mark.interpreter
def test_the_example_tunes_and_the_commands_ship_and_serve_it(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    *_, commands = re.findall(r"```sh\n(.*?)```", README, re.DOTALL)  # `tests/gpu` and `.ci/packaging` run the rest.
    (tmp_path / "model.py").write_text(example)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-ec", commands], **options)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"source: (\w+), checked: reference", done.stdout) == ["tuned", "cache"]
    assert "add" in (tmp_path / "report.html").read_text()
    assert done.stderr == ""


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if target.is_file() and anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
