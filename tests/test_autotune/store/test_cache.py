import codecs
import dataclasses
import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune import autotune
from autotune.core.entry import FORMAT, DamagedEntry, Entry, Key, NewerFormat, Record, dumps, loads
from autotune.store.cache import FileStore, MemoryStore
from autotune.store.journal import Journal
from tests.support import InOrder, blocks

SAMPLES = Path(__file__).with_name("samples")
KEY = Key(kernel="add", code="c0de", device="H100", compiler="triton 3.9", signature={"n": 8})


def entry(block, key=KEY, revision=None):
    record = Record(
        config={"BLOCK": block},
        status="ok",
        us=1.0,
        spread_us=None,
        metric=None,
        message="",
        check="off",
        checked="none",
    )
    return Entry(
        key=key,
        timer="race",
        space="",
        declared_count=1,
        declared="",
        seconds=0.0,
        winner=record.id,
        records=(record,),
        revision=revision,
    )


def call(*sizes):
    kernel = autotune(blocks(1, 2), do_bench=InOrder())(lambda x, BLOCK: x + 1)
    for size in sizes or [2]:
        assert kernel(torch.ones(size))[0] == 2
    return kernel.report


@pytest.fixture(params=["files", "memory"])
def store(request, cache):
    return FileStore(cache) if request.param == "files" else MemoryStore()


class TestEveryStore:
    def test_what_is_committed_is_loaded(self, store):
        assert store.load(KEY) is None
        with store.lease(KEY), store.journal(KEY, "terms"):
            stored = store.commit(KEY, entry(1))
        assert store.load(KEY) == stored == entry(1, revision=stored.revision)

    def test_a_commit_over_an_entry_that_changed_adopts_that_entry(self, store):
        first = store.commit(KEY, entry(1))
        assert store.commit(KEY, entry(2)) == first
        assert store.commit(KEY, entry(3, revision=first.revision)).winner == entry(3).winner == store.load(KEY).winner

    def test_neighbours_are_the_other_entries_of_the_same_code(self, store):
        near = [dataclasses.replace(KEY, signature={"n": 9}), dataclasses.replace(KEY, device="A100")]
        for key in KEY, *near, dataclasses.replace(KEY, code="0ther"):
            store.commit(key, entry(1, key))
        assert sorted(found.key.id for found in store.neighbours(KEY)) == sorted(key.id for key in near)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_released_format_opens_whole(version, cache):
    sample = SAMPLES / f"format-{version}.json"
    data, read = json.loads(sample.read_text()), loads(sample.read_bytes())
    path = FileStore(cache).path(read.key)
    assert path.name == {1: "f6b2ab5689584de5.json", 2: "3cd338cc864aa1fc.json"}[version]  # Where that release put it.
    path.parent.mkdir(parents=True)
    shutil.copy(sample, path)
    assert json.loads(dumps(FileStore(cache).load(read.key))) == data


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * 100,
        lambda text: "[" * 100_000,
        lambda text: "null",
        lambda text: text.replace('"best": {"BLOCK": 2}', '"best": {"BLOCK": 99}'),
        lambda text: text.replace('"us": 9', '"us": -9'),
        lambda text: text.replace('"ok"', '"fine"'),
        lambda text: text.replace("float32", "float16"),
    ],
)
def test_a_damaged_entry_costs_one_warning_and_is_replaced(damage, cache, logged):
    call()
    (path,) = cache.rglob("*.json")
    path.write_text(damage(path.read_text()))
    assert [call().source, call().source] == ["tuned", "cache"]
    (warning,) = logged()
    assert str(path) in warning


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    ],
)
def test_an_entry_saved_again_by_an_editor_still_loads(save, cache):
    call()
    (path,) = cache.rglob("*.json")
    path.write_bytes(save(path.read_text()))
    assert call().source == "cache"


@given(st.data())
def test_any_value_in_any_field_is_read_or_called_damage(data):
    document = json.loads((SAMPLES / "format-1.json").read_text())
    holder = data.draw(st.sampled_from([document, document["trials"][0]]))
    anything = (
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just([1]) | st.just({})
    )
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(anything)
    try:
        read = loads(json.dumps(document).encode())
    except (DamagedEntry, NewerFormat):
        return
    assert read.winner is None or read.winner in [record.id for record in read.records if record.status == "ok"]


