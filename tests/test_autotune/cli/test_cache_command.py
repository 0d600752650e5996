import errno
import json
import math
from pathlib import Path

import pytest

from autotune import autotune
from autotune.cli import main
from tests.support import InOrder
from tests.test_autotune.store.stored import store, trial


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(["cache", *words]) == status
        return capsys.readouterr()

    return run


def test_what_was_tuned_is_listed_and_once_cleared_is_tuned_again(run):
    def source():
        @autotune([{"BLOCK": 1}, {"BLOCK": 2}], do_bench=InOrder(), check=False)
        def scale(n, BLOCK):
            return n

        scale(8)
        return scale.report.source

    assert (source(), source()) == ("tuned", "cache")
    assert "n=8 -> BLOCK=2" in run("list", "--kernel", "scale").out
    assert "Removed 1 entry from" in run("clear").out
    assert source() == "tuned"


def test_filters_pick_the_same_entries_for_every_action(run, cache):
    paths = {(k, d): store(cache, k, device=d) for k in ("add", "add_one") for d in ("NVIDIA A10", "NVIDIA A100")}
    picked, words = paths["add", "NVIDIA A10"], ["--kernel", "add", "--device", "a10", "--json"]
    for action in "list", "show":
        assert [each["path"] for each in json.loads(run(action, *words).out)] == [str(picked)]
    assert json.loads(run("clear", *words).out)["entries"] == [str(picked)]
    assert [path for path in paths.values() if not path.exists()] == [picked]


def test_show_gives_every_trial_with_its_whole_message(run, cache):
    path = store(cache, trials=[trial(status="wrong", message="3 differ\nworst at [5]", B=1), trial(1500.0, B=2)])
    store(cache, "mul")
    text = run("show", path.stem[:6]).out
    assert all(part in text for part in ("1.5 ms", "3 differ", "worst at [5]", "B=2 (checked: reference)", str(path)))
    assert "mul" not in text
    [entry] = json.loads(run("show", path.stem, "--json").out)
    assert (entry["best"], entry["us"], entry["tried"], entry["failed"]) == ({"B": 2}, 1500.0, 2, 1)
    assert [each["status"] for each in entry["trials"]] == ["wrong", "ok"]


def test_an_entry_with_no_winner_is_shown_in_strict_json(run, cache):
    store(cache, trials=[trial(math.inf, status="timeout", B=1)])
    assert "n=8 -> none" in run("list").out
    [entry] = json.loads(run("show", "--json").out, parse_constant=pytest.fail)
    assert (entry["best"], entry["trials"][0]["us"]) == (None, None)


def test_what_clear_stale_will_take_can_be_seen_beforehand(run, cache):
    old, new = store(cache, days_old=1), store(cache, code="v2")
    assert [line.split()[0] for line in run("list").out.splitlines() if " stale " in line] == [old.stem]
    for words in ["list", "--stale"], ["clear", "--stale", "--dry-run"]:
        text = run(*words).out
        assert old.stem in text and new.stem not in text and old.exists()
    run("clear", "--stale")
    assert (old.exists(), new.exists()) == (False, True)


def test_an_entry_that_cannot_be_read_is_named_with_the_cause(run, cache):
    (path := store(cache)).write_text("{")
    store(cache, "mul")
    listed = run("list")
    assert f"left out {path}: it is not JSON" in listed.err and listed.out.endswith("1 entry\n")


def test_no_match_is_explained(run, cache):
    assert "has no usable entries" in run("list").err
    assert json.loads(run("list", "--json").out) == []
    assert "Removed 0 entries" in run("clear").out and not cache.exists()
    store(cache, "matmul")
    assert "Did you mean 'matmul'?" in run("show", "--kernel", "matmull", status=2).err
    assert "It has: H100" in run("clear", "--device", "H10").err


@pytest.mark.parametrize("words", [[""], ["--kernel", ""], ["--device", " "]])
def test_an_empty_filter_is_refused(cache, words):
    path = store(cache)
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "clear", *words])
    assert path.exists()


def test_a_file_that_cannot_be_removed_is_named_and_the_rest_go(run, cache, monkeypatch):
    stuck, free = store(cache), store(cache, "mul")
    real_unlink = Path.unlink

    def unlink(path, **options):
        if path == stuck:
            raise OSError(errno.EROFS, "Read-only file system")
        real_unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink)
    assert f"cannot remove {stuck}: Read-only file system" in run("clear", status=1).err
    assert not free.exists()


def test_names_cannot_command_the_terminal(run, cache):
    evil = "\x1b[2J\r\ud800"
    store(cache, evil, device=evil, signature={evil: evil}, trials=[trial(1.0, message=evil, **{evil: evil})])
    for action in "list", "show":
        text = run(action).out
        assert r"\x1b[2J\r\ud800" in text and text.replace("\n", "").isprintable()


def test_the_commands_import_neither_torch_nor_triton(cache, python):
    store(cache)
    script = """
        import sys
        from autotune.cli import main
        statuses = [main(words.split()) for words in ("cache list", "cache show", "cache clear")]
        print(statuses, {"torch", "triton"} & set(sys.modules))
    """
    assert python(script).endswith("[0, 0, 0] set()")
