"""Other libraries' optimizers and schedulers, under Lightning's own rate monitor."""

import lightning
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import timm.scheduler
import torch
import torch_optimizer
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger

import hookbus
from hookbus.testing import Task
from hookbus_torch import TorchLoop
from parity import native
from parity.check import check


class Module(lightning.LightningModule):
    def __init__(self, make, schedule=None):
        super().__init__()
        self.task, self.make, self.schedule = Task(), make, schedule
        self.net = self.task.model

    def training_step(self, batch, index):
        loss = self.task.loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = self.make(self.net)
        return ([optimizer], [self.schedule(optimizer)]) if self.schedule else optimizer

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.current_epoch + 1)


def fit(module, wrap=lambda trainer: trainer, folder="tb"):
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=TensorBoardLogger(folder),
        callbacks=[LearningRateMonitor("step")],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    wrap(trainer).fit(module, module.task.train_loader)
    return module.task.weights()


def from_timm(name):
    return lambda net: timm.optim.create_optimizer_v2(net, name, lr=0.01, weight_decay=0.1)


def around_adam(wrapper):
    return lambda net: wrapper(torch.optim.Adam(net.parameters(), 0.01))


TIMM = "adamw lamb lars lion adabelief madgrad rmsproptf muon adafactorbv lookahead_sgd".split()
OPTIMIZERS = {
    **{name: from_timm(name) for name in TIMM},
    "torch_optimizer": around_adam(torch_optimizer.Lookahead),
    "pytorch_optimizer": around_adam(pytorch_optimizer.Lookahead),
    "orthograd": around_adam(pytorch_optimizer.OrthoGrad),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(name):
    plain = fit(Module(OPTIMIZERS[name]), folder="alone")
    with hookbus.Bus(plugins=[hookbus.Watch(8)]) as bus:
        assert fit(Module(OPTIMIZERS[name]), bus.wrap) == plain
    run = check(bus, native.read("tb"), 16)
    assert run.scalars["optim/lr"].values == pytest.approx([0.01] * 16)
    assert run.scalars["grad/norm"].steps == [8, 16]


@pytest.mark.parametrize("name", ["cosine", "tanh", "step", "multistep", "poly"])
def test_a_timm_scheduler(name):
    def schedule(optimizer):
        options = {"num_epochs": 3, "warmup_epochs": 1, "warmup_lr": 0.001, "decay_epochs": 2}
        return timm.scheduler.create_scheduler_v2(optimizer, name, **options)[0]

    with hookbus.Bus() as bus:
        fit(Module(from_timm("adamw"), schedule), bus.wrap)
    found = native.read("tb")
    run = check(bus, found, 16)
    rates = [value for _, value in found.scalars["lr-AdamW/pg1"]]
    assert run.scalars["optim/lr"].values == pytest.approx(rates)
    assert run.params["fit1/scheduler"].endswith("LRScheduler")
    assert run.params["fit1/optim/lr/initial"] == 0.001


def plain_loop(make, update=lambda optimizer, closure: (closure(), optimizer.step())):
    task = Task(noisy=False)
    optimizer = make(task.model.parameters())
    with hookbus.Bus() as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for x, y in loop.train(task.train_loader):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = task.loss(task.model(x), y)
                loss.backward()
                return loss

            loop.record(task.loss(task.model(x), y))
            update(optimizer, closure)
    run = hookbus.read_run(bus.path)
    assert (run.scalars["train/loss"].steps, run.faults) == (list(range(1, 9)), [])
    return run


def in_two_steps(optimizer, closure):
    closure()
    optimizer.first_step(zero_grad=True)
    closure()
    optimizer.second_step()


@pytest.mark.parametrize("update", [in_two_steps, lambda o, closure: (closure(), o.step(closure))])
def test_sam(update):
    run = plain_loop(lambda p: pytorch_optimizer.SAM(p, torch.optim.SGD, lr=0.1), update)
    assert run.scalars["optim/lr"].values == [0.1] * 8


def test_prodigy_logs_its_estimate_and_not_its_multiplier():
    used = []

    def update(optimizer, closure):
        closure()
        used.append(optimizer.param_groups[0]["d"])
        optimizer.step()

    run = plain_loop(prodigyopt.Prodigy, update)
    assert run.scalars["optim/lr"].values == used
    assert used[-1] > used[0]


def test_schedule_free_logs_its_own_warm_up():
    def make(parameters):
        optimizer = schedulefree.AdamWScheduleFree(parameters, 0.04, warmup_steps=4)
        optimizer.train()
        return optimizer

    rates = plain_loop(make).scalars["optim/lr"].values
    assert rates == pytest.approx([0.01, 0.02, 0.03, *[0.04] * 5])


@pytest.mark.parametrize("cls", [timm.optim.Adafactor, transformers.Adafactor])
def test_adafactor_with_relative_steps(cls):
    run = plain_loop(lambda p: cls(p, lr=None, warmup_init=True, scale_parameter=False))
    assert run.scalars["optim/lr"].values == pytest.approx([1e-6 * n for n in range(1, 9)])
    run = plain_loop(lambda p: cls(p, lr=None))
    assert "optim/lr" not in run.scalars
    assert run.params["fit1/optim/lr"] == "set by the optimizer"
