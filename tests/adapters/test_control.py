"""What the hooks guarantee to a plugin that controls training, in every adapter."""

import math

import pytest
import torch
from hookbus_example.average import WeightAverage

import hookbus
from hookbus import EarlyStopping
from hookbus.errors import FitFailed
from hookbus.testing import RecordingPlugin, Task
from support.resuming import FITS
from support.rigs import RIGS, ignite_rig, lightning_rig, scaled_rig, transformers_rig
from support.runs import faults, steps, stream, train, values

every_adapter = pytest.mark.parametrize("framework", RIGS)


def plugin(**hooks):
    marked = {name: staticmethod(hookbus.hookimpl(function)) for name, function in hooks.items()}
    return type("Plugin", (), marked)()


def stopping_in(hook, step=0, evaluating=None, **options):
    def stop(loop):
        if loop.step >= step and evaluating in (None, loop.evaluating):
            loop.stop("planted", **options)

    return plugin(**{hook: stop})


def count(spy, hook):
    return sum(name == hook for name, _, _ in spy.calls)


# The hook, the step and whether in an evaluation. Then the batches, evaluations and epochs.
STOPS = [
    (("fit_start", 0), (0, 0, 0)),
    (("epoch_start", 0), (0, 0, 1)),
    (("epoch_start", 8), (8, 1, 2)),
    (("batch_start", 2), (3, 0, 1)),
    (("optimizer_before", 3), (3, 0, 1)),
    (("optimizer_after", 8), (8, 0, 1)),
    (("step_end", 11), (11, 1, 2)),
    (("batch_end", 8), (8, 0, 1)),
    (("evaluation_start", 0), (8, 1, 1)),
    (("batch_end", 0, True), (8, 1, 1)),
    (("metrics_reported", 0, True), (8, 1, 1)),
    (("evaluation_end", 0), (8, 1, 1)),
    (("epoch_end", 0), (8, 1, 1)),
    (("fit_end", 0), (16, 2, 2)),
]


@every_adapter
@pytest.mark.parametrize(("where", "expected"), STOPS, ids=str)
def test_a_stop_comes_before_the_next_batch_or_evaluation(framework, where, expected, tmp_path):
    task, spy = Task(noisy=False), RecordingPlugin()
    bus = train(RIGS[framework](task, tmp_path), stopping_in(*where), spy)
    found = task.batches_trained, count(spy, "evaluation_start"), count(spy, "epoch_start")
    run, whole = hookbus.read_run(bus.path), Task(noisy=False).train_by_hand()["val/loss"]
    assert (found, spy.unclosed()) == (expected, [])
    assert (run.status, run.stop_reason) == ("finished", "planted")
    results = [value for _, value in stream(bus).get("val/loss", [])]
    assert results == pytest.approx([value for _, value in whole[: expected[1]]], rel=1e-4)


@every_adapter
def test_a_failed_stop_fails_the_run_and_logs_no_model(framework, tmp_path):
    errors = []
    plugins = (
        stopping_in("step_end", 2, failed=True),
        plugin(fit_end=lambda error: errors.append(error)),
    )
    run = hookbus.read_run(train(RIGS[framework](Task(), tmp_path), *plugins, "log_model").path)
    assert (run.status, run.stop_reason, run.step) == ("failed", "planted", 2)
    assert [type(error) for error in errors] == [FitFailed]
    assert not any(record.kind == "model" for record in run.media)


@pytest.mark.parametrize(("step", "checkpoints"), [(3, 0), (11, 1)])
def test_lightning_stops_in_spite_of_min_epochs_and_its_own_monitors(step, checkpoints, tmp_path):
    from lightning.pytorch import callbacks

    monitors = [callbacks.EarlyStopping("val_loss"), callbacks.ModelCheckpoint(monitor="val_loss")]
    options = {
        "min_epochs": 3,
        "max_epochs": 5,
        "callbacks": monitors,
        "enable_checkpointing": True,
    }
    bus = train(lightning_rig(Task(), tmp_path, **options), stopping_in("step_end", step))
    assert (bus.step, len(list(tmp_path.rglob("*.ckpt")))) == (step, checkpoints)


def test_a_stop_comes_before_the_evaluation_that_opens_a_trainers_fit(tmp_path):
    rig, spy = transformers_rig(Task(), tmp_path, eval_on_start=True), RecordingPlugin()
    train(rig, stopping_in("fit_start"), spy)
    assert (count(spy, "evaluation_start"), rig.trainer.args.eval_on_start) == (0, True)


@pytest.mark.parametrize("framework", ["lightning", "ignite", "transformers"])
@pytest.mark.parametrize(("hook", "evaluations"), [("step_end", []), ("evaluation_end", [4])])
def test_a_stop_around_an_evaluation_in_mid_epoch(framework, hook, evaluations, tmp_path):
    from ignite.engine import Events

    task = Task()
    if framework == "lightning":
        rig = lightning_rig(task, tmp_path, val_check_interval=4)
    elif framework == "transformers":
        rig = transformers_rig(task, tmp_path, eval_strategy="steps", eval_steps=4)
    else:
        rig = ignite_rig(task, tmp_path)
        evaluator = rig.wrap_options["evaluators"]["val"]
        evaluate = lambda: evaluator.run(task.val_loader).metrics["loss"]  # noqa: E731
        rig.trainer.add_event_handler(Events.ITERATION_COMPLETED(every=4), evaluate)
    found = stream(train(rig, stopping_in(hook, 4)))
    assert (task.batches_trained, [s for s, _ in found.get("val/loss", [])]) == (4, evaluations)


