"""Behaviour that all the built-in adapters share, beyond the conformance suite."""

import copy
import gc
import math
import weakref

import cloudpickle
import pytest
import torch

import hookbus
from hookbus.testing import RecordingPlugin, Task, assert_same_stream
from support.rigs import RIGS, scaled_rig
from support.runs import steps, stream, train, values

every_adapter = pytest.mark.parametrize("framework", RIGS)


class Overflowing(Task):
    """The gradient of the given training batches is infinite, though their loss is not."""

    def __init__(self, bad, fused, accumulate):
        super().__init__(accumulate, noisy=False)
        self.bad, self.fused, self.seen = bad, fused, []

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.01, fused=self.fused)

    def loss(self, scores, labels):
        loss = super().loss(scores, labels)
        if scores.requires_grad:
            self.seen.append(loss.item())
            if len(self.seen) in self.bad:
                scores.register_hook(lambda gradient: gradient * math.inf)
        return loss


@every_adapter
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skipped_amp_step_is_no_step_and_its_losses_are_left_out(
    framework, fused, accumulate, tmp_path
):
    task = Overflowing({1, 6}, fused, accumulate)
    bus = train(scaled_rig(framework, task, tmp_path, 1024.0))
    windows = [range(i, i + accumulate) for i in range(0, 16, accumulate)]
    good = [w for w in windows if not {0, 5} & set(w)]
    assert steps(bus, "train/loss") == steps(bus, "optim/lr") == list(range(1, len(good) + 1))
    expected = [sum(task.seen[i] for i in window) / accumulate for window in good]
    assert values(bus, "train/loss") == pytest.approx(expected, rel=1e-5)


@every_adapter
@pytest.mark.parametrize("fused", [False, True])
def test_gradient_norms_do_not_depend_on_the_loss_scale(framework, fused, tmp_path):
    norms = [
        values(
            train(
                scaled_rig(framework, Overflowing((), fused, 1), tmp_path, scale), hookbus.Watch(4)
            ),
            "grad/norm",
        )
        for scale in (1.0, 65536.0)
    ]
    assert len(norms[0]) == 4
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


class TwoGroups(Task):
    def make_optimizer(self, parameters):
        first, *rest = parameters
        return torch.optim.SGD(
            [{"params": [first], "lr": 0.01}, {"params": rest}], lr=0.1, momentum=0.5
        )


@every_adapter
def test_each_group_has_its_own_suffix(framework, tmp_path):
    rig = RIGS[framework](TwoGroups(), tmp_path)
    if framework == "fastai":
        rig.trainer.lr = [0.01, 0.1]
    found = stream(train(rig))
    assert {value for _, value in found["optim/lr/group0"]} == {0.01}
    assert {value for _, value in found["optim/lr/group1"]} == {0.1}
    assert found["optim/lr"] == found["optim/lr/group1"]


@every_adapter
def test_a_wrapped_trainer_can_be_copied_and_the_copy_logs_nothing(framework, tmp_path):
    rig = RIGS[framework](Task(), tmp_path)
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()
        clones = [copy.deepcopy(rig.trainer)]
        if framework not in ("ignite", "transformers"):  # These two, so set up, never pickle.
            clones.append(cloudpickle.loads(cloudpickle.dumps(rig.trainer)))
        for clone in clones:
            assert type(clone) is type(rig.trainer)
            with pytest.raises(hookbus.SetupError, match="not wrapped"):
                hookbus.bus_of(clone)
            if framework == "fastai":
                clone.fit(1)
    assert len(steps(bus, "train/loss")) == 16


@every_adapter
def test_ctrl_c_marks_the_run_killed(framework, tmp_path):
    import signal

    task, spy = Task(), RecordingPlugin()
    rig, handler = RIGS[framework](task, tmp_path), signal.getsignal(signal.SIGINT)
    task.fail(KeyboardInterrupt(), after=2)
    with pytest.raises((KeyboardInterrupt, SystemExit)), hookbus.Bus(plugins=[spy]) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()
    signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored.
    assert hookbus.read_run(bus.path).status == "killed"
    assert steps(bus, "train/loss") == [1, 2]
    assert spy.unclosed() == []


@every_adapter
def test_a_plugin_can_stop_the_fit(framework, tmp_path):
    class StopAtThree:
        @hookbus.hookimpl
        def step_end(self, loop):
            if loop.step == 3:
                loop.stop()

    spy = RecordingPlugin()
    bus = train(RIGS[framework](Task(), tmp_path), StopAtThree(), spy)
    assert steps(bus, "train/loss") == [1, 2, 3]
    assert spy.unclosed() == []


@every_adapter
def test_a_plugin_that_fails_in_every_hook_changes_nothing(framework, tmp_path, caplog):
    class Broken(RecordingPlugin):
        calls = property(lambda self: 1 / 0, lambda self, value: None)

    spy = RecordingPlugin()
    bus = train(RIGS[framework](Task(noisy=False), tmp_path), Broken(), spy, strict=False)
    assert_same_stream(stream(bus), Task(noisy=False).train_by_hand())
    assert spy.unclosed() == []
    assert caplog.text.count("Broken.batch_end failed") == 1
    assert any("Broken.step_end: ZeroDivisionError" in f for f in hookbus.read_run(bus.path).faults)


@every_adapter
def test_steps_and_epochs_rise_across_trainers_and_a_dropped_one_is_freed(framework, tmp_path):
    with hookbus.Bus(strict=True) as bus:
        for _ in range(2):
            task = Task()
            rig, model = RIGS[framework](task, tmp_path), weakref.ref(task.model)
            bus.wrap(rig.trainer, **rig.wrap_options)
            rig.fit()
        del rig, task
        gc.collect()
        assert model() is None
    assert steps(bus, "train/loss") == list(range(1, 33))
    assert sorted(set(values(bus, "epoch"))) == [0, 1, 2, 3]
    params = hookbus.read_run(bus.path).params
    assert params["fit1/framework"] == params["fit2/framework"] == framework
    assert (params["fit2/optimizer"], params["fit2/batch_size"]) == ("SGD", 8)
    assert params["fit2/total_parameters"] == params["fit2/trainable_parameters"] == 195
