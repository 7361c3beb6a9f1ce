import pickle

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import FastaiLRFinder, PiecewiseLinear
from ignite.metrics import Accuracy, Average, RunningAverage

import hookbus
from hookbus.testing import RecordingPlugin, Task
from hookbus_ignite import private
from support.rigs import ignite_rig
from support.runs import steps, stream, train, values


def engine_with(output, task, optimizers=None):
    optimizers = optimizers or [task.make_optimizer(task.model.parameters())]

    def step(engine, batch):
        loss = task.loss(task.model(batch[0]), batch[1])
        task.model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return output(loss)

    return Engine(step), {"model": task.model, "optimizer": optimizers}


def test_dict_outputs_and_metrics_arrive_even_if_attached_after_wrapping():
    task = Task()
    engine, options = engine_with(
        lambda loss: {"loss": loss, "aux": {"a": 2}, "y": torch.ones(3)}, task
    )
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(engine, **options)
        RunningAverage(output_transform=lambda out: out["loss"]).attach(engine, "loss")
        Average(output_transform=lambda out: out["aux"]["a"]).attach(engine, "mean_aux")
        engine.run(task.train_loader, 2)
    found = stream(bus)
    assert found["train/aux/a"] == [(step, 2.0) for step in range(1, 17)]
    assert found["train/mean_aux"] == [(8, 2.0), (16, 2.0)]
    assert found["train/loss_running"][-1][1] == pytest.approx(engine.state.metrics["loss"])
    assert found["train/loss"][-1][1] == engine.state.output["loss"].item()
    assert "train/y" not in found


def test_two_optimizers_make_one_step_and_output_transform_picks_the_loss():
    task = Task()
    first, *rest = task.model.parameters()
    optimizers = [torch.optim.SGD([first], 0.1), torch.optim.SGD(rest, 0.2)]
    engine, options = engine_with(lambda loss: (0.5, loss.item()), task, optimizers)
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(engine, **options, output_transform=lambda out: out[1]).run(task.train_loader)
    assert stream(bus)["train/loss"][-1] == (8, engine.state.output[1])
    assert set(values(bus, "optim/lr/opt1")) == {0.2}


def test_one_evaluator_on_several_loaders_in_mid_epoch_never_merges():
    task, spy = Task(), RecordingPlugin()
    engine, options = engine_with(lambda loss: loss.item(), task)
    shared, other = (create_supervised_evaluator(task.model, {"acc": Accuracy()}) for _ in "12")
    extra = torch.utils.data.Subset(task.val_loader.dataset, range(8))

    @engine.on(Events.ITERATION_COMPLETED(every=4))
    def evaluate():
        for loader in (task.train_loader, task.val_loader, torch.utils.data.DataLoader(extra, 4)):
            shared.run(loader)
        other.run(list(task.val_loader))

    with hookbus.Bus(plugins=[spy], strict=True) as bus:
        bus.wrap(engine, **options, evaluators={"val": shared, "test/ood": other})
        engine.run(task.train_loader)
    found = {
        name: [step for step, _ in points] for name, points in stream(bus).items() if "acc" in name
    }
    assert found == {name: [4, 8] for name in ("train/acc", "val/acc", "val/acc/1", "test/acc/ood")}
    assert steps(bus, "train/loss") == list(range(1, 9))
    assert spy.unclosed() == []


def test_ignites_own_finder_leaves_no_points(tmp_path):
    rig = ignite_rig(task := Task(), tmp_path)
    saved = {name: rig.wrap_options[name] for name in ("model", "optimizer")}
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        with FastaiLRFinder().attach(
            rig.trainer, saved, num_iter=12, start_lr=1e-4, end_lr=0.1
        ) as engine:
            engine.run(task.train_loader, 2)
        assert stream(bus) == {}


def test_interrupt_and_a_longer_second_run_go_on_counting(tmp_path):
    rig = ignite_rig(task := Task(), tmp_path)
    rig.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), rig.trainer.interrupt)
    with hookbus.Bus(strict=True) as bus:
        engine = bus.wrap(rig.trainer, **rig.wrap_options)
        for epochs in (1, 1, 2):
            engine.run(task.train_loader, epochs)
    assert steps(bus, "train/loss") == list(range(1, 17))
    assert values(bus, "epoch") == [0] * 8 + [1] * 8


