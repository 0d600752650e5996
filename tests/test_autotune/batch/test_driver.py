"""The driver and its files, over real tuning in this process. `test_processes.py` has the processes."""

import dataclasses
import json
import threading

import pytest
import torch

from autotune import Space, autotune
from autotune.base.errors import BadInput
from autotune.batch import Column, driver
from autotune.batch.loading import OpSource
from autotune.batch.messages import Lost, Plan
from autotune.batch.output import Output, ProfileFile
from autotune.batch.shapes import read_shapes
from autotune.batch.tuner import ShapeTuner
from autotune.cli import main
from autotune.store import query
from autotune.tuning.policy import supervising
from profiler import device
from tests.test_autotune.batch import ops
from tests.test_autotune.batch.running import begun, column, rows_in, write_shapes


class HerePool:
    """`models` names the CPU of each worker. `loses(worker, M)` says when one is lost."""

    can_grow = is_starting = False

    def __init__(self, plan, monkeypatch, models, loses):
        self._plan, self._monkeypatch, self._models, self._loses = plan, monkeypatch, models, loses
        self._tuners = {}
        self._replies = [(worker, self._tuner(worker).group) for worker in range(len(models))]

    def _tuner(self, worker):
        self._monkeypatch.setattr(device, "_cpu_name", lambda: self._models[worker])
        if worker not in self._tuners:
            self._tuners[worker] = ShapeTuner(self._plan, "cpu", 1)
        return self._tuners[worker]

    def send(self, worker, shape):
        tuner = self._tuner(worker)
        with supervising(retune=self._plan.retune, **tuner.changes) as resolutions:
            lost = self._loses(worker, shape[0])
            self._replies.append((worker, Lost("unplugged") if lost else tuner.tune(shape, resolutions)))

    def replies(self, timeout):
        replies, self._replies = self._replies, []
        return replies

    def close(self):
        pass


@pytest.fixture
def run(folder, monkeypatch):
    def run(sizes, op="Double", out="tuned.csv", models="A", loses=lambda *_: False, retune=False, **changes):
        source, profile = OpSource(ops.__name__, op), ProfileFile(folder / "profile.csv")
        plan = Plan(source=source, devices=["cpu"], changes={"isolate": False, **changes}, wants_trials=True)
        shapes = [(*size, "float32") if isinstance(size, tuple) else (size, 8, "float32") for size in sizes]
        work = driver.Driver(source.load(), shapes, Output(folder / out, source.load()), profile, retune=retune)
        (folder / "shapes").unlink(missing_ok=True)
        work.run(HerePool(dataclasses.replace(plan, retune=retune), monkeypatch, models, loses))
        return work.summary

    return run


def sizes_begun(folder):
    return sorted(size for size, _, _ in begun(folder))


def test_a_row_has_the_device_the_shape_the_winner_and_its_rates(run):
    run([6])
    [row] = rows_in("tuned.csv")
    expected = {"format": "1", "kernel": "double", "device": "A", "M": "6", "N": "8", "dtype": "float32"}
    expected |= {"config_id": "1", "BLOCK": "2", "us": "2.0", "tflops": "3.0", "gbps": "4.0", "checked": "reference"}
    assert row | expected == row
    assert json.loads(row["signature"]) == {"x.dtype": "float32", "M": 6, "N": 8}
    assert row["arch"] and int(row["num_cu"]) and float(row["error"]) == 0 and row["compiler"].startswith("torch")


def test_rows_are_in_the_ops_order_and_the_header_stays_however_often_it_is_updated(run, folder):
    run([(100, 9), (20, 9)])
    header = (folder / "tuned.csv").read_text().partition("\n")[0]
    run([(3, 10), (100, 9), (500, 8)])
    run([(3, 10)], retune=True)
    assert column("tuned.csv", "M") == [500, 20, 100, 3]
    assert (folder / "tuned.csv").read_text().partition("\n")[0] == header


