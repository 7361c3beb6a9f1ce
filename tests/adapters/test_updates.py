"""Every update is counted, whichever optimizer makes it, and only real ones are."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hookbus
from hookbus.testing import RecordingPlugin, Task
from hookbus_torch import TorchLoop
from support.rigs import RIGS, Steps, ignite_rig, lightning_rig, lightning_trainer, scaled_rig
from support.runs import faults, steps, stream, train, values

EIGHT = list(range(1, 9))


def backward(task, batch):
    loss = task.loss(task.model(batch[0]), batch[1])
    loss.backward()
    return loss


def run(task, optimizer, body, *plugins, epochs=1, **options):
    """Train in a plain loop, where `body(index, batch)` returns the loss."""
    with hookbus.Bus(plugins=plugins, strict=True, **options) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for _ in range(epochs):
            for index, batch in enumerate(loop.train(task.train_loader)):
                loop.record(body(index, batch))
    return bus


def stepping(task, choose):
    def body(index, batch):
        task.model.zero_grad()
        loss = backward(task, batch)
        for optimizer in choose(index):
            optimizer.step()
        return loss

    return body


def test_an_optimizer_that_is_swapped_in_takes_over_the_names():
    task, made = Task(), {}
    first = torch.optim.Adam(task.model.parameters(), 0.01)

    def choose(index):
        if index == 3:
            made["second"] = torch.optim.SGD(task.model.parameters(), 0.5)
        return [made.get("second", first)]

    bus = run(task, first, stepping(task, choose))
    assert stream(bus)["optim/lr"] == list(zip(EIGHT, [0.01] * 3 + [0.5] * 5, strict=True))
    params = hookbus.read_run(bus.path).params
    assert (params["fit1/optimizer"], params["fit1/optimizer.v2"]) == ("Adam", "SGD")
    assert faults(bus) == []


def test_one_that_is_built_later_joins_and_another_models_does_not():
    task, other = Task(), torch.nn.Linear(1, 1)
    head, *rest = task.model.parameters()
    first, later = torch.optim.SGD([head], 0.1), torch.optim.SGD(rest, 0.2)
    foreign = torch.optim.SGD(other.parameters(), 9.0)
    other(torch.ones(1)).backward()
    order = [[first, foreign], [foreign], [later, first], [later]]
    found = stream(run(task, first, stepping(task, lambda index: order[min(index, 3)])))
    assert found["optim/lr"] == list(zip(range(1, 8), [0.1, *[0.2] * 6], strict=True))
    assert found["optim/lr/opt0"] == [(2, 0.1)]


def test_a_fit_that_was_left_open_takes_nothing_from_the_next():
    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())
    with hookbus.Bus() as earlier:
        assert list(earlier.wrap(TorchLoop(task.model, optimizer)).train([])) == []
        later = run(task, optimizer, stepping(task, lambda _: [optimizer]))
    assert (earlier.step, later.step) == (0, 8)


class Unhooked(torch.optim.Optimizer):
    """Never calls its parent's constructor, as most Lookahead wrappers do not."""

    def __init__(self, inner):
        self.inner, self.defaults, self.state = inner, inner.defaults, inner.state

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


