"""The page forbids scripts, so a second page looks at it through a frame."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from autotune.cli import main
from tests.test_autotune.report.parsed import HOSTILE
from tests.test_autotune.store.stored import store, trial

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--allow-file-access-from-files",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
INSPECTOR = """<!doctype html>
<iframe src="report.html" width="1200" height="800" style="color-scheme: light"></iframe>
<iframe src="report.html" width="400" height="800" style="color-scheme: dark"></iframe>
<pre></pre>
<script>
const look = ({contentDocument: page, contentWindow: view}) => {
  const all = selector => [...page.querySelectorAll(selector)];
  const isDrawn = mark => mark.checkVisibility() && view.getComputedStyle(mark).stroke != "none";
  const colours = view.getComputedStyle(page.body);
  return {
    title: page.title,
    heading: all("h2")[0].innerText,
    messages: all("[open] pre").map(each => each.innerText),
    active: all("script, img, link, iframe, [src], [onerror]").length,
    plots: all("svg").filter(svg => svg.clientHeight > 50 && [...svg.querySelectorAll(".dots")].some(isDrawn))
      .map(svg => svg.getAttribute("class")),
    failures: all(".ranks .crosses").filter(isDrawn).length,
    overflows: page.documentElement.scrollWidth > view.innerWidth,
    brightness: [colours.backgroundColor, colours.color].map(colour => +colour.match(/\\d+/)[0]),
  };
};
onload = () => {
  document.querySelector("pre").textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(look));
};
</script>
"""

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]


def test_the_page_shows_its_plots_and_runs_nothing_wide_and_light_or_narrow_and_dark(cache, tmp_path):
    for n in 8, 16:
        trials = [trial(4.0, B=HOSTILE), trial(2.0, B=n), trial(status="error", message=HOSTILE, B=0)]
        store(cache, HOSTILE, device=HOSTILE, signature={"n": n}, trials=trials)
    assert main(["report", str(tmp_path / "report.html")]) == 0
    (inspector := tmp_path / "inspector.html").write_text(INSPECTOR)

    command = [BROWSER, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", inspector.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    seen = re.search(r"<pre>(.+)</pre>", done.stdout)
    assert seen, done.stderr
    light, dark = json.loads(html.unescape(seen[1]))

    for look in light, dark:
        assert look["title"].startswith(f"Tuning report: {HOSTILE[:40]}")
        assert (look["heading"], look["messages"], look["active"]) == (HOSTILE, [HOSTILE], 0)
        assert (look["plots"], look["failures"]) == (["winners", "ranks", "progress", "effect"], 1)
        assert not look["overflows"]
    assert light["brightness"][0] > 200 > 50 > light["brightness"][1]
    assert dark["brightness"][0] < 50 < 200 < dark["brightness"][1]