def test_a_job_of_300_shapes_that_was_cut_off_at_200_does_the_last_100(run, folder, monkeypatch):
    def power_cut(worker, size):
        if size == 100:
            raise KeyboardInterrupt

    quickly = {"budget": 1, "strategy": "exhaustive", "check": False}
    with pytest.raises(KeyboardInterrupt):
        run(range(1, 301), loses=power_cut, **quickly)
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(folder / "another cache"))
    summary = run(range(1, 301), **quickly)
    assert (summary.already_done, sizes_begun(folder)) == (200, list(range(1, 101)))
    assert column("tuned.csv", "M") == list(range(1, 301))


def test_a_shape_that_fails_does_not_stop_the_rest_and_is_tried_again(run, folder):
    summary = run([1, ops.RAISES, ops.ALL_WRONG, 999])
    assert column("tuned.csv", "M") == [1, 999]
    assert "no working config" in summary.failures[0]
    assert "M=902, N=8, dtype=float32: MemoryError" in summary.failures[1]
    run([1, ops.RAISES, 999])
    assert sizes_begun(folder) == [ops.RAISES]


@pytest.mark.parametrize("configs", [Space(BLOCK=[2]), Space(BLOCK=[2, 4]).where(lambda BLOCK, M: BLOCK <= M)])
def test_a_config_with_no_rival_and_no_check_is_tried_like_any_other(run, monkeypatch, configs):
    kernel = autotune(configs, key=["M", "N"], do_bench=ops.scripted)(ops.double)
    monkeypatch.setattr(ops.Double, "kernels", (kernel,))
    run([2, 3])
    assert column("tuned.csv", "M") == [2, 3]


def test_an_op_that_calls_no_kernel_fails(run):
    assert "called none of its kernels" in run([1], op="Idle").failures[0]


@pytest.mark.parametrize("out", ["tuned.csv", "tuned.tsv", "tuned.json"])
def test_shapes_in_one_bucket_share_a_row_and_all_count_as_done(run, folder, out):
    run([5, 7, 9], op="Bucketed", out=out)
    run([6], op="Bucketed", out=out)
    assert len(Output(folder / out, ops.Bucketed())) == 2
    assert [size for size, *_ in read_shapes(folder / out, ops.Bucketed())] == [7, 5, 6, 9]
    assert run([5, 6, 7, 9], op="Bucketed", out=out).already_done == 4


def test_a_cached_time_that_may_be_another_shapes_gives_no_rate(run):
    run([7], op="Bucketed")
    run([5], op="Bucketed", out="second.csv")
    run([8], out="third.csv")
    rates = [column(name, "tflops", str) for name in ("tuned.csv", "second.csv", "third.csv")]
    assert rates == [["3.5"], [""], ["4.0"]]


@pytest.mark.parametrize("cell", ["code", "revision", "terms"])
def test_a_stale_row_is_replaced(run, folder, cell):
    run([1, 2])
    text, old = (folder / "tuned.csv").read_text(), rows_in("tuned.csv")[0][cell]
    (folder / "tuned.csv").write_text(text.replace(f",{old}", ",stale", 1))
    run([1, 2])
    assert sizes_begun(folder) == [1] and (folder / "tuned.csv").read_text() == text