class HomeMade(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.param_groups = [{"params": list(parameters), "lr": 0.1}]
        self.defaults, self.state = {"lr": 0.1}, {}

    def step(self, closure=None):
        loss = closure() if closure else None
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
        return loss

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def zero_grad(self, set_to_none=True):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None


@pytest.mark.parametrize("framework", RIGS)
@pytest.mark.parametrize("make", [lambda p: Unhooked(torch.optim.SGD(p, 0.1)), HomeMade])
def test_an_optimizer_without_step_hooks(framework, make, tmp_path):
    task = Task()
    task.make_optimizer = make
    bus = train(RIGS[framework](task, tmp_path))
    assert stream(bus)["optim/lr"] == [(step, 0.1) for step in range(1, 17)]


def test_a_wrapper_whose_own_step_is_never_called():
    class Sam(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = torch.optim.SGD(self.param_groups, 0.1)

    task = Task()
    sam = Sam(task.model.parameters())
    bus = run(task, sam, stepping(task, lambda _: [sam.base]))
    assert (steps(bus, "train/loss"), faults(bus)) == (EIGHT, [])


@pytest.mark.parametrize("record_first", [False, True])
def test_each_of_several_updates_in_one_batch_is_a_step(record_first):
    task, losses = Task(), []
    optimizer = task.make_optimizer(task.model.parameters())
    with hookbus.Bus(strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for batch in loop.train(task.train_loader):
            for _ in range(3):
                optimizer.zero_grad()
                losses.append(backward(task, batch).item())
                actions = [optimizer.step, lambda: loop.record(losses[-1])]
                for action in reversed(actions) if record_first else actions:
                    action()
    assert stream(bus)["train/loss"] == list(enumerate(losses, 1))


def test_an_update_after_the_last_batch_takes_the_open_window():
    task, losses, spy = Task(), [], RecordingPlugin()
    optimizer = task.make_optimizer(task.model.parameters())
    with hookbus.Bus(plugins=[spy], strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for index, batch in enumerate(loop.train(task.train_loader), 1):
            losses.append(backward(task, batch).item())
            loop.record(losses[-1])
            if index == 5:
                optimizer.step()
                optimizer.zero_grad()
        optimizer.step()
    assert values(bus, "train/loss") == pytest.approx([sum(losses[:5]) / 5, sum(losses[5:]) / 3])
    assert spy.unclosed() == []


def scaled(task, optimizer, factor, window=1):
    scaler, losses = torch.amp.GradScaler("cpu"), []

    def body(index, batch):
        loss = task.loss(task.model(batch[0]), batch[1]) * factor(len(losses))
        losses.append(loss.item())
        scaler.scale(loss).backward()
        if index % window == window - 1:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
        return loss

    return body, losses


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_seen_though_gradients_are_only_zeroed(fused):
    task = Task()
    optimizer = torch.optim.AdamW(task.model.parameters(), fused=fused)
    body, losses = scaled(task, optimizer, lambda index: math.nan if index == 2 else 1, window=2)
    bus = run(task, optimizer, body)
    expected = [(losses[i] + losses[i + 1]) / 2 for i in (0, 4, 6)]
    assert (values(bus, "train/loss"), faults(bus)) == (pytest.approx(expected), [])


@pytest.mark.parametrize("framework", RIGS)
def test_a_long_run_of_skipped_steps_is_reported_once(framework, tmp_path):
    class Diverging(Task):
        batches = 0

        def loss(self, scores, labels):
            self.batches += scores.requires_grad
            return super().loss(scores, labels) * (math.nan if self.batches > 3 else 1)

    bus = train(scaled_rig(framework, Diverging(), tmp_path, 8.0), strict=False)
    (fault,) = faults(bus)
    assert "8 updates in a row were skipped after step 3" in fault and "loss is nan" in fault


@pytest.mark.parametrize(
    "clip", [lambda p: clip_grad_norm_(p, 0.01), lambda p: clip_grad_value_(p, 0.001)]
)
def test_the_norm_is_that_before_clipping(clip):
    task, norms = Task(), []
    optimizer = task.make_optimizer(task.model.parameters())

    def norm():
        return torch.nn.utils.get_total_norm([p.grad for p in task.model.parameters()]).item()

    def body(index, batch):
        optimizer.zero_grad()
        backward(task, batch)
        norm()  # Reading it early is no clipping.
        loss = backward(task, batch)
        norms.append(norm())
        clip(task.model.parameters())
        clip_grad_norm_(task.model.parameters(), 0.005)
        optimizer.step()
        return loss

    bus = run(task, optimizer, body, hookbus.Watch(2))
    assert values(bus, "grad/norm") == pytest.approx(norms[1::2], rel=1e-5)
    assert max(values(bus, "gradients/0.weight/norm")) <= 0.005


def test_torch_is_left_as_it_was():
    from torch.optim import optimizer

    def state():
        patched = torch.amp.GradScaler.step, dict(vars(torch.nn.utils.clip_grad))
        return patched, list(optimizer._global_optimizer_pre_hooks)

    before, task = state(), Task()
    sgd = task.make_optimizer(task.model.parameters())
    run(task, sgd, stepping(task, lambda _: [sgd]))
    assert state() == before


def test_a_compiled_update_is_counted():
    task = Task()
    optimizer = torch.optim.Adam(task.model.parameters())

    @torch.compile(backend="eager")
    def update():
        clip_grad_norm_(task.model.parameters(), 1.0)
        optimizer.step()

    def body(index, batch):
        optimizer.zero_grad()
        loss = backward(task, batch)
        update()
        return loss

    assert steps(run(task, optimizer, body), "train/loss") == EIGHT


@pytest.mark.parametrize("decays_first", [False, True])
def test_a_rate_that_a_subclass_sets_is_the_one_that_it_used(decays_first):
    class Halving(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] /= 1 + decays_first
            used.append(self.param_groups[0]["lr"])
            super().step()
            self.param_groups[0]["lr"] /= 2 - decays_first

    task, used = Task(), []
    torch.optim.SGD(task.model.parameters())  # Only now does the parent's step have hooks.
    optimizer = Halving(task.model.parameters(), 0.1)
    assert values(run(task, optimizer, stepping(task, lambda _: [optimizer])), "optim/lr") == used


def test_a_rate_that_cannot_be_known_is_not_logged_as_the_rate():
    class Halving(HomeMade):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2

    task = Task()
    optimizer = Halving(task.model.parameters())
    bus = run(task, optimizer, stepping(task, lambda _: [optimizer]))
    assert "optim/lr" not in stream(bus)
    assert values(bus, "optim/lr_setting")[:2] == [0.05, 0.025]


def test_adafactor_with_relative_steps_has_its_true_rate_and_no_search():
    from transformers.optimization import Adafactor, AdafactorSchedule

    task = Task()
    optimizer = Adafactor(task.model.parameters(), warmup_init=True, scale_parameter=False)
    AdafactorSchedule(optimizer)
    body = stepping(task, lambda _: [optimizer])
    assert values(run(task, optimizer, body), "optim/lr") == [1e-6 * step for step in EIGHT]
    with pytest.raises(hookbus.SetupError, match="sets its own rate"):
        hookbus.find_lr(TorchLoop(task.model, optimizer), task.train_loader, lambda b: body(0, b))


def test_a_plateau_scheduler_is_recognised():
    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    body = stepping(task, lambda _: [optimizer])
    bus = run(task, optimizer, lambda *given: (body(*given), scheduler.step(1.0))[0])
    params = hookbus.read_run(bus.path).params
    assert (params["fit1/scheduler"], params["fit1/optim/lr/final"]) == ("ReduceLROnPlateau", 0.05)
    assert "fit1/optim/lr" not in params


class Uneven(Steps):
    """One optimizer steps on every second batch, and the other on every third."""

    def __init__(self, task):
        super().__init__(task)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        loss = super().training_step(batch, index)
        self.manual_backward(loss)
        for optimizer, interval in zip(self.optimizers(), (2, 3), strict=True):
            if index % interval == 0:
                optimizer.step()

    def configure_optimizers(self):
        first, *rest = self.parameters()
        return torch.optim.SGD([first], 0.1), torch.optim.SGD(rest, 0.1)


def test_a_lightning_checkpoint_keeps_its_step_in_a_new_run(tmp_path):
    rig = lightning_rig(task := Task(), tmp_path, steps=Uneven, max_epochs=1)
    with hookbus.Bus() as first:
        first.wrap(rig.trainer).fit(*rig.fit_args)
        rig.trainer.save_checkpoint("one.ckpt")
    with hookbus.Bus() as second:
        second.wrap(lightning_trainer(task, tmp_path)).fit(*rig.fit_args, ckpt_path="one.ckpt")
    assert (first.step, steps(second, "train/loss")) == (5, [6, 7, 8, 9, 10])


def test_an_ignite_checkpoint_keeps_its_step_in_a_new_run(tmp_path):
    rig = ignite_rig(task := Task(), tmp_path)
    with hookbus.Bus() as first:
        engine = first.wrap(rig.trainer, **rig.wrap_options)
        for _ in range(2):  # The engine starts counting again, and the run does not.
            engine.run(task.train_loader, 1)
        torch.save(engine.state_dict(), "engine.pt")
    rig = ignite_rig(task, tmp_path)
    with hookbus.Bus() as second:
        engine = second.wrap(rig.trainer, **rig.wrap_options)
        engine.load_state_dict(torch.load("engine.pt"))
        engine.run(task.train_loader, 2)
    assert steps(second, "train/loss") == list(range(17, 25))
    assert set(values(second, "epoch")) == {2}


@pytest.mark.parametrize(("given", "first"), [({}, 7), ({"step": 40}, 41)])
def test_a_resumed_plain_loop_finds_its_step_under_accumulation(given, first):
    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())
    with hookbus.Bus(strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for index, batch in enumerate(loop.train(task.train_loader, epoch=3, **given), 1):
            loop.record(backward(task, batch))
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert steps(bus, "train/loss") == [first, first + 1]
