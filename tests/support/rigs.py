"""One task, set up in each framework the way that its users would."""

import importlib

import torch

from hookbus.testing import Rig


def fastai_rig(task, folder, **options):
    import fastai.callback.all  # noqa: F401
    from fastai.callback.training import GradientAccumulation
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.optimizer import OptimWrapper

    def optimizer(parameters, lr):
        return OptimWrapper(opt=task.make_optimizer(parameters))

    options.setdefault("opt_func", optimizer)
    learn = Learner(
        DataLoaders(task.train_loader, task.val_loader),
        task.model,
        loss_func=task.loss,
        lr=task.lr,
        path=folder,
        **options,
    )
    learn.remove_cb(learn.progress)
    learn.logger = str
    if task.accumulate > 1:
        learn.add_cb(GradientAccumulation(task.accumulate * task.batch_size))
    return Rig(learn, lambda: learn.fit(task.epochs))


class Steps:
    """The body of a LightningModule, for either namespace."""

    def __init__(self, task):
        super().__init__()
        self.task, self.net = task, task.model

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        loss = self.task.loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("val_loss", self.task.loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return self.task.make_optimizer(self.parameters())


def lightning_trainer(task, folder, namespace="lightning.pytorch", **options):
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


def lightning_rig(task, folder, namespace="lightning.pytorch", steps=Steps, **options):
    base = importlib.import_module(namespace).LightningModule
    module = type("Module", (steps, base), {})(task)
    trainer = lightning_trainer(task, folder, namespace, **options)
    args = (module, task.train_loader, task.val_loader)
    return Rig(trainer, lambda: trainer.fit(*args), fit_args=args)


def ignite_rig(task, folder, optimizer=None):
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Loss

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


def torch_rig(task, folder, optimizer=None):
    from hookbus_torch import TorchLoop

    model, batches = task.model, [0]
    optimizer = optimizer or task.make_optimizer(model.parameters())
    loop = TorchLoop(model, optimizer)

    def step(batch, count):
        model.train()
        loss = task.loss(model(batch[0]), batch[1])
        (loss / task.accumulate).backward()
        if count % task.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def search_step(batch):
        batches[0] += 1
        return step(batch, batches[0])

    def fit():
        with loop:
            for _ in range(task.epochs):
                for count, batch in enumerate(loop.train(task.train_loader), 1):
                    loop.record(step(batch, count))
                model.eval()
                with torch.no_grad():
                    for x, y in loop.evaluate(task.val_loader):
                        loop.record(task.loss(model(x), y))

    return Rig(loop, fit, fit_args=(task.train_loader, search_step))


class WithLoss(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task, self.net = task, task.model

    def forward(self, x, labels=None):
        logits = self.net(x)
        return (
            logits if labels is None else {"loss": self.task.loss(logits, labels), "logits": logits}
        )


def collate(samples):
    inputs, labels = zip(*samples, strict=True)
    return {"x": torch.stack(inputs), "labels": torch.stack(labels)}


def transformers_rig(task, folder, own_optimizer=True, **options):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    shuffled = isinstance(task.train_loader.sampler, torch.utils.data.RandomSampler)
    defaults = {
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
        collate,
        task.train_loader.dataset,
        task.val_loader.dataset,
        optimizers=(task.make_optimizer(model.parameters()) if own_optimizer else None, None),
    )
    trainer.remove_callback(PrinterCallback)
    return Rig(trainer, lambda: trainer.train())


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