def test_an_entry_from_a_newer_release_is_left_as_it_is(cache, logged):
    call()
    (path,) = cache.rglob("*.json")
    path.write_text(newer := json.dumps({"format": FORMAT + 1, "layout": "unknown"}))
    assert call(2, 2).source == "tuned"
    assert path.read_text() == newer
    (warning,) = logged()
    assert "newer release" in warning


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_folder_costs_one_warning(code, cache, logged, monkeypatch):
    call(9)
    before = {path for path in cache.rglob("*") if path.suffix != ".lock"}

    def refuse(path, *args, **kwargs):  # Permissions would not stop root.
        if code == errno.ENOSPC:
            path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert (call(1, 2, 3).source, call(9).source) == ("tuned", "cache")
    (warning,) = logged()
    assert os.strerror(code) in warning and "AUTOTUNE_CACHE_DIR" in warning
    assert {path for path in cache.rglob("*") if path.suffix != ".lock"} == before


def test_a_file_in_place_of_the_folder_costs_one_warning(cache, logged):
    cache.write_text("mine")
    assert call(1, 2).source == "tuned"
    assert (len(logged()), cache.read_text()) == (1, "mine")


def test_entries_are_readable_by_whom_the_umask_allows(cache):
    previous = os.umask(0o022)
    call()
    os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in cache.rglob("*.json")] == [0o644]


def test_processes_that_meet_one_signature_tune_it_once(python, tmp_path):
    source = """
        import os, pathlib, time
        from autotune import autotune
        kernel = autotune([{"n": n} for n in range(4)], iters=1)(lambda n: time.sleep(0.05))
        pathlib.Path(f"ready{os.getpid()}").touch()
        while len(list(pathlib.Path().glob("ready*"))) < 3:
            time.sleep(0.01)
        kernel()
        print(kernel.report.source, kernel.report.best["n"])
    """
    processes = [python(source, f"rank{rank}.py", wait=False) for rank in range(3)]
    sources, winners = zip(*(process.communicate(timeout=100)[0].split() for process in processes), strict=True)
    assert (sorted(sources), len(set(winners))) == (["cache", "cache", "tuned"], 1)


def test_the_lease_of_a_killed_process_is_free(python, cache):
    holder = python(
        f"""
        import pathlib, time
        from autotune.core.entry import Key
        from autotune.store.cache import FileStore
        with FileStore(pathlib.Path({str(cache)!r})).lease({KEY!r}):
            print("held", flush=True)
            time.sleep(100)
        """,
        wait=False,
    )
    assert holder.stdout.readline() == "held\n"
    waiter = threading.Thread(target=lambda: FileStore(cache, timeout=100).lease(KEY).__enter__(), daemon=True)
    waiter.start()
    waiter.join(0.3)
    assert waiter.is_alive()
    holder.kill()
    holder.communicate()
    waiter.join(30)
    assert not waiter.is_alive()


def test_a_holder_is_waited_for_while_it_makes_progress_and_no_longer(cache):
    store, entered = FileStore(cache, timeout=1.0), threading.Event()

    def wait():
        with store.lease(KEY):
            entered.set()

    with store.lease(KEY), store.journal(KEY, "terms") as journal:
        threading.Thread(target=wait).start()
        for _ in range(40):
            journal.heartbeat()
            time.sleep(0.05)
        assert not entered.is_set()
        assert entered.wait(30)


def test_a_process_that_loses_the_race_to_commit_launches_the_other_winner(cache, monkeypatch):
    call()
    (path,) = cache.rglob("*.json")
    theirs = path.read_text().replace('"best": {"BLOCK": 2}', '"best": {"BLOCK": 1}')
    path.unlink()
    monkeypatch.setattr(Journal, "__exit__", lambda *error: path.write_text(theirs) and None)
    assert (call().best, path.read_text()) == ({"BLOCK": 1}, theirs)
