import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import Trainer, TrainerControl

from hookbus import Adapter, optimizers
from hookbus.loaders import LoaderNames, same_data
from hookbus.loop import Checkpoints, MakeFeed, Phase, Values
from hookbus.models import unwrap_model
from hookbus.patching import patch
from hookbus.snapshot import Snapshot
from hookbus_transformers.callback import HookbusCallback


class TransformersAdapter(Adapter):
    framework = "transformers"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.saved_step: int | None = None
        self._loaders: dict[str, LoaderNames] = {}

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Trainer)

    def attach(self, cleanup: ExitStack) -> None:
        trainer, callback = self.trainer, HookbusCallback(self)
        trainer.add_callback(callback)
        cleanup.callback(trainer.pop_callback, callback)
        # No callback is given a batch, a loss, the start of an evaluation or an exception.
        patch(cleanup, trainer, "train", self._train)
        patch(cleanup, trainer, "training_step", self._training_step)
        patch(cleanup, trainer, "evaluation_loop", self._evaluation_loop)
        patch(cleanup, trainer, "prediction_step", self._prediction_step)

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.saved_step = None
        with self.events.ending_fit():
            return train(*args, **kwargs)

    def _training_step(
        self, step: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.events.batch_start(copy.copy(inputs))  # The step may pop the labels.
        share = step(model, inputs, *args, **kwargs)
        # The shares of a window add up to its loss, and the bus takes their mean.
        batches = self.trainer.current_gradient_accumulation_steps
        self.events.record(share if batches == 1 else share * batches)
        return share

    def _evaluation_loop(self, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(loop).bind(*args, **kwargs).arguments
        prefix, data = given.get("metric_key_prefix", "eval"), next(iter(given.values()))
        head, _, name = prefix.partition("_")
        phases: dict[str, Phase] = {
            "eval": "val",
            "test": "test",
            "predict": "test",
            "train": "train",
        }
        phase = phases.get(head, "val")
        name = name if head in phases else prefix
        if same_data(data, self.trainer.train_dataset) and not same_data(
            data, self.trainer.eval_dataset
        ):
            phase, number = "train", None
        else:
            number = self._loaders.setdefault(prefix, LoaderNames()).name(data, self.step)
        self.events.evaluation_start(phase)
        try:
            output = loop(*args, **kwargs)
            metrics = {
                key.removeprefix(f"{prefix}_"): value
                for key, value in (output.metrics or {}).items()
                if not key.endswith("_model_preparation_time")
            }
            self.events.report(metrics, "/".join(filter(None, [name, number])) or None)
            return output
        finally:
            self.events.evaluation_end()

    def _prediction_step(
        self, step: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.evaluating:
            return step(model, inputs, *args, **kwargs)
        self.events.batch_start(copy.copy(inputs))
        _, logits, labels = output = step(model, inputs, *args, **kwargs)
        self.events.batch_end({"predictions": logits, "ground_truths": labels})
        return output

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
            "batch_size": args.per_device_train_batch_size,
            "lr_scheduler_type": getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type),
        }

    def checkpoints(self) -> Checkpoints:
        best, step = self.trainer.state.best_model_checkpoint, self.saved_step
        latest = Path(self.trainer.args.output_dir, f"checkpoint-{step}") if step else None
        return Checkpoints(latest, Path(best) if best else None)

    def best_weights(self) -> Values | None:
        best = self.checkpoints().best
        if best is None or self.trainer.args.load_best_model_at_end:
            return None
        saved = {}
        for file in best.glob("model*.safetensors"):
            saved.update(safetensors.torch.load_file(file))
        current = self.model.state_dict()
        # Tied weights are saved once, under one of their names.
        by_storage = {current[name].data_ptr(): value for name, value in saved.items()}
        return {name: by_storage[value.data_ptr()] for name, value in current.items()}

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
