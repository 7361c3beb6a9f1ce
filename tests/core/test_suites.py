"""The conformance suites pass sound code, and fail each kind of broken code."""

import inspect
from contextlib import ExitStack

import pytest
import torch
from hookbus_example.adapter import CoachAdapter
from hookbus_example.coach import Coach

import hookbus
from hookbus.testing import AdapterSuite, PluginSuite, RecordingSink, Rig, SinkSuite, Stored


def failures(suite, tmp_path, **arguments):
    failed = []
    for name, test in inspect.getmembers(suite, inspect.ismethod):
        if name.startswith("test_"):
            (folder := tmp_path / name).mkdir()
            wanted = inspect.signature(test).parameters
            try:
                test(tmp_path=folder, **{k: v for k, v in arguments.items() if k in wanted})
            except (AssertionError, hookbus.HookbusError):
                failed.append(name)
    return " ".join(failed)


class Sound(RecordingSink):
    def keeps(self, record):
        return all(record.id != earlier.id for earlier in self.records)

    @hookbus.hookimpl
    def sink_write(self, records):
        self.records += [record for record in records if self.keeps(record)]


class DropsMedia(Sound):
    def keeps(self, record):
        return not hasattr(record, "name") and super().keeps(record)


class DropsParams(Sound):
    def keeps(self, record):
        return record.kind != "params" and super().keeps(record)


class Doubles(Sound):
    def keeps(self, record):
        return True


class RejectsAudio(Sound):
    def keeps(self, record):
        if record.kind == "audio":
            raise hookbus.Rejected("no place")
        return super().keeps(record)


class DropsAudio(Sound):
    def keeps(self, record):
        return record.kind != "audio" and super().keeps(record)


@pytest.mark.parametrize(
    ("cls", "missing", "failing"),
    [
        (Sound, (), None),
        (RejectsAudio, ("audio",), None),
        (DropsAudio, ("audio",), "stored_or_else_rejected"),
        (DropsMedia, (), "stored_or_else_rejected"),
        (DropsParams, (), "scalars_keep"),
        (Doubles, (), "comes_again"),
    ],
)
def test_the_sink_suite(cls, missing, failing, tmp_path):
    sinks = {}

    class Suite(SinkSuite):
        lacks = missing

        def make_sink(self, folder):
            return sinks.setdefault(folder, cls())

        def read_back(self, folder):
            sink = sinks[folder]
            media = [record.name for record in sink.records if hasattr(record, "name")]
            return Stored(sink.scalars, sink.params or None, sink.status, media)

    found = failures(Suite(), tmp_path)
    assert failing in found if failing else found == ""


class IgnoresStop(CoachAdapter):
    def relay(self, event, value):
        super().relay(event, value)
        self.trainer.halt = False


class OpensAnotherEpoch(CoachAdapter):
    def relay(self, event, value):
        self.events.epoch_start(value) if event == "epoch" else super().relay(event, value)


class NeverDetaches(CoachAdapter):
    def attach(self, cleanup):
        super().attach(ExitStack())


class KeepsListening(CoachAdapter):
    def attach(self, cleanup):
        cleanup.callback(self.trainer.listeners.append, self.relay)
        super().attach(cleanup)


@pytest.mark.parametrize(
    ("cls", "failing"),
    [
        (CoachAdapter, None),
        (IgnoresStop, "stops_it"),
        (OpensAnotherEpoch, "stops_it"),
        (NeverDetaches, "detaches"),
        (KeepsListening, "detaches"),
    ],
)
def test_the_adapter_suite(cls, failing, tmp_path):
    class Suite(AdapterSuite):
        finds_rates = failing is None

        def rig(self, task, folder):
            optimizer = task.make_optimizer(task.model.parameters())
            coach, data = (
                Coach(task.model, optimizer, task.loss, task.accumulate),
                task.train_loader,
            )
            fit = lambda: coach.fit(data, task.epochs, task.val_loader)  # noqa: E731
            return Rig(coach, fit, {"adapter": cls}, [data])

    found = failures(Suite(), tmp_path)
    assert failing in found if failing else found == ""


class DrawsANumber:
    @hookbus.hookimpl
    def step_end(self):
        torch.rand(1)


class Forgets:
    steps = 0

    @hookbus.hookimpl
    def step_end(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("cls", "failing"), [(DrawsANumber, "no_other_effect"), (Forgets, "saved_and_restored")]
)
def test_the_plugin_suite(cls, failing, tmp_path):
    class Suite(PluginSuite):
        make_plugin = staticmethod(cls)

        def check(self, run):
            assert run.step == 16

    assert failures(Suite(), tmp_path, trainer="ignite").endswith(failing)
