"""The adapter for a Lightning trainer."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hookbus import Adapter, torchkit
from hookbus.adapterkit import RateSearch
from hookbus.loop import Checkpoints, Values
from hookbus_lightning import loggers, private
from hookbus_lightning.listener import Listener
from hookbus_lightning.namespace import in_namespace, namespace_of
from hookbus_lightning.relay import Hookbus
from hookbus_lightning.search import TrainerSearch


class LightningAdapter(Adapter):
    framework = "lightning"
    loss_advice = 'Return it from training_step, alone or as {"loss": loss}, or log it as "loss".'
    size_advice = "Log them with on_epoch=True and batch_size=."

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.listener = Listener(self)

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return namespace_of(trainer) is not None

    @property
    def _lightning(self) -> Any:
        return namespace_of(self.trainer)

    def attach(self, cleanup: ExitStack) -> None:
        trainer = self.trainer
        relay = in_namespace(Hookbus, self._lightning.__name__)
        relay.loop = self
        # After the user's callbacks, but before those that save what the plugins have done.
        savers = [
            i for i, each in enumerate(trainer.callbacks) if each in trainer.checkpoint_callbacks
        ]
        trainer.callbacks.insert(min(savers, default=len(trainer.callbacks)), relay)
        cleanup.callback(lambda: relay in trainer.callbacks and trainer.callbacks.remove(relay))
        cleanup.callback(relay.stop_listening)
        if not trainer.loggers and not trainer.barebones:
            loggers.add_stand_in(cleanup, trainer, self._lightning.__name__, self.listener)
        for logger in trainer.loggers:
            if isinstance(logger, loggers.Forwarding):
                cleanup.callback(setattr, logger, "listener", logger.listener)
                logger.listener = self.listener
        cleanup.callback(self.listener.untap)
        loggers.tap(self.listener, trainer, experiments=False)
        if private.starts_own_processes(trainer):
            self.share_run()

    @property
    def model(self) -> Any:
        return self.trainer.lightning_module

    @property
    def optimizers(self) -> Sequence[Any]:
        return list(self.trainer.optimizers)

    def position(self) -> int:
        return int(self.trainer.global_step)

    def accumulation(self) -> int:
        return int(self.trainer.accumulate_grad_batches)

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

    def schedulers(self) -> Mapping[str, Collection[str]]:
        return torchkit.describe_schedulers(self._schedulers())

    def describe(self) -> Values:
        loader, described = self.trainer.train_dataloader, {}
        for holder in (self.model, self.trainer.datamodule):
            for name, value in holder.hparams.items() if private.logs_hparams(holder) else ():
                taken = f"hparams/{name}" in described
                described[f"hparams/{'datamodule/' * taken}{name}"] = value
        sampler = getattr(loader, "batch_sampler", None)
        batch_size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
        return {"epochs": self.trainer.max_epochs, "batch_size": batch_size, **described}

    def checkpoints(self) -> Checkpoints:
        latest = best = None
        for saver in self.trainer.checkpoint_callbacks:
            if isinstance(saver, self._lightning.callbacks.ModelCheckpoint):
                latest = private.last_saved(saver) or latest
                best = best or (saver.best_model_path if saver.monitor else None)
        return Checkpoints(Path(latest) if latest else None, Path(best) if best else None)

    def best_weights(self) -> Values | None:
        best = self.checkpoints().best
        if best is None or not best.is_file():
            return None
        weights: Values = torch.load(best, "cpu", weights_only=False)["state_dict"]
        return weights

    def training_state(self) -> Sequence[object]:
        return [getattr(self.trainer.precision_plugin, "scaler", None), *self._schedulers()]

    def rate_search(self) -> RateSearch:
        return TrainerSearch(self)
