import types

import pytest
import torch

import hookbus
from hookbus.plugins import throughput
from hookbus_torch import TorchLoop
from support.runs import stream


def test_waiting_and_working_are_told_apart_and_evaluation_is_left_out(monkeypatch):
    clock, model = [0.0], torch.nn.Linear(1, 1)
    monkeypatch.setattr(throughput, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    optimizer = torch.optim.SGD(model.parameters())

    def slow_loader():
        for _ in range(3):
            clock[0] += 1
            yield {"x": torch.ones(8, 1)}

    with hookbus.Bus(plugins=[hookbus.Throughput(every=2)], strict=True) as bus:
        loop = bus.wrap(TorchLoop(model, optimizer))
        for batch in loop.train(slow_loader()):
            model(batch["x"]).sum().backward()
            optimizer.step()
            clock[0] += 3
        list(loop.evaluate(slow_loader()))
    found = stream(bus)
    assert found["throughput/samples_per_second"] == [(2, 2.0), (3, 2.0)]
    assert found["throughput/data_wait_fraction"] == [(2, 0.25), (3, 0.25)]
    assert found["memory/peak_host_mib"][0][1] == pytest.approx(5000, abs=4950)
