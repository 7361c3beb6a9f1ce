"""Runs a workload in each framework: bare, on a bus, or with the native integration."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import natives
from benchmarks.speed.workload import Workload


def fit_torch(job: Workload, bus: Any, tracker: str | None, folder: Path) -> None:
    from hookbus_torch import TorchLoop

    with ExitStack() as stack:
        loop = bus and stack.enter_context(bus.wrap(TorchLoop(job.model, job.optimizer)))
        log = tracker and stack.enter_context(natives.direct(tracker, folder))[0]
        for x, y in loop.train(job) if loop else job:
            job.optimizer.zero_grad()
            loss = job.loss(job.model(x), y)
            loss.backward()
            job.optimizer.step()
            extras = job.extras()
            if loop:
                loop.record(loss, **extras)
            elif log:
                log({"loss": loss.item(), **extras}, job.step)


def fit_ignite(job: Workload, bus: Any, tracker: str | None, folder: Path) -> None:
    from ignite.engine import Events, create_supervised_trainer

    engine = create_supervised_trainer(
        job.model,
        job.optimizer,
        job.loss,
        output_transform=lambda x, y, scores, loss: {"loss": loss.item(), **job.extras()},
    )
    if bus:
        bus.wrap(engine, model=job.model, optimizer=job.optimizer)
    if tracker:
        logger = natives.ignite_logger(tracker, folder)
        logger.attach_output_handler(
            engine, Events.ITERATION_COMPLETED, tag="train", output_transform=lambda out: out
        )
    engine.run(job)
    if tracker:
        if tracker == "mlflow-async":
            sys.modules["mlflow"].flush_async_logging()
        logger.close()


def fit_lightning(job: Workload, bus: Any, tracker: str | None, folder: Path) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> Any:
            loss = job.loss(self.net(batch[0]), batch[1])
            self.log_dict({"loss": loss, **job.extras()}, logger=True)
            return loss

        def configure_optimizers(self) -> Any:
            return job.optimizer

    module = Module()
    module.net = job.model
    trainer = lightning.Trainer(
        max_epochs=1,
        logger=natives.lightning_logger(tracker, folder) if tracker else False,
        log_every_n_steps=1,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    (bus.wrap(trainer) if bus else trainer).fit(module, job)
    if tracker == "wandb":
        trainer.logger.experiment.finish()


def fit_fastai(job: Workload, bus: Any, tracker: str | None, folder: Path) -> None:
    from fastai.basics import SGD, Callback, DataLoaders, Learner

    with ExitStack() as stack:
        log = tracker and stack.enter_context(natives.direct(tracker, folder))[0]
        callbacks = natives.fastai_callbacks(tracker, folder) if tracker else []

        def after_batch(self: Any) -> None:
            if not self.training:
                return
            extras = job.extras()
            if bus:
                bus.log(extras)
            elif log:
                log(extras if callbacks else {"loss": self.loss.item(), **extras}, job.step)

        learn = Learner(
            DataLoaders(job, [job.batch]),
            job.model,
            job.loss,
            partial(SGD, mom=0.9),
            cbs=[Callback(after_batch=after_batch), *callbacks],
        )
        if hasattr(learn, "progress"):
            learn.remove_cb(learn.progress)
        (bus.wrap(learn) if bus else learn).fit(1)


def fit_transformers(job: Workload, bus: Any, tracker: str | None, folder: Path) -> None:
    import transformers

    class Model(torch.nn.Module):
        def forward(self, x: Any, labels: Any) -> Any:
            return {"loss": job.loss(self.net(x), labels)}

    class Batches:
        def __len__(self) -> int:
            return len(job)

        def __iter__(self) -> Any:
            return ({"x": x, "labels": y} for x, y in job)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return Batches()

        def log(self, logs: dict[str, float], *args: Any) -> None:
            if "loss" in logs:
                logs.update(job.extras())
                if log and callback is None:
                    log(logs, job.step)
            super().log(logs, *args)

    model = Model()
    model.net = job.model
    args = transformers.TrainingArguments(
        str(folder / "trainer"), num_train_epochs=1, logging_steps=1, save_strategy="no",
        disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    with ExitStack() as stack:
        log, run = stack.enter_context(natives.direct(tracker, folder)) if tracker else (None, None)
        callback = tracker and natives.transformers_callback(tracker, folder, run)
        trainer = Trainer(
            model, args, callbacks=[callback] if callback else [], optimizers=(job.optimizer, None)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        (bus.wrap(trainer) if bus else trainer).train()


FITS = {
    "ignite": fit_ignite,
    "lightning": fit_lightning,
    "fastai": fit_fastai,
    "torch": fit_torch,
    "transformers": fit_transformers,
}
