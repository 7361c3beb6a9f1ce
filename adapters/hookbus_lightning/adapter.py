from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hookbus import Adapter
from hookbus.errors import expect
from hookbus.loop import Checkpoints, MakeFeed, Values
from hookbus.torchkit import _optimizers as optimizers
from hookbus.torchkit._snapshot import Snapshot
from hookbus_lightning import loggers, private, quiet
from hookbus_lightning.listener import Listener
from hookbus_lightning.namespace import in_namespace, namespace_of
from hookbus_lightning.rates import HookbusRates
from hookbus_lightning.relay import Hookbus

_RATE_ATTRIBUTES = ("lr", "learning_rate")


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
        trainer.callbacks.append(relay)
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
            self.bus.lend()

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
        return optimizers.describe_schedulers(self._schedulers())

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

    def peak_rates(self) -> list[float]:
        peaks = super().peak_rates()
        if self.model.automatic_optimization:
            self.trainer.strategy.lr_scheduler_configs = []  # Only ever the second trainer's.
        return peaks

    def planned_updates(self, epoch_length: int | None) -> int | None:
        steps, epochs = self._plan
        limits = [steps, (epochs or 0) * (epoch_length or 0)]
        return min((limit for limit in limits if limit > 0), default=None)

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        for holder in (vars(self._module), self._module.hparams):
            for name in _RATE_ATTRIBUTES:
                if isinstance(holder.get(name), float) and holder[name] == max(searched):
                    holder[name] = max(rates)
        setter = in_namespace(HookbusRates, self._lightning.__name__)
        setter.rates, setter.searched = list(rates), list(searched)
        others = [c for c in self.trainer.callbacks if not isinstance(c, HookbusRates)]
        self.trainer.callbacks[:] = [setter, *others]

    def run_quietly(
        self,
        feed: MakeFeed,
        undo: Snapshot,
        /,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
    ) -> None:
        lightning, user_trainer = self._lightning, self.trainer
        valid = isinstance(model, lightning.LightningModule)
        expect("model", model, valid, f"a LightningModule from {lightning.__name__}")
        if isinstance(train_dataloaders, lightning.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        self._module, self._plan = model, (user_trainer.max_steps, user_trainer.max_epochs)
        undo.keep(model, *user_trainer.optimizers)
        undo.keep_attributes(datamodule)
        quiet.silence_module(model)
        with ExitStack() as cleanup:
            cleanup.callback(setattr, self, "trainer", user_trainer)
            self.trainer = quiet.second_trainer(cleanup, lightning, user_trainer, feed, undo)
            self.attach(cleanup)
            try:
                self.trainer.fit(model, train_dataloaders, datamodule=datamodule)
            except SystemExit as exit:
                if isinstance(exit.__context__, KeyboardInterrupt):
                    raise exit.__context__ from None  # Lightning turns Ctrl-C into an exit.
                raise
