"""Couriers, with faults planted in the sink."""

import errno
import json
import os
import sys
import threading
import types
from pathlib import Path

import psutil
import pytest

import hookbus
from hookbus import Bus, hookimpl
from hookbus.testing import RecordingSink, Task
from support import processes
from support.rigs import ignite_rig
from support.runs import steps, train
from support.sinks import delivered_steps, file_sink


def log_steps(bus, first, last):
    for step in range(first, last + 1):
        bus.log({"x": float(step)}, step)


def test_training_finishes_while_a_sink_is_blocked_and_then_it_gets_everything(tmp_path):
    released = threading.Event()

    class Blocked(RecordingSink):
        @hookimpl
        def sink_write(self, records):
            assert released.wait(120)
            self.records += records

    slow, other, rig = Blocked(), RecordingSink(), ignite_rig(Task(), tmp_path)
    with Bus([slow, other], strict=True) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()
        processes.wait_for(lambda: "val/loss" in other.scalars)
        assert slow.records == []
        released.set()
    assert slow.records == other.records
    assert [step for step, _ in slow.scalars["train/loss"]] == list(range(1, 17))


@pytest.mark.parametrize("hook", ["sink_open", "sink_write", "sink_close"])
def test_a_failing_sink_warns_once_and_catches_up(hook, tmp_path, caplog):
    failures = [OSError("planted")] * 3

    class Flaky(RecordingSink):
        @hookimpl(specname=hook, tryfirst=True)
        def fail(self):
            if failures:
                raise failures.pop()

    ignite_rig(plain := Task(), tmp_path).fit()
    task, sink = Task(), Flaky()
    bus = train(ignite_rig(task, tmp_path), sinks=[sink], strict=False)
    assert task.weights() == plain.weights()
    assert (len(sink.scalars["train/loss"]), sink.status) == (16, "finished")
    assert caplog.text.count("planted") == 1
    assert hookbus.read_run(bus.path).faults == ["the sink Flaky: OSError: planted"]


def test_strict_raises_a_sinks_failure_after_the_others_have_closed():
    Path("points.down").touch()
    other = RecordingSink()
    with (
        pytest.raises(hookbus.DeliveryError, match="cannot log in"),
        Bus([file_sink(), other], strict=True) as bus,
    ):
        log_steps(bus, 1, 3)
    assert other.status == "finished"


def test_a_rejected_record_is_set_aside_and_blocks_nothing(caplog):
    class Picky(RecordingSink):
        @hookimpl
        def sink_write(self, records):
            if any(record.step == 37 for record in records):
                raise hookbus.Rejected("not 37")
            self.records += records

    with Bus([sink := Picky()]) as bus:
        log_steps(bus, 1, 100)
    assert [step for step, _ in sink.scalars["x"]] == [s for s in range(1, 101) if s != 37]
    (aside,) = bus.path.glob("sinks/*/rejected.jsonl")
    assert json.loads(aside.read_text())["step"] == 37
    assert caplog.text.count("not 37") == 1


def test_close_waits_as_long_as_delivery_advances_and_shows_a_bar(capsys):
    with Bus([file_sink(pause=0.5)], close_timeout=3) as bus:
        for step in range(1, 6):
            bus.log({"x": step, "note": "text goes in a call of its own"}, step)
    assert bus.close() is True
    assert delivered_steps() == [1, 2, 3, 4, 5]
    assert "delivering" in capsys.readouterr().err
    status, niceness = Path("points.status").read_text().split()
    assert status == "finished" and int(niceness) > os.nice(0)


def test_a_dead_courier_is_restarted_and_none_lingers(caplog):
    with Bus([file_sink()]) as bus:
        log_steps(bus, 1, 10)
        assert bus.flush()
        (courier,) = processes.couriers_of(os.getpid())
        courier.kill()
        log_steps(bus, 11, 20)
        processes.wait_for(lambda: len(delivered_steps()) == 20)
    assert delivered_steps() == list(range(1, 21))
    assert processes.couriers_of(os.getpid()) == []
    assert "died (signal: Killed)" in caplog.text


def test_a_courier_that_crashes_leaves_its_masked_error_and_the_warnings_quote_it(caplog):
    options = {"path": "points.jsonl", "pid": os.getpid(), "password": "made-up-password"}
    with Bus([hookbus.sink("support.sinks:TrainerOnlySink", **options)], close_timeout=1) as bus:
        log_steps(bus, 1, 2)
        processes.wait_for(lambda: "died (RuntimeError: no licence for ***)" in caplog.text)
    assert bus.close() is False
    assert "no progress for 1 s (its courier died: RuntimeError: no licence" in caplog.text
    (fault,) = hookbus.read_run(bus.path).faults
    assert fault.endswith("crashed: RuntimeError: no licence for ***")
    (crash,) = bus.path.glob("sinks/*/crash.json")
    assert "sinks.py" in crash.read_text() and "made-up-password" not in crash.read_text()


