import pytest
import torch

import hookbus
from hookbus.testing import Task, assert_same_stream
from hookbus_torch import TorchLoop, track
from support.runs import steps, stream


def expected(accumulate):
    wanted = Task(accumulate, noisy=False).train_by_hand()
    del wanted["val/loss"]
    return wanted


def test_an_accelerate_loop():
    from accelerate import Accelerator

    task, accelerator = Task(noisy=False), Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = task.make_optimizer(task.model.parameters())
    model, optimizer, loader = accelerator.prepare(task.model, optimizer, task.train_loader)
    loop = track(model, optimizer, strict=True)
    for _ in range(task.epochs):
        for x, y in loop.train(loader):
            with accelerator.accumulate(model):
                loss = task.loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            loop.record(loss)
    (bus := hookbus.bus_of(loop)).close()
    assert_same_stream(stream(bus), expected(2))


def test_a_fabric_loop():
    from lightning.fabric import Fabric

    task, fabric = Task(noisy=False), Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(task.model, task.make_optimizer(task.model.parameters()))
    with hookbus.Bus(plugins=[hookbus.Watch(100)], strict=True) as bus:
        loop = bus.wrap(TorchLoop(model, optimizer))
        assert loop.model is task.model
        for _ in range(task.epochs):
            for x, y in loop.train(fabric.setup_dataloaders(task.train_loader)):
                optimizer.zero_grad()
                loss = task.loss(model(x), y)
                loop.record(loss)
                fabric.backward(loss)
                optimizer.step()
    assert_same_stream(stream(bus), expected(1))


def run_steps(loop, task, optimizer, batches, **options):
    for x, y in loop.train(batches, **options):
        optimizer.zero_grad()
        loss = task.loss(task.model(x), y)
        loss.backward()
        optimizer.step()
        loop.record(loss, size=len(y))
        yield


def test_break_a_scheduler_and_a_resumed_epoch():
    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    with hookbus.Bus(strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        list(run_steps(loop, task, optimizer, task.train_loader))
        for count, _ in enumerate(run_steps(loop, task, optimizer, task.train_loader)):
            if count == 2:
                break
    with hookbus.Bus(resume="latest", strict=True) as bus:
        list(run_steps(bus.wrap(loop), task, optimizer, task.train_loader, epoch=1))
    assert steps(bus, "train/size") == [*range(1, 12), *range(9, 17)]
    assert hookbus.read_run(bus.path).params["fit1/scheduler"] == type(scheduler).__name__


def test_record_outside_a_batch_shows_the_fix():
    task = Task()
    with hookbus.Bus() as bus:
        loop = bus.wrap(TorchLoop(task.model, task.make_optimizer(task.model.parameters())))
        with pytest.raises(hookbus.SetupError, match=r"loop\.train\(loader\)"):
            loop.record(1.0)


def test_an_attempt_that_runs_out_of_memory_is_no_fit():
    from accelerate.utils import find_executable_batch_size

    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())

    @find_executable_batch_size(starting_batch_size=9)
    def attempt(size):
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for x, y in loop.train(torch.utils.data.DataLoader(task.train_loader.dataset, size)):
            if size > 8:
                raise RuntimeError("CUDA out of memory.")
            loop.record(loss := task.loss(task.model(x), y))
            loss.backward()
            optimizer.step()

    with hookbus.Bus(plugins=["log_model"], strict=True) as bus:
        attempt()
    run = hookbus.read_run(bus.path)
    assert (run.status, run.params["fit1/batch_size"], run.faults) == ("finished", 8, [])
    assert [record.step for record in run.media] == [8]
