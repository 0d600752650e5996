import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.source import FileConflict
from autotune.source.backup import LARGEST_FILE_BYTES, FileGuard
from autotune.source.rewrite import Header

ORIGINAL, CANDIDATE = b"#define X 1024\n", b"#define X 8\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.h").write_bytes(ORIGINAL)
    return tmp_path / "a.h"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_child(action):
    """The exit status of a forked process that does this and then dies without unwinding."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


FORMS = ["#define {} {}", "# define {}\t\\\n {} // é", "static const int {} = {}, Z = 0;", "constexpr auto {}{{{}}};"]
NOISE = [
    "",
    "// #define P0 1",
    "/* const int P1 = 2;\n*/",
    'f("#define P0 3 /*");',
    "#if 0\n#define P2 4\n#endif",
    "\f",
]
VALUES = st.integers(-9, 10**6) | st.sampled_from(["(1 << 4)", "f(1, 2)", '"é;"', "A<1, 2>::n", "0x10u"])


@settings(max_examples=40)
@given(
    lines=st.lists(st.tuples(st.sampled_from(NOISE), st.sampled_from(FORMS), VALUES, VALUES), min_size=1, max_size=5),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"]),
    mode=st.sampled_from([0o644, 0o600, 0o755, 0o444]),
)
def test_rewriting_then_restoring_is_the_identity(lines, line_end, encoding, mode):
    def saved(values):
        parts = [f"{noise}\n{form.format(name, values[name])}" for name, (noise, form, *_) in named.items()]
        return "\n".join(["// é", *parts]).replace("\n", line_end).encode(encoding)

    named = {f"P{number}": line for number, line in enumerate(lines)}
    old, new = ({name: line[which] for name, line in named.items()} for which in (2, 3))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "a.h")
        file.write_bytes(saved(old))
        file.chmod(mode)
        with FileGuard(file) as guard:
            guard.write(Header("a.h", guard.original, [(name, []) for name in new]).content(new))
            assert file.read_bytes() == saved(new)
            assert Header("a.h", file.read_bytes(), [(name, []) for name in old]).content(old) == saved(old)
        assert contents(file.parent) == {"a.h": saved(old)} and file.stat().st_mode & 0o777 == mode


def test_links_stay_links(file, tmp_path):
    (tmp_path / "soft.h").symlink_to("a.h")
    os.link(file, tmp_path / "hard.h")
    with FileGuard(tmp_path / "soft.h") as guard:
        guard.write(CANDIDATE)
        guard.keep()
    assert os.readlink(tmp_path / "soft.h") == "a.h"
    assert contents(tmp_path) == dict.fromkeys(["a.h", "soft.h", "hard.h"], CANDIDATE)


def test_a_link_that_an_editor_replaces_is_left_and_its_target_restored(file, tmp_path):
    (link := tmp_path / "soft.h").symlink_to("a.h")
    with pytest.raises(FileConflict, match="no longer leads to"), FileGuard(link) as guard:
        guard.write(CANDIDATE)
        link.unlink()
        link.write_bytes(b"mine")
        guard.write(b"next")
    assert contents(tmp_path) == {"a.h": ORIGINAL, "soft.h": b"mine"}


def test_a_read_only_file_is_tuned_by_its_owner_and_stays_read_only():
    def as_a_plain_user():
        if os.geteuid() == 0:  # Permissions do not bind root.
            os.chown(folder, 65534, -1)
            os.seteuid(65534)
        file.write_bytes(ORIGINAL)
        file.chmod(0o400)
        with FileGuard(file) as guard:
            guard.write(CANDIDATE)
            assert file.read_bytes() == CANDIDATE and guard.backup.stat().st_mode & 0o777 == 0o400
        os.chmod(folder, 0o500)
        with pytest.raises(OSError, match="cannot keep a backup"), FileGuard(file) as guard:
            guard.write(CANDIDATE)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "a.h")
        assert in_child(as_a_plain_user) == 0
        assert contents(file.parent) == {"a.h": ORIGINAL} and file.stat().st_mode & 0o777 == 0o400


def test_a_file_that_cannot_be_written_gets_no_backup_left_beside_it(file, monkeypatch):
    def as_if_it_were_anothers(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr("autotune.source.backup._open_to_write", as_if_it_were_anothers)
    with pytest.raises(PermissionError) as caught, FileGuard(file) as guard:
        guard.write(CANDIDATE)
    assert contents(file.parent) == {"a.h": ORIGINAL} and "restore" not in str(caught.value)


def test_make_sees_every_write_and_the_restore_however_soon_they_follow_a_build(file, tmp_path):
    def is_up_to_date():
        return subprocess.run(["make", "-q"], cwd=tmp_path).returncode == 0

    (tmp_path / "Makefile").write_text("out: a.h\n\ttouch out\n")
    with FileGuard(file) as guard:
        for number in range(10):
            (tmp_path / "out").touch()
            guard.write(b"%d" % number)
            assert not is_up_to_date()
        (tmp_path / "out").touch()
        assert is_up_to_date()
    assert not is_up_to_date()


def test_a_write_waits_for_the_next_tick_of_a_coarse_clock(file, monkeypatch):
    tick, fstat = 300_000_000, os.fstat
    with FileGuard(file) as guard, monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda fd: types.SimpleNamespace(st_mtime_ns=fstat(fd).st_mtime_ns // tick * tick))
        for _ in range(2):
            file.touch()
            built = file.stat().st_mtime_ns
            guard.write(CANDIDATE)
            assert built // tick < file.stat().st_mtime_ns // tick <= time.time_ns() // tick


def test_death_before_any_step_is_recovered_from(file):
    def tune_until(step):
        def die_in_time(frame, event, function):
            touches_files = event == "c_call" and function.__name__ in ("open", "write", "truncate", "unlink")
            if touches_files and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        steps = itertools.count()
        sys.setprofile(die_in_time)
        with FileGuard(file) as guard:
            guard.write(CANDIDATE)
            guard.write(b"#define X 1000000\n")

    left = set()
    for step in itertools.count():
        status = in_child(lambda step=step: tune_until(step))
        left.add(file.read_bytes())
        with FileGuard(file) as guard:
            assert guard.original == ORIGINAL and contents(file.parent) == {"a.h": ORIGINAL}
        if status != -signal.SIGKILL:
            break
    assert status == 0 and CANDIDATE + b"24\n" in left  # Between a write and its truncation.


def test_a_ledger_of_format_1_is_read(tmp_path, logged):
    shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "tree")
    with FileGuard(tmp_path / "tree" / "a.h"):
        assert contents(tmp_path / "tree") == {"a.h": ORIGINAL}
    assert logged()[0].startswith("recovered")


@pytest.mark.parametrize(
    ("name", "old", "new", "error"),
    [
        ("a.h.autotune-ledger", b'"format": 1', b'"format": 2', "from another release"),
        ("a.h.autotune-ledger", b"{", b"?", "was changed"),
        ("a.h.autotune-backup", b"1024", b"10", "autotune-backup has changed"),
        ("a.h", b"X 8", b"X 1000", "was changed"),  # To what an earlier candidate was.
    ],
)
def test_recovery_in_doubt_touches_neither_file(tmp_path, name, old, new, error):
    tree = shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "tree")
    (tree / name).write_bytes((tree / name).read_bytes().replace(old, new))
    before = contents(tree)
    with pytest.raises(FileConflict, match=error), FileGuard(tree / "a.h"):
        pass
    assert all((tree / name).read_bytes() == before[name] for name in ("a.h", "a.h.autotune-backup"))


def test_a_backup_that_is_gone_is_told_of(tmp_path, logged):
    tree = shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "tree")
    (tree / "a.h.autotune-backup").unlink()
    with FileGuard(tree / "a.h"):
        assert contents(tree) == {"a.h": CANDIDATE} and "its backup is gone" in logged()[0]


def test_a_checkout_during_a_run_leaves_nothing(file):
    with pytest.raises(FileConflict, match="was changed"), FileGuard(file) as guard:
        guard.write(CANDIDATE)
        file.write_bytes(ORIGINAL)
        guard.write(b"next")
    assert contents(file.parent) == {"a.h": ORIGINAL}


def test_a_deleted_file_stays_deleted_and_its_backup_is_kept(file):
    with pytest.raises(FileConflict, match="autotune-backup"), FileGuard(file) as guard:
        guard.write(CANDIDATE)
        file.unlink()
    assert contents(file.parent) == {"a.h.autotune-backup": ORIGINAL}


def test_a_backup_and_ledger_that_the_build_cleans_away_are_made_again(file):
    def clean_then_die():
        guard = FileGuard(file).__enter__()
        guard.write(CANDIDATE)
        for stray in file.parent.glob("*.autotune-*"):
            stray.unlink()
        guard.write(b"next")

    assert in_child(clean_then_die) == 0
    with FileGuard(file):
        assert contents(file.parent) == {"a.h": ORIGINAL}


def test_a_file_saved_again_by_renaming_is_still_locked(file, tmp_path):
    with FileGuard(file) as guard:
        guard.write(CANDIDATE)
        Path(shutil.copy(file, tmp_path / "draft")).replace(file)
        with pytest.raises(FileConflict, match="another run"), FileGuard(file):
            pass
    assert contents(tmp_path) == {"a.h": ORIGINAL}


@pytest.mark.parametrize("room", [4, 100, 1000])
def test_a_disk_that_fills_leaves_the_original(file, room):
    def write_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)), FileGuard(file) as guard:
            guard.write(CANDIDATE * 200)

    assert in_child(write_too_much) == 0
    assert contents(file.parent) == {"a.h": ORIGINAL}


def test_a_huge_file_or_a_pipe_is_refused_at_once(file, tmp_path):
    os.truncate(file, LARGEST_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe")
    for name, error in ("a.h", "larger than 8 MiB"), ("pipe", "not a regular file"), ("gone", "does not exist"):
        with pytest.raises(ValueError, match=error), FileGuard(tmp_path / name):
            pass
