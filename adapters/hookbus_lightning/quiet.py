"""A second trainer that updates as the user's does, and does nothing else."""

import copy
import importlib
import logging
import signal
import threading
import warnings
from contextlib import ExitStack
from typing import Any

import torch

from hookbus.errors import SetupError
from hookbus.loop import MakeFeed
from hookbus.torchkit._snapshot import Snapshot
from hookbus_lightning import private

_SILENCED = ("configure_callbacks", "on_train_epoch_end", "on_train_end", "on_fit_end")


def second_trainer(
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


def silence_module(module: Any) -> None:
    for name in _SILENCED:
        vars(module)[name] = list


def _silence_notices(cleanup: ExitStack) -> None:
    cleanup.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
    cleanup.callback(logging.disable, logging.root.manager.disable)
    logging.disable(max(logging.INFO, logging.root.manager.disable))
