import pytest

import hookbus
from hookbus.records import Scalars
from support import trackers


def test_a_point_that_a_crash_tore_is_mended_by_its_replay(tmp_path):
    """Aim stores a point's step last, and its reader pairs steps and values by position."""
    import aim

    from hookbus_aim.writer import RunWriter

    run = aim.Run(repo=str(tmp_path), system_tracking_interval=None, capture_terminal_logs=False)
    points = [Scalars({"x": float(step)}, step=step, time=step + 0.5) for step in range(1, 9)]
    for point in points[:4]:
        RunWriter(run, {}).write([point])
    (sequence,) = run._tracker.sequence_infos.values()
    del sequence.step_view.tree[sequence.step_hash_fn(4)]
    for point in points:
        RunWriter(run, {}).write([point])
    (metric,) = run.metrics()
    steps, (values, *_) = metric.data.items_list()
    run.close()
    assert sorted(zip(steps, values, strict=True)) == [(step, step) for step in range(1, 9)]


@pytest.mark.parametrize("nearest", ["project", "project/experiments"])
def test_the_default_repository_is_the_one_that_aim_finds(nearest, tmp_path, monkeypatch):
    import aim

    (deep := tmp_path / "project/experiments/monday").mkdir(parents=True)
    for folder in {"project", nearest}:
        aim.Repo(str(tmp_path / folder), init=True).close()
    monkeypatch.chdir(deep)
    assert aim.Repo.default_repo_path() == str(tmp_path / nearest)
    with hookbus.Bus(["aim"], strict=True) as bus:
        bus.log({"x": 0.5}, 1)
    assert trackers.read_one("aim", tmp_path / nearest).scalars["x"] == [(1, 0.5)]
    assert not (deep / ".aim").exists()