def test_a_threads_courier_that_crashes_is_reported_and_restarted(caplog):
    failures = [GeneratorExit("planted")]

    class Crashing(RecordingSink):
        @hookimpl(specname="sink_write", tryfirst=True)
        def fail(self):
            if failures:
                raise failures.pop()

    with Bus([sink := Crashing()]) as bus:
        log_steps(bus, 1, 3)
    assert len(sink.scalars["x"]) == 3
    assert "died (GeneratorExit: planted)" in caplog.text


@pytest.mark.parametrize("module", ["__main__", "made_in_memory"])
def test_a_sink_that_another_process_cannot_import_is_refused_at_set_up(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(Mine=RecordingSink))
    with pytest.raises(hookbus.SetupError, match=f"cannot import '{module}'.* live sink object"):
        Bus([f"{module}:Mine"])


def test_a_sinks_credential_reaches_no_file_argument_or_message(caplog):
    Path("points.down").touch()
    with Bus([file_sink(password="made-up-password")], close_timeout=1) as bus:
        log_steps(bus, 1, 2)
        processes.wait_for(lambda: "cannot log in with ***" in caplog.text)
        (courier,) = processes.couriers_of(os.getpid())
        seen = str(courier.cmdline()) + str(courier.environ())
    seen += caplog.text + "".join(
        file.read_text() for file in bus.path.rglob("*") if file.is_file()
    )
    assert "made-up-password" not in seen
    assert f"hookbus sync {bus.path} --to support.sinks:FileSink" in caplog.text


def test_a_full_disk_warns_once_and_what_was_held_is_written_later(caplog):
    with Bus([sink := RecordingSink()]) as bus:
        log_steps(bus, 1, 2)
        writer = bus._session.recorder.writer
        real, room = writer._file, [10]

        class Full:
            def write(self, data):
                if not room:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real.write(data[: room.pop()])

        writer._file = Full()
        log_steps(bus, 3, 50)
        writer._file = real
    assert [step for step, _ in sink.scalars["x"]] == list(range(1, 51))
    assert caplog.text.count("No space left") == 1


def test_a_disk_that_stays_full_costs_bounded_memory_and_says_what_was_lost(tmp_path):
    done = processes.run("""
        import resource, signal, hookbus, hookbus._journal.lines
        hookbus._journal.lines.BACKLOG_LIMIT = 5000
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with hookbus.Bus() as bus:
            for step in range(1000):
                bus.log({"x": 1.0, "picture": hookbus.Image([[0] * 99] * 99)}, step)
    """)
    assert done.stderr.count("the disk failed") == 1
    assert "records could not be written" in done.stderr
    assert len(hookbus.read_run("latest").scalars["x"].steps) > 10


def test_a_folder_that_cannot_be_made_warns_and_the_sinks_still_get_the_run(
    tmp_path, monkeypatch, caplog
):
    Path("file").touch()
    monkeypatch.setenv("HOOKBUS_DIR", "file/runs")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    bus = train(ignite_rig(Task(), tmp_path), sinks=[sink := RecordingSink()], strict=False)
    assert len(sink.scalars["train/loss"]) == len(steps(bus, "train/loss")) == 16
    assert caplog.text.count("cannot write") == 1
    with pytest.raises(NotADirectoryError):
        Bus(strict=True).log({"x": 1})


def test_two_hundred_runs_in_a_row_leak_nothing():
    def held():
        process = psutil.Process()
        names = [thread.name for thread in threading.enumerate() if "hookbus" in thread.name]
        return process.num_fds(), names, len(processes.couriers_of(process.pid))

    def one_run(*sinks):
        with Bus([RecordingSink(), *sinks], strict=True) as bus:
            log_steps(bus, 1, 2)

    one_run()
    files, threads, couriers = held()
    for index in range(200):
        one_run(*[file_sink()] * (index % 50 == 0))
    assert held()[0] <= files and held()[1:] == (threads, couriers)


def test_forked_loader_workers_neither_write_nor_close():
    import torch

    class Chatty(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            bus.log({"from_worker": 1})
            bus.close()
            return index

    with Bus([sink := RecordingSink()], strict=True) as bus:
        for step, _ in enumerate(
            torch.utils.data.DataLoader(Chatty(torch.ones(4)), num_workers=2), 1
        ):
            log_steps(bus, step, step)
        assert hookbus.read_run(bus.path).status == "running"
    assert list(sink.scalars) == ["x"]
