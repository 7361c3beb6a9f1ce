"""A real MLflow server, behind a relay that fails."""

import shlex
import signal
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import hookbus
from hookbus.testing import RecordingSink
from hookbus_torch import TorchLoop
from support import processes, trackers
from support.sinks import delivered_steps, file_sink


def on_server(url, name):
    (found,) = (run for run in trackers.read_mlflow(url) if run.name == name)
    return found


@contextmanager
def never_waiting():
    """Fail if this thread sleeps, waits for another thread or process, or uses a socket."""
    waits = []

    def note(frame, event, function):
        name = function.__qualname__ if event == "c_call" else frame.f_code.co_qualname
        if event in ("call", "c_call") and name.startswith(WAITING):
            waits.append(name)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert waits == []


WAITING = ("sleep", "socket.", "select", "Condition.wait", "Thread.join", "Popen.wait", "Future.")


def test_the_check_for_waiting_sees_a_flush():
    with hookbus.Bus([file_sink(pause=0.2)]) as bus:
        bus.log({"x": 1})
        with pytest.raises(AssertionError), never_waiting():
            bus.log({"x": 2})
            bus.flush()


@pytest.mark.parametrize("mode", ["down", "frozen", "slow"])
def test_no_step_waits_and_the_courier_catches_up(mode, relay, mlflow_url, caplog):
    relay.mode, other = mode, RecordingSink()
    sinks = [hookbus.sink("mlflow", tracking_uri=relay.url), other]
    with hookbus.Bus(sinks, name=mode, close_timeout=120) as bus:
        bus.log({})  # Starting a courier's thread waits for that thread.
        for flap in range(3):  # At open, then twice in mid-run.
            relay.mode = mode
            with never_waiting():
                for step in range(flap * 50, flap * 50 + 50):
                    bus.log({"x": step}, step)
            processes.wait_for(lambda last=step: other.scalars.get("x", [0])[-1] == (last, last))
            if mode == "down":
                processes.wait_for(lambda: "mlflow failed" in caplog.text)
            time.sleep(1)
            relay.mode = "slow" if mode == "slow" else "up"
            assert bus.flush()
    found, logged = on_server(mlflow_url, mode), hookbus.read_run(bus.path).scalars["x"]
    assert (found.scalars["x"], found.status) == ([(s, s) for s in range(150)], "finished")
    assert found.times["x"] == pytest.approx(logged.times, abs=0.002, rel=0)
    assert caplog.text.count("mlflow failed") == (mode == "down")


@pytest.mark.parametrize("mode", ["down", "frozen"])
def test_close_gives_up_and_the_command_that_it_prints_finishes(mode, relay, mlflow_url, caplog):
    relay.mode, name = mode, f"gave up {mode}"
    uri = relay.url.replace("//", "//user:made-up-password@")
    bus = hookbus.Bus([hookbus.sink("mlflow", tracking_uri=uri)], name=name, close_timeout=2)
    bus.log({"x": 1}, 1)
    assert bus.close() is False
    assert processes.couriers_of(None) == []
    relay.mode = "up"
    _, *words = shlex.split(caplog.text.rpartition("To finish, run: ")[2])
    assert "held a credential" in processes.hookbus_command(*words, code=1).stderr
    synced = processes.hookbus_command(*words, MLFLOW_TRACKING_URI=uri)
    found = on_server(mlflow_url, name)
    assert (found.scalars["x"], found.status) == ([(1, 1)], "finished")
    kept = "".join(file.read_text() for file in bus.path.rglob("*") if file.is_file())
    assert "made-up-password" not in kept + caplog.text + synced.stderr + synced.stdout


def test_a_reply_lost_after_the_server_committed_doubles_nothing(relay, mlflow_url):
    seen = set()

    def first_of_its_kind(request):
        line = request.partition(b" HTTP/")[0]
        writes = line.startswith((b"POST", b"PUT", b"PATCH")) and b"search" not in line
        return writes and line not in seen and not seen.add(line)

    relay.lose_reply, model = first_of_its_kind, torch.nn.Linear(1, 1)
    sink, picture = hookbus.sink("mlflow", tracking_uri=relay.url), hookbus.Image(np.eye(4))
    plugins = [hookbus.LogModel(registered_name="once")]
    with hookbus.Bus(
        [sink], plugins, name="lost replies", project="lost", close_timeout=120
    ) as bus:
        bus.log({"x": 1, "picture": picture, "table": hookbus.Table({"a": [1]})}, 1)
        list(bus.wrap(TorchLoop(model, torch.optim.SGD(model.parameters()))).train([0]))
    found = on_server(mlflow_url, "lost replies")
    client, run = found.raw
    assert relay.lost >= 10
    assert (found.scalars["x"], found.media["image", "picture"]) == ([(1, 1)], [1])
    (table,) = (path for path in found.files if path.startswith("tables/"))
    assert len(client.load_table(run.info.experiment_id, table)) == 1
    assert len(client.search_logged_models([run.info.experiment_id])) == 1
    assert len(client.search_model_versions("name = 'once'")) == 1


TRAINER = """
    import sys, time, hookbus
    from support.sinks import file_sink
    sinks = [hookbus.sink("mlflow", tracking_uri=sys.argv[1]), file_sink()]
    bus = hookbus.Bus(sinks, name=sys.argv[2], close_timeout=120)
    for step in range(200):
        bus.log({"x": step}, step)
    print(bus.path, flush=True)
    time.sleep(300)
"""


def test_after_kill_9_in_an_outage_the_courier_delivers_all_and_marks_the_run(relay, mlflow_url):
    relay.mode = "down"
    with processes.start(TRAINER, relay.url, "orphan") as trainer:
        trainer.stdout.readline()
        couriers = processes.wait_for(
            lambda: len(c := processes.couriers_of(trainer.pid)) == 2 and c
        )
        trainer.send_signal(signal.SIGKILL)
    time.sleep(2)
    relay.mode = "up"
    processes.wait_for(lambda: all(map(processes.is_gone, couriers)))
    found = on_server(mlflow_url, "orphan")
    assert (found.scalars["x"], found.status) == ([(s, s) for s in range(200)], "killed")
    assert delivered_steps() == list(range(200))
    assert hookbus.read_run("orphan").status == "killed"


def test_if_both_die_concurrent_and_repeated_syncs_deliver_each_point_once(relay, mlflow_url):
    relay.mode = "down"
    with processes.start(TRAINER.replace(", file_sink()]", "]"), relay.url, "both died") as trainer:
        path = trainer.stdout.readline().strip()
        (courier,) = processes.wait_for(lambda: processes.couriers_of(trainer.pid))
        trainer.kill(), courier.kill()
    with open(f"{path}/journal.jsonl", "a") as file:
        file.write('{"kind":"scalars","values":{"x":20')
    relay.mode = "up"
    source = f"from hookbus._cli.commands import main; main(['sync', {path!r}, '--timeout', '120'])"
    syncs = [processes.start(source) for _ in range(2)]
    assert [(sync.communicate(), sync.returncode)[1] for sync in syncs] == [0, 0]
    processes.hookbus_command("sync", path)
    found = on_server(mlflow_url, "both died")
    assert (found.scalars["x"], found.status) == ([(s, s) for s in range(200)], "killed")
