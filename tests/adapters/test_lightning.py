import importlib
import pickle

import pytest
import torch
import torchmetrics

import hookbus
from hookbus.testing import RecordingPlugin, Task
from support.rigs import Steps, lightning_rig, lightning_trainer
from support.runs import steps, stream, train, values


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def namespace(request):
    return request.param


class Logging(Steps):
    def __init__(self, task):
        super().__init__(task)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, index):
        loss = self.task.loss(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        self.log("loss", loss * 2)
        self.log("index", float(index))
        self.log("hidden", 1.0, logger=False)
        if index == 0:
            self.log("first_only", 1.0)
        return loss

    def on_train_batch_end(self, *_):
        self.log("after_batch", 1.0)

    def on_train_epoch_end(self):
        self.log("val_summary", 3.0)

    def validation_step(self, batch, index, dataloader_idx=0):
        super().validation_step(batch, index)
        self.accuracy(self(batch[0]), batch[1])
        self.log("valid_loss", 5.0)
        self.log("val/acc", self.accuracy)

    def on_validation_epoch_end(self):
        self.log("late", 7.0)


def test_everything_given_to_self_log_arrives_once_and_unmerged(namespace, tmp_path):
    """Also fails if the private API that the adapter reads has moved."""
    rig = lightning_rig(Task(accumulate=2), tmp_path, namespace, Logging)
    bus = train(rig)
    found, losses = stream(bus), values(bus, "train/loss")
    assert found["train/index"][:4] == [(1, 0.5), (2, 2.5), (3, 4.5), (4, 6.5)]
    assert found["train/first_only"] == [(1, 1.0), (5, 1.0)]
    assert len(found["train/after_batch"]) == 8
    assert values(bus, "train/loss_epoch") == pytest.approx(
        [sum(losses[:4]) / 4, sum(losses[4:]) / 4]
    )
    doubled = [
        name
        for name in found
        if [v for _, v in found[name]] == pytest.approx([2 * x for x in losses])
    ]
    copies = [name for name in found if [v for _, v in found[name]] == pytest.approx(losses)]
    assert (len(doubled), copies) == (1, ["train/loss"])
    assert found["val/valid_loss"] == [(4, 5.0), (8, 5.0)]
    assert found["val/late"] == [(4, 7.0), (8, 7.0)]
    assert found["val/summary"] == [(4, 3.0), (8, 3.0)]
    assert found["val/acc"][-1][1] == rig.trainer.callback_metrics["val/acc"].item()
    assert not any("hidden" in name for name in found)


def test_mid_epoch_validation_on_two_loaders_then_test(namespace, tmp_path):
    task, spy = Task(), RecordingPlugin()
    rig = lightning_rig(task, tmp_path, namespace, val_check_interval=4, max_epochs=1)
    module = rig.fit_args[0]
    with hookbus.Bus(plugins=[spy], strict=True) as bus:
        trainer = bus.wrap(rig.trainer)
        trainer.fit(module, task.train_loader, [task.val_loader, task.train_loader])
        logged = dict(trainer.callback_metrics)
        (result,) = trainer.test(module, task.val_loader, verbose=False)
    for index in "01":
        assert steps(bus, f"val/loss/{index}") == [4, 8]
        assert (
            values(bus, f"val/loss/{index}")[-1]
            == logged[f"val_loss/dataloader_idx_{index}"].item()
        )
    assert stream(bus)["test/val_loss"] == [(8, result["val_loss"])]
    assert spy.unclosed() == []


class TwoOptimizers(Steps):
    def __init__(self, task):
        super().__init__(task)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            loss = self.task.loss(self(batch[0]), batch[1])
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        first, *rest = self.parameters()
        return torch.optim.SGD([first], lr=0.1), torch.optim.Adam(rest, lr=0.01)


def test_two_optimizers_on_one_batch_make_one_step(namespace, tmp_path):
    bus = train(lightning_rig(Task(), tmp_path, namespace, TwoOptimizers))
    assert steps(bus, "train/loss") == steps(bus, "optim/lr/opt1") == list(range(1, 17))
    assert set(values(bus, "optim/lr/opt0")) == {0.1}
    assert set(values(bus, "optim/momentum/opt1")) == {0.9}


class Restarts(Steps):
    def configure_optimizers(self):
        first, *rest = self.parameters()
        self.used = []

        class Spy(torch.optim.SGD):
            def step(inner, closure):
                self.used.append([group["lr"] for group in inner.param_groups])
                return super().step(closure)

        torch.optim.SGD([first], lr=1)  # Once this exists, the subclass fires each hook twice.
        optimizer = Spy(
            [{"params": [first], "lr": 0.01, "name": "stem"}, {"params": rest, "name": "head"}],
            lr=0.1,
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_each_logged_rate_is_the_one_that_its_update_used(tmp_path):
    rig = lightning_rig(Task(), tmp_path, steps=Restarts)
    bus = train(rig)
    logged = zip(values(bus, "optim/lr/stem"), values(bus, "optim/lr/head"), strict=True)
    assert list(map(list, logged)) == rig.fit_args[0].used
    params = hookbus.read_run(bus.path).params
    assert params["fit1/scheduler"] == "CosineAnnealingWarmRestarts"
    assert params["fit1/optim/nesterov/head"] is False
    assert params["fit1/optim/lr/head/initial"] == params["fit1/optim/lr/head/max"] == 0.1


def test_lbfgs_and_a_skipped_batch_count_as_they_should(tmp_path):
    class Odd(Steps):
        def training_step(self, batch, index):
            return None if index % 2 else super().training_step(batch, index)

    class Lbfgs(Steps):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    assert steps(train(lightning_rig(Task(), tmp_path, steps=Odd)), "optim/lr") == list(range(1, 9))
    assert steps(train(lightning_rig(Task(), tmp_path, steps=Lbfgs)), "train/loss") == list(
        range(1, 17)
    )


def test_the_tuner_leaves_no_points(namespace, tmp_path):
    rig = lightning_rig(Task(), tmp_path, namespace)
    module, loader, _ = rig.fit_args
    module.lr = 0.1
    with hookbus.Bus(strict=True) as bus:
        tuner = importlib.import_module(f"{namespace}.tuner").Tuner(bus.wrap(rig.trainer))
        tuner.lr_find(module, loader, num_training=10)
        assert stream(bus) == {}
        rig.fit()
    assert steps(bus, "train/loss") == list(range(1, 17))


def test_a_restored_checkpoint_continues_from_its_own_step(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    task = Task()
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    rig = lightning_rig(
        task, tmp_path, steps=TwoOptimizers, callbacks=[saver], enable_checkpointing=True
    )
    task.fail(OSError("crash"), after=22)
    with pytest.raises(OSError, match="crash"), hookbus.Bus(config={"epochs": 2}) as bus:
        bus.wrap(rig.trainer).fit(*rig.fit_args)
    with hookbus.Bus(resume=bus.id, config={"epochs": 3}, strict=True) as resumed:
        trainer = resumed.wrap(lightning_trainer(task, tmp_path))
        trainer.fit(*rig.fit_args, ckpt_path=tmp_path / "step=16.ckpt")
    run = hookbus.read_run(bus.path)
    assert (resumed.path, run.status) == (bus.path, "finished")
    assert steps(bus, "train/loss") == [*range(1, 12), *range(9, 17)]
    assert (run.params["epochs"], run.params["epochs.v2"]) == (2, 3)


def test_a_pickled_trainer_holds_nothing_of_hookbus(namespace, tmp_path):
    with hookbus.Bus() as bus:
        trainer = bus.wrap(lightning_trainer(Task(), tmp_path, namespace))
        assert b"hookbus" not in pickle.dumps(trainer)


def test_saved_hyperparameters_become_params(tmp_path):
    rig = lightning_rig(Task(), tmp_path)
    rig.fit_args[0].save_hyperparameters({"width": 16, "api_key": "made-up-value"})
    params = hookbus.read_run(train(rig).path).params
    assert (params["fit1/hparams/width"], params["fit1/hparams/api_key"]) == (16, "***")
