"""Sets a learner up for `hookbus.testing`'s task."""

from pathlib import Path
from typing import Any

from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper

from hookbus.testing import Rig, Task


def rig(task: Task, folder: Path, **options: Any) -> Rig:
    """`options` go to the `Learner`."""

    def optimizer(parameters: Any, lr: float) -> Any:
        return OptimWrapper(opt=task.make_optimizer(parameters))

    options.setdefault("opt_func", optimizer)
    loaders = DataLoaders(task.train_loader, task.val_loader)
    learn = Learner(loaders, task.model, loss_func=task.loss, lr=task.lr, path=folder, **options)
    learn.remove_cbs([callback for callback in learn.cbs if callback.name == "progress"])
    learn.logger = str
    if task.accumulate > 1:
        learn.add_cb(GradientAccumulation(task.accumulate * task.batch_size))
    return Rig(learn, lambda: learn.fit(task.epochs))
