"""Sets a trainer up for `hookbus.testing`'s task."""

import importlib
from pathlib import Path
from typing import Any

from hookbus.testing import Rig, Task


class Steps:
    """Is the body of a LightningModule, for either namespace."""

    log: Any
    parameters: Any

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.net = task, task.model

    def forward(self, x: Any) -> Any:
        return self.net(x)

    def training_step(self, batch: Any, index: int) -> Any:
        loss = self.task.loss(self.forward(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> None:
        self.log("val_loss", self.task.loss(self.forward(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self) -> Any:
        return self.task.make_optimizer(self.parameters())


def quiet_trainer(
    task: Task, folder: Path, namespace: str = "lightning.pytorch", **options: Any
) -> Any:
    defaults = {
        "max_epochs": task.epochs,
        "accumulate_grad_batches": task.accumulate,
        "accelerator": "cpu",
        "logger": False,
        "default_root_dir": folder,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return importlib.import_module(namespace).Trainer(**defaults | options)


def rig(
    task: Task,
    folder: Path,
    namespace: str = "lightning.pytorch",
    steps: type = Steps,
    **options: Any,
) -> Rig:
    """`options` go to the `Trainer`."""
    module = type("Module", (steps, importlib.import_module(namespace).LightningModule), {})(task)
    trainer = quiet_trainer(task, folder, namespace, **options)
    args = (module, task.train_loader, task.val_loader)
    return Rig(trainer, lambda: trainer.fit(*args), fit_args=args)


def standalone_rig(task: Task, folder: Path) -> Rig:
    return rig(task, folder, "pytorch_lightning")
