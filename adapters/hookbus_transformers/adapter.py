import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerControl

from hookbus import Adapter
from hookbus.loop import Checkpoints, MakeFeed, Values
from hookbus.patching import patch
from hookbus.torchkit import _optimizers as optimizers
from hookbus.torchkit._models import unwrap_model
from hookbus.torchkit._snapshot import Snapshot
from hookbus_transformers import best_model, settings
from hookbus_transformers.evaluations import Evaluations
from hookbus_transformers.relay import TrainerRelay


class TransformersAdapter(Adapter):
    framework = "transformers"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._evaluations = Evaluations(self)
        self._relay = TrainerRelay(self, self._evaluations)

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Trainer)

    def attach(self, cleanup: ExitStack) -> None:
        trainer, relay, evaluations = self.trainer, self._relay, self._evaluations
        trainer.add_callback(relay)
        cleanup.callback(trainer.pop_callback, relay)
        # No callback is given a batch, a loss, the start of an evaluation or an exception.
        patch(cleanup, trainer, "train", relay.train)
        patch(cleanup, trainer, "training_step", relay.training_step)
        for name in ("evaluate", "predict"):
            patch(cleanup, trainer, name, evaluations.evaluate)
        for name in ("get_eval_dataloader", "get_test_dataloader"):
            patch(cleanup, trainer, name, evaluations.get_dataloader)
        patch(cleanup, trainer, "evaluation_loop", evaluations.evaluation_loop)
        patch(cleanup, trainer, "prediction_step", evaluations.prediction_step)
        if trainer.args.run_name and trainer.args.run_name != trainer.args.output_dir:
            with self.guarded("naming the run"):
                self.bus.session.rename(trainer.args.run_name)

    @property
    def model(self) -> Any:
        return unwrap_model(self.trainer.model)

    @property
    def optimizers(self) -> Sequence[Any]:
        optimizer = self.trainer.optimizer
        return [] if optimizer is None else [optimizers.unwrap_optimizer(optimizer)]

    def position(self) -> int:
        return int(self.trainer.state.global_step)

    def accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    def schedulers(self) -> Mapping[str, Collection[str]]:
        return optimizers.describe_schedulers([self.trainer.lr_scheduler])

    def describe(self) -> Values:
        args = self.trainer.args
        return {
            "epochs": self.trainer.state.num_train_epochs,
            "batch_size": settings.batch_size(self.trainer),
            "lr_scheduler_type": getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type),
        }

    def class_names(self) -> Sequence[str]:
        labels = getattr(getattr(self.model, "config", None), "id2label", None) or {}
        names = [str(labels[index]) for index in sorted(labels)]
        return [] if all(name.startswith("LABEL_") for name in names) else names

    def checkpoints(self) -> Checkpoints:
        best, step = self.trainer.state.best_model_checkpoint, self._relay.saved_step
        latest = Path(self.trainer.args.output_dir, f"checkpoint-{step}") if step else None
        return Checkpoints(latest, Path(best) if best else None)

    def best_weights(self) -> Values | None:
        best = self.checkpoints().best
        if best is None or self.trainer.args.load_best_model_at_end:
            return None
        return best_model.weights(self.trainer, self.model, best)

    def training_state(self) -> Sequence[object]:
        return [self.trainer.accelerator.scaler]

    def planned_updates(self, epoch_length: int | None) -> int | None:
        steps, epochs = self._plan
        return steps if steps > 0 else math.ceil(epochs * (epoch_length or 0)) or None

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        self.trainer.args.learning_rate = max(rates)
        if self.optimizers:  # A second `train` keeps the optimizer and ignores the argument.
            super().apply_rates(rates, searched)

    def run_quietly(self, feed: MakeFeed, undo: Snapshot, /) -> None:
        user_trainer = self.trainer
        accelerator, args = user_trainer.accelerator, user_trainer.args
        self._plan = args.max_steps, args.num_train_epochs
        undo.keep(self.model, *self.optimizers, user_trainer.lr_scheduler, accelerator.scaler)
        undo.keep(accelerator, accelerator.gradient_state)
        peaks = self.peak_rates()
        second = copy.copy(user_trainer)
        second.args, second.control, second.model_init = copy.copy(args), TrainerControl(), None
        vars(second.args).update(
            max_steps=10**7, eval_on_start=False, load_best_model_at_end=False, push_to_hub=False
        )
        second.callback_handler = copy.copy(user_trainer.callback_handler)
        second.callback_handler.callbacks = []
        second.get_train_dataloader = lambda: feed(user_trainer.get_train_dataloader())
        second.create_scheduler = lambda *_, **__: _keep_constant(second)
        self.trainer = second
        try:
            if peaks:
                self.set_rates(peaks)
            with self.listening():
                second.train()
        finally:
            self.trainer = user_trainer


def _keep_constant(trainer: Any) -> None:
    optimizer = optimizers.unwrap_optimizer(trainer.optimizer)
    for group in optimizer.param_groups:
        group.pop("initial_lr", None)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