@every_adapter
def test_plugins_see_canonical_names_and_the_users_own(framework, tmp_path):
    seen = []
    hooks = {
        "step_end": lambda values: seen.append(("train/loss" in values, None)),
        "metrics_reported": lambda values, metrics: seen.append(
            (values.get("val/loss"), metrics.get("val_loss", metrics.get("loss")))
        ),
    }
    bus = train(RIGS[framework](Task(), tmp_path), plugin(**hooks))
    assert seen.count((True, None)) == 16
    results = [pair for pair in seen if pair[1] is not None]
    assert results == [(value, value) for value in values(bus, "val/loss")]


@every_adapter
def test_two_plugins_nest_and_see_parameters_and_gradients(framework, tmp_path):
    stack, shapes = [], set()

    def nesting(name):
        def leave():
            assert stack.pop() == name

        opening = (
            "fit_start",
            "epoch_start",
            "batch_start",
            "evaluation_start",
            "optimizer_before",
        )
        closing = ("fit_end", "epoch_end", "batch_end", "evaluation_end", "optimizer_after")
        return plugin(
            **dict.fromkeys(opening, lambda: stack.append(name)), **dict.fromkeys(closing, leave)
        )

    def look(loop):
        for pairs in (loop.named_parameters(), loop.named_gradients()):
            shapes.add(tuple((name.removeprefix("net."), *x.shape) for name, x in pairs))

    rig = RIGS[framework](Task(noisy=False), tmp_path)
    train(rig, nesting("outer"), nesting("inner"), plugin(optimizer_before=look))
    assert stack == []
    assert shapes == {(("0.weight", 16, 6), ("0.bias", 16), ("2.weight", 3, 16), ("2.bias", 3))}


class Diverging(Task):
    def __init__(self, bad):
        super().__init__()
        self.bad = bad

    def loss(self, scores, labels):
        loss = super().loss(scores, labels)
        return (
            loss * math.nan if scores.requires_grad and self.batches_trained in self.bad else loss
        )


@every_adapter
def test_a_skipped_step_has_a_hook_of_its_own(framework, tmp_path):
    skipped = []
    hook = plugin(step_skipped=lambda loop, loss: skipped.append((loop.step, math.isnan(loss))))
    bus = train(
        scaled_rig(framework, Diverging({3, 7}), tmp_path, 8.0), hook, EarlyStopping("train/loss")
    )
    assert (skipped, bus.step) == ([(2, True), (5, True)], 14)


@pytest.mark.parametrize("strict", [False, True])
def test_pluggys_own_means_work(strict, tmp_path):
    calls = []

    class Wrapper:
        @hookbus.hookimpl(wrapper=True)
        def epoch_end(self):
            calls.append("in")
            result = yield
            calls.append("out")
            return result

        @hookbus.hookimpl(optionalhook=True)
        def hook_of_a_later_release(self, anything):
            calls.append("never")

    class First:
        @hookbus.hookimpl(tryfirst=True, specname="epoch_end")
        def under_another_name(self):
            calls.append("first")

    plain = plugin(epoch_end=lambda: calls.append("plain"))
    train(ignite_rig(Task(), tmp_path), First(), Wrapper(), plain, strict=strict)
    assert calls == ["in", "first", "plain", "out"] * 2


