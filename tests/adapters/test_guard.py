"""Whatever fails in our code on the training thread, training goes on as if we were not there."""

import inspect
import sys
from pathlib import Path

import pytest
import torch

import hookbus
from hookbus.testing import Task
from hookbus.torchkit import _private as torch_private
from support.rigs import RIGS, Steps, lightning_rig, transformers_rig

SOURCE = tuple(str(Path(hookbus.__file__).parents[1] / root) for root in ("hookbus/", "adapters/"))
# The guard itself, and the one-line relays that lead into it.
TRUSTED = {
    "_guard.py",
    "patching.py",
    "testing",
    "guard",
    "_Relay.__call__",
    "_Handler.__call__",
    "_on_step",
    "_on_grouping",
    "_caller",
    "_connecting",
    "rig.py",
    "Gates.start_epoch",
    "Gates.run_batch",
    "Gates.end_epoch",
    "Evaluator.run_or_stop",
    "Forwarding.log_metrics",
    "Forwarding.experiment",
    "Experiment.__init__",
    "Experiment.__getattr__",
    "Experiment.__call__",
    "TorchLoop.train",
    "TorchLoop.evaluate",
    "TorchLoop.record",
    "TorchLoop.finish",
    "TorchLoop.__enter__",
    "TorchLoop.__exit__",
    "expect",
}


class PlantedError(Exception):
    pass


class Short(Task):
    epochs = 1

    def __init__(self):
        super().__init__(accumulate=2)
        for loader in ("train_loader", "val_loader"):
            samples = torch.utils.data.Subset(getattr(self, loader).dataset, range(16))
            setattr(self, loader, torch.utils.data.DataLoader(samples, self.batch_size))


class Talkative(Steps):
    def on_train_batch_end(self, *_):
        if self.logger:
            self.logger.log_metrics({"direct": 1.0})
            self.logger.experiment.add_text("note", "text")


def make_rig(framework, task, folder):
    if framework == "lightning":
        options = {"gradient_clip_val": 0.1, "num_sanity_val_steps": 0}
        return lightning_rig(task, folder, steps=Talkative, **options)
    if framework == "transformers":
        return transformers_rig(task, folder, logging_steps=1, max_grad_norm=0.1)
    return RIGS[framework](task, folder)


def traced_fit(framework, folder, on_call):
    for watcher in torch_private.listeners:  # One whose removal was made to fail.
        torch_private._remove(watcher)
    task = Short()
    rig = make_rig(framework, task, folder)

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(SOURCE):
            on_call(frame.f_code)

    with hookbus.Bus(plugins=[hookbus.Watch(1, include="*0.bias", bins=0)]) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        bus.flush()
        sys.settrace(trace)
        try:
            rig.fit()
        finally:
            sys.settrace(None)
    return task.weights(), bus


def is_ours_to_guard(code):
    names = {code.co_name, code.co_qualname, *Path(code.co_filename).parts}
    return not (code.co_flags & inspect.CO_GENERATOR or names & TRUSTED or "<" in code.co_name)


@pytest.mark.parametrize("framework", RIGS)
def test_each_function_that_a_fit_calls_can_raise(framework, tmp_path, monkeypatch):
    for slow in ("gc.get_objects", "gc.collect"):
        monkeypatch.setattr(slow, list)
    plain, called = Short(), set()
    make_rig(framework, plain, tmp_path).fit()
    traced_fit(framework, tmp_path, called.add)
    targets = sorted(filter(is_ours_to_guard, called), key=lambda code: code.co_qualname)
    assert len(targets) > 100
    escaped, unreported = [], []
    for target in targets:
        raised = []

        def fail(code, target=target, raised=raised):
            if code is target:
                raised.append(code)
                raise PlantedError(code.co_qualname)

        try:
            weights, bus = traced_fit(framework, tmp_path, fail)
        except PlantedError:
            escaped.append(target.co_qualname)
            continue
        assert weights == plain.weights(), target.co_qualname
        if raised and "PlantedError" not in "".join(hookbus.read_run(bus.path).faults):
            unreported.append(target.co_qualname)
    assert (escaped, unreported) == ([], [])


def test_a_fault_names_its_source_and_does_not_hide_the_next(tmp_path, monkeypatch):
    class Flaky:
        @hookbus.hookimpl
        def step_end(self, loop):
            if loop.step < 9:
                raise ValueError(f"bad value at step {loop.step}")
            raise KeyError("later")

        @hookbus.hookimpl
        def epoch_end(self, loop):
            loop.log_later({}, lambda values, step: 1 / 0)

    rig = RIGS["ignite"](Task(), tmp_path)
    with hookbus.Bus(plugins=[Flaky()]) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options, output_transform=lambda out: out["loss"])
        rig.fit()
    assert [fault.split(":")[:2] for fault in hookbus.read_run(bus.path).faults] == [
        ["IgniteAdapter.record_output", " TypeError"],
        ["Flaky.step_end", " ValueError"],
        [
            "IgniteAdapter",
            " the step's output is a float, with no loss to be recognised, so "
            'there is no train/loss. Return it from the step, alone or as {"loss"',
        ],
        ["Flaky.epoch_end", " ZeroDivisionError"],
        ["Flaky.step_end", " KeyError"],
    ]
