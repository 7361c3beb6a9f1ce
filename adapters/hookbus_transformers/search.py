"""Searches for a rate with a copy of the trainer that has no callbacks."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import TrainerControl

from hookbus.adapterkit import RateSearch
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot, unwrap_optimizer


class TrainerSearch(RateSearch):
    def run(self, feed: MakeFeed, undo: Snapshot, /) -> None:
        loop, trainer = self.loop, self.loop.trainer
        undo.keep(loop.model, *loop.optimizers, trainer.lr_scheduler, trainer.accelerator.scaler)
        undo.keep(trainer.accelerator, trainer.accelerator.gradient_state)
        second = copy.copy(trainer)
        second.args, second.control = copy.copy(trainer.args), TrainerControl()
        second.model_init = None
        vars(second.args).update(
            max_steps=10**7, eval_on_start=False, load_best_model_at_end=False, push_to_hub=False
        )
        second.callback_handler = copy.copy(trainer.callback_handler)
        second.callback_handler.callbacks = []
        second.get_train_dataloader = lambda: feed(trainer.get_train_dataloader())
        second.create_scheduler = lambda *_, **__: _keep_constant(second)
        if peaks := self.peak_rates(loop):
            loop.set_rates(peaks)
        with self.listening(second):
            second.train()

    def planned_updates(self, epoch_length: int | None) -> int | None:
        args = self.loop.trainer.args
        steps: int = args.max_steps
        return (
            steps if steps > 0 else math.ceil(args.num_train_epochs * (epoch_length or 0)) or None
        )

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        self.loop.trainer.args.learning_rate = max(rates)
        if self.loop.optimizers:  # A second `train` keeps the optimizer and ignores the argument.
            super().apply_rates(rates, searched)


def _keep_constant(trainer: Any) -> None:
    optimizer = unwrap_optimizer(trainer.optimizer)
    for group in optimizer.param_groups:
        group.pop("initial_lr", None)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
