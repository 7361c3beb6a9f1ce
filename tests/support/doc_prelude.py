"""The names that the manual's snippets assume."""

import lightning
import torch

import hookbus  # noqa: F401
from hookbus.testing import Task
from support import rigs

task = Task()
model, loss_fn = task.model, torch.nn.functional.cross_entropy
optimizer = task.make_optimizer(model.parameters())
train_loader, val_loader = task.train_loader, task.val_loader
hf_model, hf_dataset = rigs.WithLoss(task), [{"x": x, "labels": y} for x, y in train_loader.dataset]


class Module(rigs.Steps, lightning.LightningModule):
    pass


module = Module(task)
