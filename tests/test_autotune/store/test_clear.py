import json
import os
import threading

import pytest

from autotune.base.files import draft_prefix
from autotune.store.cache import FileStore
from autotune.store.clear import clear
from autotune.store.journal import Journal
from autotune.store.query import Filter, survey
from tests.test_autotune.store.stored import key, store, trial


def cleared(root, *, stale=False, dry_run=False, **wanted):
    return clear(root, survey(root), Filter(**wanted), stale=stale, dry_run=dry_run)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def crash(root, kernel="add", **where):
    """Leaves what a killed tuning does, and gives the journal's path."""
    path = FileStore(root).path(key(kernel, **where))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".lock").touch()
    path.with_suffix(".0123456789abcdef.tmp").write_text('{\n "form')  # As earlier releases name a draft.
    path.with_name(f"{draft_prefix(path)}0123abcd.tmp").write_text('{\n "form')
    with FileStore(root).journal(key(kernel, **where), "terms") as journal:
        journal.heartbeat()
    return path.with_suffix(".journal")


def test_all_our_files_go(cache):
    paths = [store(cache), store(cache, "mul", trials=[trial(status="fault", BLOCK=1)])]
    crash(cache)
    crash(cache, "sub")
    assert cleared(cache).entries == paths
    assert list(cache.glob("*/*")) == []


@pytest.mark.parametrize("length", [0, 5, 13, 200])
def test_an_entry_that_was_cut_short_goes(cache, length):
    os.truncate(path := store(cache), length)
    assert cleared(cache, stale=True).leftovers == [path]
    assert list(cache.glob("*/*")) == []


def test_an_entry_that_an_editor_rearranged_goes(cache):
    path = store(cache)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), encoding="utf-16")
    assert cleared(cache).entries == [path]


def test_the_users_files_stay_even_under_names_like_ours(cache, tmp_path):
    folder = store(cache).parent
    outside = store(tmp_path / "elsewhere", "mul")
    (cache / outside.parent.name).symlink_to(outside.parent)
    (cache / "empty-0123456789abcdef").mkdir()
    (folder / "5555555555555555.json").symlink_to(outside)
    os.mkfifo(folder / "6666666666666666.json")
    (folder / "7777777777777777.json").mkdir()
    for name, text in {
        "notes.json": "",
        "../0000000000000000.json": "",
        "1111111111111111.json": '{"format": "jpeg"}',
        "2222222222222222.lock": "mine",
        "3333333333333333.journal": "Dear diary",
        "8888888888888888.journal": '{"dear": "diary"}',
        "4444444444444444.json": '{"format": 99, "kernel": "from a newer release"}',
    }.items():
        (folder / name).write_text(text)
    before = contents(tmp_path)
    result = cleared(cache)
    del before[FileStore(cache).path(key())]
    assert contents(tmp_path) == before
    assert (len(result.entries), len(result.kept), result.leftovers, result.failed) == (1, 9, [], {})


def test_a_filter_takes_the_leftovers_only_of_what_it_surely_names(cache):
    ours, other = crash(cache, "add"), crash(cache, "add_one")
    assert cleared(cache, device="H100").leftovers == []
    cleared(cache, kernel="add")
    assert (ours.exists(), other.exists()) == (False, True)


def test_stale_keeps_current_entries_recorded_faults_and_journals_to_resume_from(cache):
    old = store(cache, days_old=1)
    old_journal = crash(cache)
    kept = [store(cache, code="v2"), store(cache, "mul", trials=[trial(status="fault", BLOCK=1)], days_old=99)]
    kept += [crash(cache, code="v2"), crash(cache, "sub")]
    assert cleared(cache, stale=True).entries == [old]
    assert list(old_journal.parent.iterdir()) == []
    assert all(path.exists() for path in kept)


def test_the_journals_of_the_header_tuner_go_only_when_everything_does(cache):
    with Journal(ours := cache / "source" / "0123456789abcdef.journal", "terms"):
        pass
    mine = {ours.with_name(name) for name in ("notes.journal", "1111111111111111.journal", "2222222222222222.json")}
    for path in mine:
        path.write_text('{"dear": "diary"}')
    assert cleared(cache, stale=True).leftovers == cleared(cache, kernel="add").leftovers == []
    assert cleared(cache, dry_run=True).leftovers == cleared(cache).leftovers == [ours]
    assert set(ours.parent.iterdir()) == mine


def test_a_dry_run_foretells_the_result_and_changes_nothing(cache):
    store(cache)
    crash(cache, "sub")
    before = contents(cache)
    foretold = cleared(cache, dry_run=True)
    assert contents(cache) == before
    assert foretold.entries and foretold == cleared(cache)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_signature_that_is_being_tuned_is_left_alone(cache, dry_run):
    busy, idle = store(cache), store(cache, signature={"n": 16})
    with FileStore(cache).lease(key()), FileStore(cache).journal(key(), "terms"):
        result = cleared(cache, dry_run=dry_run)
        assert all(busy.with_suffix(suffix).exists() for suffix in (".json", ".lock", ".journal"))
    assert (result.entries, result.kept) == ([idle], {busy: "it is being tuned"})


def test_an_entry_written_since_the_survey_is_left_alone(cache):
    path = store(cache)
    found = survey(cache)
    FileStore(cache).commit(key(), found[0].entry)
    new = store(cache, signature={"n": 16})
    assert set(clear(cache, found, Filter(), stale=False, dry_run=False).kept) == {path, new}
    assert path.exists() and new.exists()


def test_no_commit_fails_while_the_cache_is_cleared_over_and_over(cache, logged):
    store(cache)
    entry, files, committed = survey(cache)[0].entry, FileStore(cache), []

    def tune():
        for _ in range(60):
            with files.lease(key()):
                stored = files.commit(key(), entry.following(files.load(key()) or entry))
                committed.append(stored == files.load(key()))
            threading.Event().wait(0.002)

    (tuner := threading.Thread(target=tune)).start()
    failures = {}
    while tuner.is_alive():
        failures |= cleared(cache).failed
    assert (committed, failures, logged()) == ([True] * 60, {}, [])
