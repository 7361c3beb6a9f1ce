"""Sets a plain loop up for `hookbus.testing`'s task."""

import itertools
from pathlib import Path
from typing import Any

import torch

from hookbus.testing import Rig, Task
from hookbus_torch.loop import TorchLoop


def rig(task: Task, folder: Path, optimizer: Any = None) -> Rig:
    model, searched = task.model, itertools.count(1)
    optimizer = optimizer or task.make_optimizer(model.parameters())
    loop = TorchLoop(model, optimizer)

    def step(batch: Any, count: int) -> Any:
        model.train()
        loss = task.loss(model(batch[0]), batch[1])
        (loss / task.accumulate).backward()
        if count % task.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def fit() -> None:
        with loop:
            for _ in range(task.epochs):
                for count, batch in enumerate(loop.train(task.train_loader), 1):
                    loop.record(step(batch, count))
                model.eval()
                with torch.no_grad():
                    for x, y in loop.evaluate(task.val_loader):
                        loop.record(task.loss(model(x), y))

    return Rig(loop, fit, fit_args=(task.train_loader, lambda batch: step(batch, next(searched))))
