from hookbus.records import Scalars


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
