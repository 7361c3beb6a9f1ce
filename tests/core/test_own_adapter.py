"""An adapter that is written from the manual, for a trainer that is not torch's."""

import pytest
import torch
from hookbus_example.adapter import CoachAdapter
from hookbus_example.coach import Coach

import hookbus
from hookbus.torchkit import Snapshot
from support import processes

WITHOUT_TORCH = """
    import sys
    import numpy as np, hookbus

    class Descent:
        rate = 0.1

    class Fitter:
        def __init__(self):
            self.weight, self.optimizer, self.on = np.full(2, 3.0), Descent(), lambda *_: False

        def fit(self, batches):
            self.on("start")
            for batch in batches:
                loss, self.gradient = float(self.weight @ self.weight), 2 * self.weight
                self.on("update", batch)
                self.weight -= self.optimizer.rate * self.gradient
                if self.on("done", loss):
                    break
            self.on("end")

    class FitterAdapter(hookbus.Adapter):
        framework = "fitter"
        accepts = classmethod(lambda cls, trainer: isinstance(trainer, Fitter))
        model = property(lambda self: self.trainer)
        optimizers = property(lambda self: [self.trainer.optimizer])

        def attach(self, cleanup):
            cleanup.callback(setattr, self.trainer, "on", self.trainer.on)
            self.trainer.on = self.relay

        def relay(self, event, value=None):
            events, optimizer = self.events, self.trainer.optimizer
            if event == "start":
                events.fit_start()
                events.epoch_start(0)
            elif event == "update":
                events.batch_start(value)
                events.update_start(optimizer)
            elif event == "done":
                events.update_end(optimizer)
                events.record(value)
                events.batch_end()
                return self.stopping
            else:
                events.fit_end()

        def named_parameters(self):
            yield "weight", self.trainer.weight

        def hyperparameters(self, optimizer):
            return [{"lr": optimizer.rate}]

        def set_rates(self, rates):
            (self.trainer.optimizer.rate,) = rates

        def snapshot(self):
            snapshot, weight = super().snapshot(), self.trainer.weight.copy()
            snapshot.on_restore(lambda: np.copyto(self.trainer.weight, weight))
            return snapshot

        def run_quietly(self, feed, undo, /, batches):
            undo.on_restore(self.snapshot().restore)
            with self.listening():
                self.trainer.fit(feed(batches))

    fitter, data = Fitter(), np.ones((4, 8))
    plugins = ["throughput", hookbus.EarlyStopping("train/loss")]
    hookbus.wrap(fitter, adapter=FitterAdapter, plugins=plugins, strict=True)
    assert hookbus.find_lr(fitter, data, progress=False).history["lr"]
    assert (list(fitter.weight), fitter.optimizer.rate) == ([3, 3], 0.1)
    fitter.fit(data)
    assert "torch" not in sys.modules
"""


def test_a_trainer_without_torch_is_logged_and_searched():
    processes.run(WITHOUT_TORCH)
    run = hookbus.read_run("latest")
    assert run.scalars["train/loss"].values == pytest.approx([18 * 0.64**n for n in range(4)])
    assert (run.scalars["optim/lr"].values, run.faults) == ([0.1] * 4, [])
    assert run.params["fit1/total_parameters"] == 2


def test_an_adapter_that_is_not_installed_can_be_named_and_must_accept_the_trainer():
    model = torch.nn.Linear(1, 1)
    coach = Coach(model, torch.optim.SGD(model.parameters()), None)
    with hookbus.Bus() as bus:
        assert (
            hookbus.bus_of(bus.wrap(coach, adapter="hookbus_example.adapter:CoachAdapter")) is bus
        )
        with pytest.raises(hookbus.SetupError, match="accepts refuses this Linear"):
            bus.wrap(model, adapter=CoachAdapter)
        with pytest.raises(hookbus.SetupError, match=r"subclass of hookbus\.Adapter"):
            bus.wrap(coach, adapter=Coach)


@pytest.mark.parametrize("name", ["fit", "step", "events", "bus", "loss", "checkpoints", "stop"])
def test_shadowing_a_name_of_adapter_is_refused(name):
    message = rf"Mine\.{name} hides hookbus\.Adapter\.{name}"
    with pytest.raises(hookbus.SetupError, match=message):
        type("Mine", (CoachAdapter,), {name: 3})
    with pytest.raises(hookbus.SetupError, match=message):
        setattr(type("Mine", (CoachAdapter,), {})(None), name, 3)


def test_a_snapshot_calls_a_restore_of_ones_own_each_time():
    snapshot, calls = Snapshot(), []
    snapshot.on_restore(lambda: calls.append(1))
    snapshot.restore(), snapshot.restore()
    assert calls == [1, 1]
