"""Searches for a rate with a second trainer that updates as the user's does, and does no more."""

import copy
import importlib
import logging
import signal
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from hookbus.adapterkit import Adapter, RateSearch
from hookbus.errors import SetupError, expect
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot
from hookbus_lightning import private
from hookbus_lightning.namespace import in_namespace, namespace_of
from hookbus_lightning.rates import HookbusRates

_SILENCED = ("configure_callbacks", "on_train_epoch_end", "on_train_end", "on_fit_end")
_RATE_ATTRIBUTES = ("lr", "learning_rate")


class TrainerSearch(RateSearch):
    def run(
        self,
        feed: MakeFeed,
        undo: Snapshot,
        /,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
    ) -> None:
        trainer = self.loop.trainer
        lightning: Any = namespace_of(trainer)
        valid = isinstance(model, lightning.LightningModule)
        expect("model", model, valid, f"a LightningModule from {lightning.__name__}")
        if isinstance(train_dataloaders, lightning.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        self._module, self._namespace = model, lightning.__name__
        undo.keep(model, *trainer.optimizers)
        undo.keep_attributes(datamodule)
        vars(model).update(dict.fromkeys(_SILENCED, list))
        with ExitStack() as cleanup:
            second = _second_trainer(cleanup, lightning, trainer, feed, undo)
            cleanup.enter_context(self.listening(second))
            try:
                second.fit(model, train_dataloaders, datamodule=datamodule)
            except SystemExit as exit:
                if isinstance(exit.__context__, KeyboardInterrupt):
                    raise exit.__context__ from None  # Lightning turns Ctrl-C into an exit.
                raise

    def stop_schedules(self, running: Adapter) -> None:
        if running.model.automatic_optimization:
            running.trainer.strategy.lr_scheduler_configs = []

    def planned_updates(self, epoch_length: int | None) -> int | None:
        trainer = self.loop.trainer
        limits = [trainer.max_steps, (trainer.max_epochs or 0) * (epoch_length or 0)]
        return min((limit for limit in limits if limit > 0), default=None)

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        for holder in (vars(self._module), self._module.hparams):
            for name in _RATE_ATTRIBUTES:
                if isinstance(holder.get(name), float) and holder[name] == max(searched):
                    holder[name] = max(rates)
        setter, callbacks = in_namespace(HookbusRates, self._namespace), self.loop.trainer.callbacks
        setter.rates, setter.searched = list(rates), list(searched)
        callbacks[:] = [setter, *(each for each in callbacks if not isinstance(each, HookbusRates))]


def _second_trainer(
    cleanup: ExitStack, lightning: Any, trainer: Any, feed: MakeFeed, undo: Snapshot
) -> Any:
    if private.starts_own_processes(trainer):
        raise SetupError(
            "find_lr cannot get its result back from spawned ranks. Use strategy='ddp', or "
            "search with a trainer on one device."
        )
    _silence_notices(cleanup)
    undo.keep(getattr(trainer.precision_plugin, "scaler", None))
    # Ctrl-C makes Lightning ignore later ones, and a new trainer can reset torch's flags.
    if threading.current_thread() is threading.main_thread():
        cleanup.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
    cleanup.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    # The copy has the user's devices and precision, and shares the launcher of the other ranks.
    strategy = copy.copy(trainer.strategy)
    strategy.optimizers, strategy.lr_scheduler_configs = [], []
    if hasattr(strategy, "parallel_devices"):
        strategy.parallel_devices = None  # Lightning refuses these beside an accelerator object.
    on_cpu = trainer.strategy.root_device.type == "cpu"
    second = lightning.Trainer(
        strategy=strategy,
        devices=trainer.num_devices if on_cpu else trainer.device_ids,
        num_nodes=trainer.num_nodes,
        # For modules that use `self.logger` in their step.
        logger=importlib.import_module(f"{lightning.__name__}.loggers.logger").DummyLogger(),
        max_epochs=trainer.max_epochs if trainer.max_epochs != 0 else None,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        use_distributed_sampler=private.injects_sampler(trainer),
        limit_val_batches=0,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    private.share_launcher(trainer.strategy, strategy)
    second.strategy.process_dataloader = feed  # After Lightning has added a distributed sampler.
    return second


def _silence_notices(cleanup: ExitStack) -> None:
    cleanup.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
    cleanup.callback(logging.disable, logging.root.manager.disable)
    logging.disable(max(logging.INFO, logging.root.manager.disable))
