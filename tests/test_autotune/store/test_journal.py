import contextlib
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import Trial
from autotune.core.config import Config
from autotune.core.entry import Record
from autotune.store.journal import Journal

SAMPLE = Path(__file__).with_name("samples") / "format-1.journal"
ONE, TWO, THREE = (Config({"BLOCK": size}) for size in (1, 2, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "key.journal"


def record(config, status="ok"):
    return Record.of(Trial(config=config, status=status, us=5.0 if status == "ok" else None))


def killed_in(path, config, terms="terms"):
    journal = Journal(path, terms).__enter__()
    journal.started(config)
    return journal


def test_a_death_leaves_what_ended_and_suspects_what_was_running(path):
    journal = killed_in(path, THREE)
    journal.started(ONE)
    journal.ended(record(ONE))
    journal.started(TWO)
    journal.paused(TWO)
    recovered = Journal(path, "terms").recovered
    assert recovered.records == {ONE.id: record(ONE)}
    assert recovered.suspects == {THREE.id: THREE} and recovered.crashes == {THREE.id: 1}


def test_strikes_add_up_over_deaths_and_a_verdict_ends_suspicion(path):
    killed_in(path, ONE)
    journal = killed_in(path, ONE)
    assert Journal(path, "terms").recovered.crashes[ONE.id] == 2
    journal.ended(record(ONE))
    assert not Journal(path, "terms").recovered.suspects


@pytest.mark.parametrize(("error", "is_suspect"), [(KeyboardInterrupt, True), (SystemExit, True), (ValueError, False)])
def test_an_exception_is_not_counted_as_a_crash(path, error, is_suspect):
    with contextlib.suppress(error), Journal(path, "terms") as journal:
        journal.started(ONE)
        raise error
    recovered = Journal(path, "terms").recovered
    assert (ONE.id in recovered.suspects, recovered.crashes[ONE.id]) == (is_suspect, 0)


def test_the_journal_of_a_living_process_gives_no_strike_and_is_left_as_it_is(path):
    killed_in(path, ONE)
    before = path.read_bytes()
    with Journal(path, "terms", is_ours=False) as journal:
        journal.started(TWO)
    journal.discard()
    assert (list(journal.recovered.suspects), journal.recovered.crashes[ONE.id]) == ([ONE.id], 0)
    assert path.read_bytes() == before


def test_other_terms_void_times_but_not_faults(path):
    with Journal(path, "before") as journal:
        journal.ended(record(ONE))
        journal.ended(record(TWO, "fault"))
    assert list(Journal(path, "after").recovered.records) == [TWO.id]


def test_format_1_is_read_whole(tmp_path):
    recovered = Journal(shutil.copy(SAMPLE, tmp_path / "key.journal"), "race").recovered
    assert [(r.config["BLOCK"], r.status, r.us) for r in recovered.records.values()] == [(1, "ok", 5.0)]
    assert recovered.suspects == {TWO.id: TWO, THREE.id: THREE}
    assert recovered.crashes == {TWO.id: 0, THREE.id: 2}


@given(st.integers(0, len(SAMPLE.read_bytes())), st.binary(max_size=20))
def test_a_file_cut_anywhere_can_be_carried_on(tmp_path, length, junk):
    path = tmp_path / "key.journal"
    path.write_bytes(SAMPLE.read_bytes()[:length] + junk)
    with Journal(path, "race") as journal:
        journal.ended(record(TWO))
    assert Journal(path, "race").recovered.records[TWO.id] == record(TWO)


def test_a_folder_that_cannot_be_made_costs_only_the_journal(tmp_path):
    (tmp_path / "file").touch()
    with Journal(tmp_path / "file" / "key.journal", "terms") as journal:
        journal.ended(record(ONE))
    journal.discard()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
