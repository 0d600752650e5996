import errno
import os
import shutil
from pathlib import Path

import pytest

from autotune.store.query import entries
from tests.test_autotune.store.stored import store, trial


def test_every_entry_is_listed_with_its_path(cache):
    paths = [store(cache, kernel, signature={"n": n}) for kernel in ("add", "größe<locals>") for n in (1, 2)]
    found = dict(entries(cache))
    assert list(found) == sorted(paths)
    assert (found[paths[3]].key.kernel, found[paths[3]].key.signature) == ("größe<locals>", {"n": 2})


def test_an_entry_with_no_winner_is_listed(cache):
    store(cache, trials=[trial(status="fault", BLOCK=1), trial(status="timeout", BLOCK=2)])
    [(_, entry)] = entries(cache)
    assert entry.winner is None


def test_a_missing_folder_or_a_file_in_its_place_holds_nothing(cache):
    assert list(entries(cache)) == []
    cache.touch()
    assert list(entries(cache)) == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text(""),
        lambda path: path.write_bytes(b"\xff\xfe\x00"),
        lambda path: path.write_text('{"format": 999}'),
        lambda path: path.write_text('["the", "user"]'),
        lambda path: path.mkdir(),
        lambda path: os.mkfifo(path),
        lambda path: path.symlink_to("nowhere"),
        lambda path: path.symlink_to(path.name),
        lambda path: shutil.copy(next(path.parent.glob("*.json")), path),
    ],
    ids=["empty", "binary", "newer", "foreign", "folder", "pipe", "dangling", "loop", "misnamed"],
)
def test_what_is_not_a_usable_entry_is_passed_over(cache, spoil):
    good = store(cache)
    spoil(good.with_name("0000000000000000.json"))
    assert [path for path, _ in entries(cache)] == [good]


def test_a_file_that_vanishes_after_listing_is_passed_over(cache):
    first, second, third = sorted(store(cache, signature={"n": n}) for n in range(3))
    listing = entries(cache)
    assert next(listing)[0] == first
    second.unlink()
    assert [path for path, _ in listing] == [third]


def test_a_stale_file_handle_is_passed_over(cache, monkeypatch):
    stale, good = (store(cache, signature={"n": n}) for n in range(2))
    real_open = Path.open

    def open_unless_stale(path, *args, **kwargs):
        if path == stale:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_unless_stale)
    assert [path for path, _ in entries(cache)] == [good]
