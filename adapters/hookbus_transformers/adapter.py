"""The adapter for the Hugging Face `Trainer`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer

from hookbus import Adapter, torchkit
from hookbus.adapterkit import RateSearch
from hookbus.loop import Checkpoints, Values
from hookbus.patching import patch
from hookbus.torchkit import unwrap_model
from hookbus_transformers import best_model, settings
from hookbus_transformers.relay import TrainerRelay
from hookbus_transformers.search import TrainerSearch


class TransformersAdapter(Adapter):
    framework = "transformers"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._relay = TrainerRelay(self)

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Trainer)

    def attach(self, cleanup: ExitStack) -> None:
        trainer, relay, evaluations = self.trainer, self._relay, self._relay.evaluations
        trainer.add_callback(relay)
        cleanup.callback(trainer.pop_callback, relay)
        # No callback is given a batch, a loss, the start of an evaluation or an exception.
        patch(cleanup, trainer, "train", relay.train)
        patch(cleanup, trainer, "training_step", relay.training_step)
        patch(cleanup, trainer, "get_batch_samples", relay.get_batch_samples)
        for name in ("evaluate", "predict"):
            patch(cleanup, trainer, name, evaluations.evaluate)
        for name in ("get_eval_dataloader", "get_test_dataloader"):
            patch(cleanup, trainer, name, evaluations.get_dataloader)
        patch(cleanup, trainer, "evaluation_loop", evaluations.evaluation_loop)
        patch(cleanup, trainer, "prediction_step", evaluations.prediction_step)
        if trainer.args.run_name and trainer.args.run_name != trainer.args.output_dir:
            with self.guarding("name_run"):
                self.name_run(trainer.args.run_name)

    @property
    def model(self) -> Any:
        return unwrap_model(self.trainer.model)

    @property
    def optimizers(self) -> Sequence[Any]:
        optimizer = self.trainer.optimizer
        return [] if optimizer is None else [torchkit.unwrap_optimizer(optimizer)]

    def position(self) -> int:
        return int(self.trainer.state.global_step)

    def accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    def schedulers(self) -> Mapping[str, Collection[str]]:
        return torchkit.describe_schedulers([self.trainer.lr_scheduler])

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

    def rate_search(self) -> RateSearch:
        return TrainerSearch(self)
