"""Sets an engine up for `hookbus.testing`'s task."""

from pathlib import Path
from typing import Any

from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss

from hookbus.testing import Rig, Task


def rig(task: Task, folder: Path, optimizer: Any = None) -> Rig:
    optimizer = optimizer or task.make_optimizer(task.model.parameters())
    engine = create_supervised_trainer(
        task.model, optimizer, task.loss, gradient_accumulation_steps=task.accumulate
    )
    evaluator = create_supervised_evaluator(task.model, {"loss": Loss(task.loss)})
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(task.val_loader))
    options = {"model": task.model, "optimizer": optimizer, "evaluators": {"val": evaluator}}
    return Rig(
        engine, lambda: engine.run(task.train_loader, task.epochs), options, (task.train_loader,)
    )
