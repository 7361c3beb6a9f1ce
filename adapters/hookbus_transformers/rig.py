"""Sets a `Trainer` up for `hookbus.testing`'s task."""

from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from hookbus.testing import Rig, Task


class WithLoss(torch.nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.net = task, task.model

    def forward(self, x: Any, labels: Any = None) -> Any:
        logits = self.net(x)
        if labels is None:
            return logits
        return {"loss": self.task.loss(logits, labels), "logits": logits}


def _collate(samples: list[Any]) -> dict[str, Any]:
    inputs, labels = zip(*samples, strict=True)
    return {"x": torch.stack(inputs), "labels": torch.stack(labels)}


def rig(task: Task, folder: Path, own_optimizer: bool = True, **options: Any) -> Rig:
    """`options` go to the `TrainingArguments`."""
    shuffled = isinstance(task.train_loader.sampler, torch.utils.data.RandomSampler)
    defaults: dict[str, Any] = {
        "num_train_epochs": task.epochs,
        "per_device_train_batch_size": task.batch_size,
        "per_device_eval_batch_size": task.batch_size,
        "gradient_accumulation_steps": task.accumulate,
        "train_sampling_strategy": "random" if shuffled else "sequential",
        "dataloader_num_workers": task.train_loader.num_workers,
        "dataloader_persistent_workers": task.train_loader.persistent_workers,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    model = WithLoss(task)
    trainer = Trainer(
        model,
        TrainingArguments(str(folder / "trainer"), **defaults | options),
        _collate,
        task.train_loader.dataset,
        task.val_loader.dataset,
        optimizers=(task.make_optimizer(model.parameters()) if own_optimizer else None, None),
    )
    trainer.remove_callback(PrinterCallback)
    return Rig(trainer, lambda: trainer.train())
