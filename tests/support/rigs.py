"""One task, set up in each framework the way that its users would."""

import fastai.callback.all  # noqa: F401
import torch

from hookbus.testing import Rig
from hookbus_fastai.rig import rig as fastai_rig
from hookbus_ignite.rig import rig as ignite_rig
from hookbus_lightning.rig import Steps
from hookbus_lightning.rig import quiet_trainer as lightning_trainer
from hookbus_lightning.rig import rig as lightning_rig
from hookbus_torch.rig import rig as torch_rig
from hookbus_transformers.rig import WithLoss
from hookbus_transformers.rig import rig as transformers_rig

__all__ = ["Steps", "WithLoss", "lightning_trainer"]

RIGS = {
    "fastai": fastai_rig,
    "lightning": lightning_rig,
    "ignite": ignite_rig,
    "torch": torch_rig,
    "transformers": transformers_rig,
}


def tabular_frame():
    import pandas

    numbers = torch.linspace(-1, 1, 60).tolist()
    return pandas.DataFrame(
        {"a": numbers, "b": ["x", "y", "z"] * 20, "y": [n > 0 for n in numbers]}
    )


def tabular_learner(folder):
    from fastai.tabular import all as tabular

    loaders = tabular.TabularDataLoaders.from_df(
        tabular_frame(),
        folder,
        procs=[tabular.Categorify, tabular.Normalize],
        cat_names=["b"],
        cont_names=["a"],
        y_names="y",
        y_block=tabular.CategoryBlock(),
        bs=8,
    )
    return tabular.tabular_learner(loaders, layers=[8])


def scaled_rig(framework, task, folder, scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    if framework == "lightning":
        from lightning.pytorch.plugins import MixedPrecision

        class Scaling(MixedPrecision):
            def autocast_context_manager(self):
                return torch.autocast("cpu", enabled=False)

        return lightning_rig(task, folder, plugins=[Scaling("16-mixed", "cpu", scaler)])
    if framework == "transformers":
        rig = transformers_rig(task, folder)
        rig.trainer.accelerator.scaler = scaler
        return rig
    if framework == "fastai":
        from fastai.callback.fp16 import MixedPrecision

        class CpuScaling(MixedPrecision):
            def before_fit(self):
                super().before_fit()
                self.learn.scaler = scaler

        return fastai_rig(task, folder, cbs=[CpuScaling()])
    optimizer = task.make_optimizer(task.model.parameters())
    if framework == "ignite":
        from ignite.engine import Engine, supervised_training_step_amp

        engine = Engine(
            supervised_training_step_amp(
                task.model,
                optimizer,
                task.loss,
                scaler=scaler,
                gradient_accumulation_steps=task.accumulate,
            )
        )
        options = {"model": task.model, "optimizer": optimizer}
        return Rig(
            engine,
            lambda: engine.run(task.train_loader, task.epochs),
            options,
            (task.train_loader,),
        )
    from hookbus_torch import TorchLoop

    loop = TorchLoop(task.model, optimizer)

    def step(batch, count=0):
        loss = task.loss(task.model(batch[0]), batch[1])
        scaler.scale(loss / task.accumulate).backward()
        if count % task.accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss

    def fit():
        for _ in range(task.epochs):
            for count, batch in enumerate(loop.train(task.train_loader), 1):
                loop.record(step(batch, count))

    return Rig(loop, fit, fit_args=(task.train_loader, step))
