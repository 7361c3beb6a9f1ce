"""`include`, `exclude`, `rename` and `every`, which any sink takes."""

import json
import math
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hookbus
from hookbus._delivery.selection import Selector
from hookbus._journal.cursors import Selection, Window
from hookbus.records import Scalars
from hookbus.testing import RecordingSink, Task
from support import processes, trackers
from support.rigs import ignite_rig
from support.runs import steps, train, values
from support.sinks import file_sink


def test_a_real_tracker_gets_means_under_new_names_and_the_journal_keeps_all(tmp_path):
    options = {"every": 5, "exclude": ["optim/*", "weights/*"], "rename": {"val/loss": "val_loss"}}
    sinks = [hookbus.sink("tensorboard", **options), whole := RecordingSink()]
    bus = train(ignite_rig(Task(), tmp_path), hookbus.Watch(8, log="weights"), sinks=sinks)
    found, losses = trackers.read_one("tensorboard", tmp_path), values(bus, "train/loss")
    means = [sum(losses[i : i + 5]) / len(losses[i : i + 5]) for i in range(0, 16, 5)]
    assert found.scalars["train/loss"] == list(
        zip((5, 10, 15, 16), map(pytest.approx, means), strict=True)
    )
    assert found.scalars["epoch"] == [(5, 0), (10, 1), (15, 1), (16, 1)]
    assert [step for step, _ in found.scalars["val_loss"]] == [8, 16]
    assert [step for step, _ in found.scalars["grad/norm"]] == [8, 16]
    assert set(found.scalars) == {"train/loss", "epoch", "val_loss", "grad/norm"}
    assert not any(kind == "histograms" for kind, _ in found.media)
    assert len(whole.scalars["optim/lr"]) == len(steps(bus, "optim/lr")) == 16


def test_a_live_sink_takes_them_too_and_results_are_never_thinned():
    sink = RecordingSink()
    options = {"every": 4, "include": ["val/*", "x", "y", "sparse"], "rename": {"x": "y"}}
    Path("notes").write_text("")
    with hookbus.Bus([hookbus.sink(sink, **options)], config={"a": 1}, strict=True) as bus:
        for step in range(1, 7):
            bus.log({"x": step, "y": math.inf, "val/f1": step, "other": 0, "note": "text"}, step)
            bus.log({"sparse": step} if step % 2 else {}, step)
        bus.log_artifact("notes")
    assert sink.scalars == {
        "y": [(4, 2.5), (6, 5.5)],
        "y_original": [(4, math.inf), (6, math.inf)],
        "val/f1": [(step, step) for step in range(1, 7)],
        "sparse": [(1, 1), (3, 3), (5, 5)],
    }
    assert {record.kind for record in sink.records} == {"scalars", "params", "artifact", "status"}
    assert len({record.id for record in sink.records}) == len(sink.records)


@given(
    st.lists(
        st.tuples(st.integers(-2, 3), st.sets(st.sampled_from("abc"), min_size=1)), max_size=30
    ),
    st.integers(2, 6),
    st.integers(1, 7),
)
def test_a_restart_between_any_two_batches_loses_and_doubles_nothing(lines, every, size):
    records, step = [], 5
    for index, (move, names) in enumerate(lines):
        step = max(step + move, 1)
        numbers = dict.fromkeys(sorted(names), float(index))
        records.append(Scalars(numbers, True, step=step, time=index, id=index * 50))

    def delivered(size):
        sent, windows = [], {}
        for start in range(0, len(records), size):
            sent += Selector(Selection(every=every)).apply(records[start : start + size], windows)
            windows = msgspec.json.decode(msgspec.json.encode(windows), type=dict[str, Window])
        sent += Selector(Selection(every=every)).flush(windows)
        return sorted((n, r.step, r.time, v) for b in sent for r in b for n, v in r.values.items())

    assert delivered(size) == delivered(100)
    for name in "abc":  # Each name's last value is in a mean.
        times = [record.time for record in records if name in record.values]
        assert [
            time for n, _, time, _ in delivered(size) if n == name and time in times[-1:]
        ] == times[-1:]


def test_a_killed_runs_last_window_is_sent_and_sync_keeps_the_filters(tmp_path):
    source = """
        import os, hookbus
        from support.sinks import file_sink
        bus = hookbus.Bus([file_sink(every=4)])
        for step in range(1, 7):
            bus.log({"x": step}, step)
        bus.flush()
        os._exit(0)
    """
    processes.run(source)
    processes.wait_for(Path("points.status").exists)
    points = list(map(json.loads, Path("points.jsonl").read_text().splitlines()))
    assert points == [[4, {"x": 2.5}], [6, {"x": 5.5}]]
    processes.hookbus_command("sync", "latest", "--to", "tensorboard", "-o", "every:=3")
    with hookbus.Bus([hookbus.sink("tensorboard", every=3)], resume="latest"):
        pass
    with hookbus.Bus(resume="latest", sinks=[]) as bus:
        for step in (7, 8, 9):
            bus.log({"x": step}, step)
    processes.hookbus_command("sync", "latest", "--to", "tensorboard")
    assert trackers.read_one("tensorboard", tmp_path).scalars["x"] == [(3, 2), (6, 5), (9, 8)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"include": [1]}, "include must be a glob"),
        ({"rename": {"a": "c", "b": "c"}}, "all differ"),
        ({"exclud": []}, "Did you mean 'exclude'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    for make in (file_sink, lambda **given: hookbus.sink(RecordingSink(), **given)):
        with pytest.raises(hookbus.SetupError, match=message):
            make(**options)