def test_a_restored_state_finds_its_step_under_accumulation(tmp_path):
    first = train(ignite_rig(Task(accumulate=4), tmp_path))
    rig = ignite_rig(Task(accumulate=4), tmp_path)
    rig.trainer.load_state_dict({"iteration": 8, "epoch_length": 8, "max_epochs": 2})
    assert steps(train(rig, resume=first.path), "train/loss") == [1, 2, 3, 4, 3, 4]


def test_a_scheduler_is_named_and_another_hyperparameter_that_varies_is_logged(tmp_path):
    rig = ignite_rig(Task(), tmp_path)
    schedule = PiecewiseLinear(rig.wrap_options["optimizer"], "dampening", [(0, 0.0), (15, 0.3)])
    rig.trainer.add_event_handler(Events.ITERATION_STARTED, schedule)
    params = hookbus.read_run(train(rig).path).params
    assert params["fit1/scheduler"] == "PiecewiseLinear"
    assert (params["fit1/optim/dampening/initial"], params["fit1/optim/dampening/final"]) == (
        0,
        0.3,
    )
    assert params["fit1/optim/lr"] == 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": None}, "model must be.*model=model"),
        ({"optimizer": None}, "optimizer must be.*optimizer=opt"),
        ({"evaluators": ["val"]}, "evaluators must be a dict"),
        ({"evaluator": None}, "Unknown option 'evaluator'.*Did you mean 'evaluators'"),
    ],
)
def test_set_up_mistakes_show_the_fix(change, message, tmp_path):
    rig = ignite_rig(Task(), tmp_path)
    with pytest.raises(hookbus.SetupError, match=message):
        hookbus.wrap(rig.trainer, **{**rig.wrap_options, **change})


def test_the_wrong_optimizer_is_reported(tmp_path):
    rig = ignite_rig(task := Task(), tmp_path)
    task.epochs = 9
    rig.wrap_options["optimizer"] = task.make_optimizer(task.model.parameters())
    assert "never stepped" in hookbus.read_run(train(rig, strict=False).path).faults[0]


def test_the_private_api_is_where_it_was():
    engine, handler = Engine(passthrough), FastaiLRFinder()
    engine.register_events("custom")
    engine.add_event_handler(Events.ITERATION_STARTED(every=2), handler.get_results)
    assert (private.process_function(engine), private.handler_objects(engine)) == (
        passthrough,
        [handler],
    )
    private.start_afresh(engine)
    engine.fire_event("custom")
    assert private.handler_objects(engine) == []


def passthrough(engine, batch):
    return batch


def test_a_pickled_engine_holds_nothing_of_hookbus():
    task = Task()
    options = {"model": task.model, "optimizer": task.make_optimizer(task.model.parameters())}
    with hookbus.Bus() as bus:
        pickled = pickle.dumps(bus.wrap(Engine(passthrough), **options))
    assert b"hookbus" not in pickled
    assert pickle.loads(pickled).run([1, 2]).output == 2


@pytest.mark.parametrize(
    ("output", "found"),
    [
        (lambda loss: {"total": loss}, "a dict of 'total'"),
        (lambda loss: (loss, loss * 2), "a tuple"),
        (lambda loss: None, "no step had a loss"),
    ],
)
def test_an_output_with_no_recognisable_loss_is_reported(output, found):
    engine, options = engine_with(output, task := Task())
    with hookbus.Bus() as bus:
        bus.wrap(engine, **options).run(task.train_loader)
    (fault,) = hookbus.read_run(bus.path).faults
    assert found in fault and "output_transform=" in fault


def test_a_short_vector_in_the_output_is_a_metric_and_a_batch_of_scores_is_not():
    output = {"parts": torch.tensor([1.0, 2.0]), "scores": torch.ones(8)}
    engine, options = engine_with(lambda loss: {"loss": loss, **output}, task := Task())
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(engine, **options).run(task.train_loader)
    names = {name for name in stream(bus) if name.startswith("train/")}
    assert names == {"train/loss", "train/parts/0", "train/parts/1"}
