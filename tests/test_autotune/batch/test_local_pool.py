import pytest

from autotune.batch import local_pool
from autotune.batch.messages import Plan
from autotune.cli import main
from tests.test_autotune.batch import ops
from tests.test_autotune.batch.running import arguments, begun, column, is_dead, rows_in, start, wait_for, write_shapes


def test_after_kill_9_the_workers_are_gone_and_the_same_command_does_what_is_left(folder, monkeypatch, capsys):
    write_shapes(folder, range(1, 10))
    (folder / "hold-3").touch()
    first = start(folder, arguments())
    try:
        wait_for(lambda: (folder / "tuned.csv").exists() and len(rows_in(folder / "tuned.csv")) == 6, first)
        wait_for(lambda: len(begun(folder)) == 7, first)
    finally:
        first.kill()
    wait_for(lambda: is_dead(begun(folder)[-1][1]))
    first.communicate(timeout=120)  # Which ends when every process that has its output is gone.

    (folder / "hold-3").unlink()
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(folder / "another cache"))
    assert main(arguments()) == 0
    assert "3 tuned, 6 done before, 0 failed" in capsys.readouterr().out
    assert [size for size, *_ in begun(folder)[7:]] == [3, 2, 1]
    assert column("tuned.csv", "M") == list(range(1, 10))


def test_crashes_and_hangs_cost_only_themselves_and_are_listed(folder, capsys):
    write_shapes(folder, [1, ops.CRASHES, ops.BAD_CONFIGS])
    assert main(arguments("--timeout", "2", "--profile-file", "profile.csv")) == 1
    output = capsys.readouterr().out
    assert "M=905, N=8, dtype=float32: the process died of signal 11" in output
    assert "fault in double with BLOCK=1" in output and "timeout in double with BLOCK=4" in output
    assert (column("tuned.csv", "M"), column("tuned.csv", "BLOCK")) == ([1, ops.BAD_CONFIGS], [2, 2])
    times = {row["BLOCK"]: row["us"] for row in rows_in("profile.csv") if row["M"] == str(ops.BAD_CONFIGS)}
    assert times == {"1": "inf", "2": "2.0", "3": "-1", "4": "inf"}


@pytest.mark.parametrize(
    ("gpus", "load_factor", "expected"),
    [
        (None, 1, [0, 1, 2, 3]),
        ([3, 1], 2, [3, 1, 3, 1]),
        (None, 0.5, [0, 1]),
        (None, 0.01, [0]),
        ([0, 2], 1.5, [0, 2, 0]),
    ],
)
def test_the_load_factor_shares_out_the_chosen_gpus(monkeypatch, gpus, load_factor, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    plan = Plan(source=None, devices=["cuda"], changes={}, gpus=gpus, load_factor=load_factor)
    assert list(map(str, local_pool.workers_for(plan))) == [f"GPU {gpu}" for gpu in expected]


@pytest.mark.parametrize(
    ("hip", "visible", "expected"),
    [
        (None, {}, ["0", "1"]),
        (None, {"CUDA": "4, 6"}, ["4", "6"]),
        (None, {"CUDA": "GPU-a,GPU-b,absent"}, ["GPU-a", "GPU-b"]),
        (None, {"HIP": "5"}, ["0", "1"]),
        ("7.0", {"HIP": "2,0", "CUDA": "0,1"}, ["2", "0"]),
        ("7.0", {"ROCR": "4,5"}, ["0", "1"]),
        ("7.0", {"ROCR": "4,5", "CUDA": "1"}, ["1"]),
    ],
)
def test_a_worker_sees_only_its_own_among_the_visible_gpus(monkeypatch, hip, visible, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.version.hip", hip)
    monkeypatch.setattr("os.environ", {f"{name}_VISIBLE_DEVICES": value for name, value in visible.items()})
    workers = local_pool.workers_for(Plan(source=None, devices=["cuda"], changes={}))
    variable = "HIP_VISIBLE_DEVICES" if hip else "CUDA_VISIBLE_DEVICES"
    assert [local_pool._environment(gpu, 1)[variable] for gpu in range(len(workers))] == expected


@pytest.mark.parametrize(
    ("gpu", "given", "expected"),
    [
        (None, {}, ("PASSIVE", None)),
        (0, {}, ("PASSIVE", "3")),
        (0, {"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "8"}, ("ACTIVE", "8")),
    ],
)
def test_workers_do_not_crowd_the_cores_unless_told_to(monkeypatch, gpu, given, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("os.environ", given)
    environment = local_pool._environment(gpu, threads=3)
    assert (environment["OMP_WAIT_POLICY"], environment.get("OMP_NUM_THREADS")) == expected