class Worsening(Task):
    """Its validation loss is that of the script for each epoch, which its weights tell."""

    epochs = 8

    def __init__(self, script, trained=0):
        super().__init__(noisy=False)
        self.script, self.batches_trained = script, trained

    def loss(self, scores, labels):
        loss = super().loss(scores, labels)
        return (
            loss if scores.requires_grad else 0 * loss + self.script[self.batches_trained // 8 - 1]
        )


SCRIPT = [3.0, 2.0, 1.95, 2.5, 1.93, 1.0, 1.0, 1.0]


@every_adapter
@pytest.mark.parametrize(
    ("options", "epochs"),
    [({"patience": 1}, 4), ({"min_delta": 0.1}, 5), ({"mode": "max", "patience": 2}, 3), ({}, 8)],
)
def test_early_stopping(framework, options, epochs, tmp_path):
    rig = RIGS[framework](Worsening(SCRIPT), tmp_path)
    run = hookbus.read_run(train(rig, EarlyStopping("val/loss", **options)).path)
    assert (run.step, run.status) == (8 * epochs, "finished")
    assert ("did not improve" in (run.stop_reason or "")) == (epochs < 8)


@every_adapter
def test_early_stopping_fails_a_fit_whose_loss_is_not_finite(framework, tmp_path):
    run = hookbus.read_run(train(RIGS[framework](Diverging({5}), tmp_path), "early_stopping").path)
    assert (run.step, run.status, run.stop_reason) == (5, "failed", "the loss was nan at step 5")
    task = Diverging(range(3, 17))
    bus = train(scaled_rig(framework, task, tmp_path, 8.0), "early_stopping", strict=False)
    assert (task.batches_trained, hookbus.read_run(bus.path).status) == (10, "failed")


def test_early_stopping_says_if_its_monitor_never_comes(tmp_path):
    bus = train(ignite_rig(Task(), tmp_path), EarlyStopping("val_loss"), strict=False)
    assert "Did you mean 'val/loss'" in faults(bus)[0]


class Counter:
    def __init__(self):
        self.counts = {"steps": 0, "evaluations": 0, "epochs": 0}
        self.at_start = None

    @hookbus.hookimpl
    def fit_start(self):
        self.at_start = tuple(self.counts.values())

    @hookbus.hookimpl
    def step_end(self):
        self.counts["steps"] += 1

    @hookbus.hookimpl
    def evaluation_end(self):
        self.counts["evaluations"] += 1

    @hookbus.hookimpl
    def epoch_end(self):
        self.counts["epochs"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


@every_adapter
@pytest.mark.parametrize("same_run", [False, True])
def test_plugins_go_on_from_a_checkpoint_as_if_unbroken(framework, same_run, tmp_path):
    def fit(resumed, task, **options):
        counter = Counter()
        plugins = [EarlyStopping(min_delta=0.1), counter]
        with hookbus.Bus(plugins=plugins, strict=True, **options) as bus:
            FITS[framework](bus, task, tmp_path, resumed)
        return bus, counter

    first, _ = fit(0, Worsening(SCRIPT))
    second, counter = fit(3, Worsening(SCRIPT, 24), resume=first.path if same_run else None)
    assert (counter.at_start, first.step, second.step) == ((24, 3, 3), 40, 40)
    assert (steps(second, "val/loss")[-2:], faults(second)) == ([32, 40], [])


@every_adapter
def test_the_weight_average_is_evaluated_trains_nothing_and_resumes(framework, tmp_path):
    def fit(resumed):
        task = Task(noisy=False)
        with hookbus.Bus(plugins=[WeightAverage(0.5)], strict=True) as bus:
            FITS[framework](bus, task, tmp_path, resumed)
        return task.weights(), values(bus, "val/loss")

    task, expected = Task(noisy=False), []
    optimizer = task.make_optimizer(task.model.parameters())
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(task.model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
    for _ in range(task.epochs):
        for x, y in task.train_loader:
            optimizer.zero_grad()
            task.loss(task.model(x), y).backward()
            optimizer.step()
            average.update_parameters(task.model)
        x, y = task.val_loader.dataset[:]
        expected.append(task.loss(average(x), y).item())
    (weights, whole), (_, resumed) = fit(0), fit(1)
    assert (whole, resumed) == (pytest.approx(expected), pytest.approx(expected[1:]))
    assert weights[0] == pytest.approx(task.weights()[0], abs=1e-6)


def test_a_checkpoint_in_mid_epoch_has_that_steps_state_and_loses_no_metric(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from support.rigs import Steps

    class Late(Steps):
        def on_train_batch_end(self, outputs, batch, index):
            self.log("late", float(index))

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": 1}
    bus = train(lightning_rig(Task(), tmp_path, steps=Late, **options), Counter())
    assert torch.load(tmp_path / "step=3.ckpt")["hookbus"]["plugins"]["Counter"]["steps"] == 3
    assert stream(bus)["train/late"] == [(step + 1, step) for step in range(8)]
    assert steps(bus, "train/loss") == list(range(1, 9))


@every_adapter
def test_a_resumed_run_restores_states_without_any_checkpoint(framework, tmp_path):
    first, counter = train(RIGS[framework](Task(), tmp_path), Counter()), Counter()
    train(RIGS[framework](Task(), tmp_path), counter, resume=first.path)
    assert counter.at_start == (16, 2, 2)


def test_a_resumed_run_goes_back_to_the_state_of_its_step(tmp_path):
    first, counter = train(ignite_rig(Task(), tmp_path), Counter()), Counter()
    rig = ignite_rig(Task(), tmp_path)
    rig.trainer.load_state_dict({"iteration": 8, "epoch_length": 8, "max_epochs": 2})
    train(rig, counter, resume=first.path)
    assert counter.at_start == (8, 1, 1)


def test_a_state_that_is_no_plain_data_is_reported_and_spoils_no_checkpoint(tmp_path):
    odd = Counter()
    odd.counts["other"] = object()
    with hookbus.Bus(plugins=[odd, Counter()]) as bus:
        FITS["lightning"](bus, Task(), tmp_path, 0)
    assert list(torch.load(tmp_path / "epoch=1.ckpt")["hookbus"]["plugins"]) == ["Counter/1"]
    assert ["Counter.state_dict: TypeError" in fault for fault in faults(bus)] == [True]
