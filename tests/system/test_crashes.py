"""Real processes that end badly."""

import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import hookbus
from hookbus._journal.cursors import cursor_stores
from support import processes, trackers
from support.sinks import delivered_steps

ENDINGS = """
    import os, signal, sys, threading, time, hookbus
    from support.sinks import FileSink, file_sink
    ending = sys.argv[1]
    if ending == "own handler":
        signal.signal(signal.SIGTERM, lambda *_: (print("handled", flush=True), os._exit(7)))
    bus = hookbus.Bus([file_sink(), FileSink("thread.jsonl")])
    bus.log({"x": 1}, 1)
    bus.log({"x": 2}, 2)
    if ending == "on a thread":
        threading.Timer(0.5, bus.log, ({"x": 3}, 3)).start()
    else:
        bus.log({"x": 3}, 3)
    if ending == "exception":
        raise ValueError("planted")
    if ending == "exit code":
        with bus:
            sys.exit(3)
    if ending == "ctrl-c":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored in background jobs.
        os.setpgid(0, 0)
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    if ending in ("sigterm", "own handler"):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
"""


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("normal", 0, "finished"),
        ("on a thread", 0, "finished"),
        ("exception", 1, "failed"),
        ("exit code", 3, "failed"),
        ("ctrl-c", -signal.SIGINT, "killed"),
        ("sigterm", -signal.SIGTERM, "killed"),
        ("own handler", 7, "killed"),
    ],
)
def test_a_process_that_never_closes_its_bus(ending, code, status):
    done = processes.run(ENDINGS, ending, code=code)
    processes.wait_for(lambda: Path("points.status").exists() and Path("points.status").read_text())
    assert (
        Path("points.status").read_text().split()[0] == hookbus.read_run("latest").status == status
    )
    assert delivered_steps() == [1, 2, 3]
    assert ("handled" in done.stdout) == (ending == "own handler")
    if ending not in ("sigterm", "own handler"):
        assert delivered_steps("thread.jsonl") == [1, 2, 3]


def test_a_run_of_params_alone_closes_where_no_thread_can_start_at_exit():
    done = processes.run("""
        import threading, hookbus
        hookbus.Bus(["tensorboard"]).log_params({"lr": 0.1})
        def refuse(self):  # As Python 3.12.1 does once the main thread has ended.
            raise RuntimeError("can't create new thread at interpreter shutdown")
        threading.Thread.start = refuse
    """)
    assert "tensorboard --logdir" in done.stderr
    assert hookbus.read_run("latest").status == "finished"


def test_a_sink_that_blocks_for_ever_does_not_keep_the_process():
    done = processes.run("""
        import threading, hookbus
        class Stuck:
            @hookbus.hookimpl
            def sink_write(self, records): ...
            @hookbus.hookimpl
            def sink_close(self):
                threading.Event().wait()
        hookbus.Bus([Stuck()], close_timeout=1).log({"x": 1})
    """)
    assert "lacks the final status" in done.stderr and "hookbus sync" in done.stderr


def test_an_orphan_does_not_linger_when_its_tracker_stays_down():
    Path("points.down").touch()
    source = """
        import time, hookbus
        from support.sinks import file_sink
        hookbus.Bus([file_sink()], close_timeout=0.5).log({"x": 1})
        time.sleep(300)
    """
    with processes.start(source) as trainer:
        (courier,) = processes.wait_for(lambda: processes.couriers_of(trainer.pid))
        trainer.kill()
    processes.wait_for(lambda: processes.is_gone(courier), 60)
    assert not Path("points.status").exists()


def test_a_plain_loop_that_ends_with_the_process_still_gets_its_schedule_plot():
    processes.run("""
        import torch, hookbus_torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        loop = hookbus_torch.track(model, optimizer, plugins=["log_model"])
        for x in loop.train(torch.ones(3, 1)):
            model(x).backward()
            optimizer.step()
            scheduler.step()
    """)
    run = hookbus.read_run("latest")
    assert (run.status, run.faults) == ("finished", [])
    assert [record.name for record in run.media] == ["fit1/schedule/lr", "model"]


WRITER = """
    import itertools, os, sys, time, hookbus
    from support import trackers
    bus = hookbus.Bus([trackers.sink(sys.argv[1], os.getcwd())])
    for step in itertools.count(1):
        bus.log({"x": step}, step)
        os.write(1, b"%d\\n" % step)
        time.sleep(0.01)
"""