@pytest.mark.parametrize("rule", ["pow2", [6], lambda M: M // 4])
def test_shapes_are_tuned_again_when_the_buckets_change(run, monkeypatch, rule):
    for buckets in [8], rule:
        kernel = autotune(Space(BLOCK=[1, 2]), buckets={"M": buckets}, **ops.OPTIONS)(ops.double)
        monkeypatch.setattr(ops.Double, "kernels", (kernel,))
        assert run([3, 7]).tuned == 2
    assert column("tuned.csv", "M") == [3, 7]


def test_shapes_are_tuned_again_when_the_op_makes_other_inputs(run, monkeypatch):
    def in_half(self, shape, device):
        ops.exact(torch.ones(4).half(), shape.M, shape.N)

    run([1])
    monkeypatch.setattr(ops.Double, "run", in_half)
    run([1])
    assert [json.loads(signature)["x.dtype"] for signature in column("tuned.csv", "signature", str)] == ["float16"]


def test_a_profile_and_a_tuned_file_are_not_taken_for_each_other(run, folder):
    run([1])
    before = [(folder / name).read_text() for name in ("tuned.csv", "profile.csv")]
    with pytest.raises(BadInput, match="is a profile, not a tuned file"):
        run([1], out="profile.csv")
    with pytest.raises(BadInput, match="is a tuned file, not a profile"):
        ProfileFile(folder / "tuned.csv")
    assert main(["export", "profile.csv"]) == main(["export", "profile.csv", "--append"]) == 2
    assert [(folder / name).read_text() for name in ("tuned.csv", "profile.csv")] == before


def test_an_export_keeps_the_rows_of_two_ops_that_share_a_kernel(run, monkeypatch):
    run([1])
    monkeypatch.setattr(ops.Double, "name", "Twin")
    run([1])
    main(["export", "tuned.csv", "--append"])
    assert column("tuned.csv", "op", str) == ["Double", "Twin"]


def test_an_exported_row_that_lacks_part_of_the_shape_warns_as_input(run, folder, monkeypatch, logged):
    run([1])
    main(["export", "exported.csv"])
    monkeypatch.setattr(ops.Double, "columns", (*ops.Double.columns, Column("stride", default=2)))
    assert read_shapes(folder / "exported.csv", ops.Double()) == [(1, 8, "float32", 2)]
    assert "tuned with stride=2" in logged()[-1]


def test_a_stale_row_of_a_kernel_that_the_op_no_longer_calls_goes(run, folder):
    run([1])
    text = (folder / "tuned.csv").read_text()
    (folder / "tuned.csv").write_text(text.replace(",double,", ",renamed,"))
    run([1])
    assert (folder / "tuned.csv").read_text() == text


def test_a_row_from_run_replaces_an_exported_one_and_outlasts_another_export(run, folder):
    run([1], out="first.csv")
    main(["export", "tuned.csv"])
    run([1])
    main(["export", "tuned.csv", "--append"])
    assert [(row["op"], row["tflops"]) for row in rows_in("tuned.csv")] == [("Double", "0.5")]


def test_a_larger_budget_resumes_tuning(run):
    run([1], budget=1, strategy="exhaustive")
    assert column("tuned.csv", "BLOCK") == [1]
    run([1], budget=2, strategy="exhaustive")
    assert column("tuned.csv", "BLOCK") == [2]


def test_other_devices_other_ops_and_the_users_notes_are_kept(run, folder):
    run([1], models="B")
    run([1], op="Bucketed")
    header, *lines = (folder / "tuned.csv").read_text().splitlines()
    (folder / "tuned.csv").write_text("\n".join(["# reviewed", f"{header},owner", *(f"{line},ml" for line in lines)]))
    run([1])
    kept = [(row["op"], row["device"], row["owner"]) for row in rows_in("tuned.csv")]
    assert kept == [("Bucketed", "A", "ml"), ("Double", "A", ""), ("Double", "B", "ml")]
    assert (folder / "tuned.csv").read_text().startswith("# reviewed\n")


def test_a_file_with_rows_of_a_newer_format_is_left_alone(run, folder):
    run([1])
    (folder / "tuned.csv").write_text(newer := (folder / "tuned.csv").read_text().replace("\n1,", "\n2,"))
    with pytest.raises(BadInput, match="line 2: it has format 2"):
        run([2])
    assert (folder / "tuned.csv").read_text() == newer


def test_every_model_of_device_gets_every_shape_once(run, folder):
    assert run([1, 2, 3], models="ABA").tuned == 6
    assert [row["M"] + row["device"] for row in rows_in("tuned.csv")] == ["1A", "1B", "2A", "2B", "3A", "3B"]
    assert sizes_begun(folder) == [1, 1, 2, 2, 3, 3]


def test_a_shape_that_keeps_losing_workers_is_given_up(run):
    summary = run([1, 2], models="AAAA", loses=lambda worker, size: size == 2)
    assert column("tuned.csv", "M") == [1] and "3 workers were lost" in summary.failures[0]


def test_shapes_fail_when_the_last_worker_of_their_model_is_lost(run):
    summary = run([1, 2], models="AB", loses=lambda worker, size: worker == 1)
    assert column("tuned.csv", "device", str) == ["A", "A"]
    assert len(summary.failures) == 2 and "no worker with B" in summary.failures[0]


def test_a_worker_that_never_starts_does_not_hold_up_the_end(run, monkeypatch):
    monkeypatch.setattr(HerePool, "is_starting", True)
    monkeypatch.setattr(driver, "_TIMEOUT_SECONDS", 0.1)
    summary = run([1, 2])
    assert summary.tuned == 2 and "did not start" in summary.failures[0]


def test_writers_of_one_file_lose_nothing(folder):
    plan = Plan(source=OpSource(ops.__name__, "Double"), devices=["cpu"], changes={"isolate": False, "check": False})
    tuner = ShapeTuner(plan, "cpu", 1)
    with supervising(**tuner.changes) as resolutions:
        found = {size: tuner.tune((size, 8, "float32"), resolutions).results for size in range(1, 41)}

    def write(output, sizes):
        for size in sizes:
            output.add(tuner.group, (size, 8, "float32"), found[size])
            output.save()

    jobs = [(Output(folder / "tuned.csv", ops.Double()), range(first, 41, 4)) for first in range(1, 5)]
    threads = [threading.Thread(target=write, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert column("tuned.csv", "M") == list(range(1, 41))
    assert not list(folder.glob(".*"))


def test_the_profile_gets_every_trial_once_under_one_header(run, folder):
    run([5, 7], op="Bucketed")
    with open("profile.csv", "a") as file:
        file.write('1,Double,double,"cut sh')
    run([ops.ALL_WRONG])
    trials = sorted((row["M"], row["BLOCK"], row["us"], row["status"]) for row in rows_in("profile.csv"))
    assert trials[:4] == [
        ("7", "1", "3.0", "ok"),
        ("7", "2", "2.0", "ok"),
        ("7", "3", "-1", "wrong"),
        ("7", "4", "4.0", "ok"),
    ]
    assert trials[4:] == [("903", str(block), "-1", "wrong") for block in range(1, 5)]


def test_the_commands_options_reach_the_measurement(folder, cache, monkeypatch):
    def pool(plan, scheduler):
        plan = dataclasses.replace(plan, changes={**plan.changes, "isolate": False})
        return HerePool(plan, monkeypatch, "A", lambda *_: False)

    monkeypatch.setattr("autotune.cli.run._pool", pool)
    write_shapes(folder, [1])
    assert main(f"run {ops.__name__}:Clocked -i shapes.csv -o t.csv --budget 2 --warmup 0 --iters 3".split()) == 0
    [(_, entry)] = query.entries(cache)
    assert (entry.timer, len(entry.records)) == ("warmup_iters=0,iters=3", 2)


def test_a_header_and_no_shapes_gives_a_header_and_no_rows(folder):
    write_shapes(folder, [])
    assert main(f"run {ops.__name__}:Double -i shapes.csv -o t.csv".split()) == 0
    assert (folder / "t.csv").read_text().startswith("format,") and rows_in("t.csv") == []


def test_progress_has_the_time_left(run, capsys):
    run([1, 2, 3])
    assert "1/3 shapes, about 0:" in capsys.readouterr().err
