"""The training thread never waits for a device.

Without a GPU, a tensor subclass stands in for one and fails the test if it is read too early.
"""

import pytest
import torch
from torch.utils._pytree import tree_flatten

import hookbus
from hookbus.testing import Task, assert_same_stream
from hookbus_torch import TorchLoop
from support.runs import media, steps, stream

READS = {"item", "__float__", "__bool__", "__int__", "tolist", "numpy", "cpu", "__array__"}


class Device:
    finished = 0
    """Copies up to this number have arrived."""
    started = 0
    waits = 0


class Event:
    def record(self, stream):
        self.number = Device.started

    def query(self):
        return self.number <= Device.finished

    def synchronize(self):
        Device.waits += 1
        Device.finished = self.number


class InFlight(torch.Tensor):
    def detach(self):
        return self

    def numpy(self, force=False):
        assert self.number <= Device.finished, "a copy was read before it had arrived"
        return self.as_subclass(torch.Tensor).numpy(force=force)


class Remote(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function.__name__ not in READS, f"{function.__name__} waits for the device"
        result = super().__torch_function__(function, types, args, kwargs)
        if function.__name__ == "to" and "cpu" in [
            a for a in tree_flatten(args)[0] if isinstance(a, str)
        ]:
            assert kwargs.get("non_blocking"), "a blocking copy waits for the device"
            Device.started += 1
            result = result.clone().as_subclass(InFlight)
            result.number = Device.started
        return result


def remote(value):
    return torch.as_tensor(value).detach().clone().as_subclass(Remote)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    Device.finished = Device.started = Device.waits = 0
    return Device


def test_values_are_journaled_in_order_once_they_arrive(device):
    with hookbus.Bus(strict=True) as bus:
        value = remote(1.0)
        bus.log({"x": value, "picture": hookbus.Image(remote(torch.ones(2, 2)))}, step=1)
        value += 5
        bus.log({"x": 2.0}, step=2)
        assert stream(bus) == {}
        device.finished = device.started
        bus.log({"x": remote(3.0), "spread": hookbus.Histogram(remote([1.0, 2.0]))}, step=3)
        assert stream(bus) == {"x": [(1, 1.0), (2, 2.0)]}
        assert device.waits == 0
    assert stream(bus)["x"][-1] == (3, 3.0)
    assert sum(media(bus, "spread")[0].counts) == 2


def test_training_reads_nothing_early_even_when_the_device_skips_a_step(device):
    task, losses = Task(), []
    optimizer = torch.optim.SGD(task.model.parameters(), lr=0.0)
    optimizer.step = type(optimizer).profile_hook_step(lambda self: None).__get__(optimizer)
    with hookbus.Bus(strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for index, (x, y) in enumerate(loop.train(task.train_loader)):
            loss = task.loss(task.model(x), y)
            loss.backward()
            losses.append(loss.item())
            if index % 2:
                optimizer.found_inf = remote(float(index == 3))  # As a GradScaler does.
                optimizer.step()
                optimizer.zero_grad()
            loop.record(remote(loss), extra=remote(1.0))
            if index == 5:
                bus.log({"user": 1.0})
                device.finished = device.started - 3
        assert device.waits == 0
    means = [(losses[i] + losses[i + 1]) / 2 for i in (0, 4, 6)]
    assert stream(bus)["train/loss"] == list(zip((1, 2, 3), map(pytest.approx, means), strict=True))
    assert steps(bus, "optim/lr") == steps(bus, "train/extra") == [1, 2, 3]
    assert (steps(bus, "user"), bus.step) == ([2], 3)


def test_watch_measures_on_the_device_without_reading_it(device, monkeypatch):
    from hookbus.plugins import _moments as moments

    values = torch.randn(50_000)
    values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    monkeypatch.setattr(moments, "_flatten", lambda tensor: (tensor, 0))
    rows, sample = moments.measure(remote(values * 8), remote(8.0))
    found, finite = moments.merge(rows.as_subclass(torch.Tensor).tolist()), values[3:].double()
    assert (found.count, found.min, found.max) == (len(finite), finite.min(), finite.max())
    assert (found.mean, found.std) == pytest.approx(
        (finite.mean().item(), finite.std(correction=0).item())
    )
    assert len(sample) == moments.SAMPLE


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_no_step_synchronises():
    task = Task(noisy=False)
    model = task.model.cuda()
    optimizer, batches = (
        task.make_optimizer(model.parameters()),
        [(x.cuda(), y.cuda()) for x, y in task.train_loader],
    )
    with hookbus.Bus(plugins=[hookbus.Watch(every=2)], strict=True) as bus:
        loop = bus.wrap(TorchLoop(model, optimizer))
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(task.epochs):
                for x, y in loop.train(batches):
                    optimizer.zero_grad()
                    loss = task.loss(model(x), y)
                    loss.backward()
                    optimizer.step()
                    loop.record(loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    expected = {"train/loss": Task(noisy=False).train_by_hand()["train/loss"]}
    assert_same_stream({"train/loss": stream(bus)["train/loss"]}, expected)
