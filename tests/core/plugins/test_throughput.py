import types

import pytest
import torch

import hookbus
from hookbus.plugins import throughput
from hookbus_torch import TorchLoop
from support import processes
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


def test_peak_memory_rises_by_what_a_step_allocates():
    processes.run("""
        import torch, hookbus, hookbus_torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        loop = hookbus_torch.track(model, optimizer, plugins=[hookbus.Throughput(1)])
        for mebibytes in loop.train([0, 0, 2000, 0, 2300]):
            torch.ones(mebibytes * 2**20, dtype=torch.uint8)
            model(torch.ones(1)).backward()
            optimizer.step()
    """)
    _, before, first, kept, second = (
        hookbus.read_run("latest").scalars["memory/peak_host_mib"].values
    )
    assert before < first and kept == pytest.approx(first, abs=5)
    assert second - first == pytest.approx(300, abs=15)
