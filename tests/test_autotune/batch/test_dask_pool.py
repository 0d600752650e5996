import itertools
import os
import shutil
import signal
import textwrap

import pytest

from autotune.store import query
from tests.local_cluster import local_cluster
from tests.test_autotune.batch.running import (
    OPS,
    ROOT,
    arguments,
    begun,
    column,
    is_dead,
    start,
    wait_for,
    write_shapes,
)
from tests.test_autotune.batch.test_limiting import OP, RUN

pytest.importorskip("distributed")


@pytest.fixture
def cluster(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("TIMING_SECONDS", "0.03")
    with local_cluster(0, folder) as cluster:
        yield cluster


def test_a_killed_workers_shape_is_tuned_elsewhere_and_no_row_is_lost_or_doubled(folder, cluster, cache):
    write_shapes(folder, range(1, 9))
    (folder / "hold-8").touch()
    shutil.copy(OPS, folder / "mine.py")
    process = start(folder, arguments("--scheduler", cluster.scheduler_address, op="mine.py:Double"))
    try:
        assert "taking dtype=float32" in process.stdout.readline()
        assert "waiting for workers" in process.stdout.readline()
        (folder / "mine.py").unlink()  # The nodes share no file system with the driver.
        cluster.scale(2)
        _, tuner, node = wait_for(lambda: next((shape for shape in begun(folder) if shape[0] == 8), None), process)
        os.kill(node, signal.SIGKILL)
        wait_for(lambda: is_dead(tuner))
        (folder / "hold-8").unlink()
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0 and "8 tuned" in output, output
    assert column("tuned.csv", "M") == list(range(1, 9))
    assert sorted(size for size, *_ in begun(folder)) == [*range(1, 9), 8]
    assert len(list(query.entries(cache))) == 8
    timings = sorted(tuple(map(float, line.split())) for line in (folder / "timings").read_text().splitlines())
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(timings))  # They share one CPU.
    wait_for(lambda: all(is_dead(pid) for _, pid, _ in begun(folder)))


def test_max_configs_times_the_candidates_on_a_cluster(folder, cluster):
    (folder / "limited_op.py").write_text(textwrap.dedent(OP))
    (folder / "shapes.csv").write_text("n\n1\n3\n6\n9\n12\n")
    cluster.scale(2)
    process = start(folder, [*RUN, "--max-configs", "2", "--scheduler", cluster.scheduler_address])
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    kept = set(blocks := column("tuned.csv", "BLOCK"))
    assert len(kept) == 2
    assert [abs(block - n) for block, n in zip(blocks, (1, 3, 6, 9, 12), strict=True)] == [
        min(abs(block - n) for block in kept) for n in (1, 3, 6, 9, 12)
    ]