def cursor(folder):
    return sum(
        store.progress().cursor
        for run in folder.glob(".hookbus/2*")
        for store in cursor_stores(run)
    )


@pytest.mark.parametrize("tracker", trackers.TRACKERS)
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(delays=st.lists(st.floats(0, 0.7), min_size=2, max_size=2), both=st.booleans())
def test_crashes_at_random_points_lose_and_double_nothing(tracker, tmp_path_factory, delays, both):
    folder = tmp_path_factory.mktemp("crash")
    os.chdir(folder)

    def kill(process):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()

    with processes.start(WRITER, tracker) as trainer:
        for delay, last in zip(delays, (False, True), strict=True):
            before = cursor(folder)
            processes.wait_for(lambda before=before: cursor(folder) > before)
            time.sleep(delay)
            (courier,) = processes.wait_for(lambda: processes.couriers_of(trainer.pid))
            if last:
                trainer.kill()
            if both or not last:
                kill(courier)
                processes.wait_for(lambda courier=courier: processes.is_gone(courier))
        confirmed = int(trainer.stdout.read().split()[-1])
    processes.hookbus_command("sync", "latest", "--timeout", 120)
    processes.wait_for(lambda: processes.is_gone(courier))
    logged, found = (
        hookbus.read_run("latest").scalars["x"].steps,
        trackers.read_one(tracker, folder),
    )
    assert logged[:confirmed] == list(range(1, confirmed + 1))
    assert (sorted(found.scalars["x"]), found.status) == ([(s, s) for s in logged], "killed")


def test_a_copied_run_replays_into_a_new_tracker_without_torch(tmp_path):
    with hookbus.Bus(config={"lr": 0.1}) as bus:
        bus.log({"x": 1, "picture": hookbus.Image([[0, 1]])}, 4)
        Path("weights.pt").write_text("not a real pickle")
        bus.log_artifact("weights.pt")
    shutil.move(bus.path, "copied")
    source = """
        import sys
        sys.modules["torch"] = None
        from hookbus._cli.commands import main
        main(["sync", "copied", "--to", sys.argv[1], *sys.argv[2:]])
    """
    for tracker, *options in (
        ["mlflow"],
        ["aim"],
        ["wandb"],
        ["tensorboard", "-o", "log_dir=runs/deep"],
    ):
        processes.run(source, tracker, *options), processes.run(source, tracker, *options)
        found = trackers.read_one(tracker, tmp_path)
        assert (found.scalars["x"], str(found.params["lr"]), found.status) == (
            [(4, 1)],
            "0.1",
            "finished",
        )
        assert [steps for (kind, name), steps in found.media.items() if name == "picture"] == [[4]]


def test_follow_tails_a_live_run_and_a_plain_sync_leaves_it_open(tmp_path):
    with hookbus.Bus() as bus:
        bus.log({"x": 1}, 1)
        processes.hookbus_command("sync", "latest", "--to", "tensorboard")
        found = trackers.read_one("tensorboard", tmp_path)
        assert (found.scalars["x"], found.status) == ([(1, 1)], "running")
        follower = processes.start(
            "from hookbus._cli.commands import main; main(['sync', 'latest', '--follow'])"
        )
        bus.log({"x": 2}, 2)
        processes.wait_for(
            lambda: len(trackers.read_one("tensorboard", tmp_path).scalars["x"]) == 2
        )
        assert follower.poll() is None
        bus.close("failed")
    follower.communicate(timeout=60)
    assert (follower.returncode, trackers.read_one("tensorboard", tmp_path).status) == (0, "failed")


@pytest.mark.parametrize("down", [False, True])
def test_memory_stays_flat_from_a_hundred_thousand_steps_to_a_million(down):
    if down:
        Path("points.down").touch()
    source = """
        import os, hookbus, psutil
        from support.sinks import file_sink
        patience = 1 if os.path.exists("points.down") else 60
        bus, sizes = hookbus.Bus([file_sink()], close_timeout=patience), []
        for step in range(1_000_001):
            bus.log({"x": 1.0}, step)
            if step in (100_000, 1_000_000):
                bus.flush()
                me = psutil.Process()
                sizes.append([each.memory_info().rss for each in (me, *me.children())])
        print(max(after - before for before, after in zip(*sizes, strict=True)))
    """
    assert int(processes.run(source).stdout) < 15e6
