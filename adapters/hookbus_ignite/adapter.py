"""The adapter for an Ignite engine and its evaluators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint

from hookbus import Adapter, torchkit
from hookbus.adapterkit import RateSearch
from hookbus.errors import expect
from hookbus.loop import Checkpoints, Values
from hookbus.patching import patch
from hookbus.torchkit import checked_model, reachable, trainable_state
from hookbus_ignite import private, schedules
from hookbus_ignite.evaluator import Evaluator
from hookbus_ignite.relay import EngineRelay
from hookbus_ignite.search import EngineSearch


class IgniteAdapter(Adapter):
    """An engine has no link to its model, optimizers or evaluators, so they are given.

    Args:
        evaluators: Engines by name: "val", "test" or "train", or "val/NAME" for one of several.
        output_transform: Picks the loss, or a dict with it, out of the step's output.
    """

    framework = "ignite"
    loss_advice = (
        'Return it from the step, alone or as {"loss": loss}, or pick it out with '
        "output_transform=."
    )

    def __init__(
        self,
        trainer: Any,
        *,
        model: Any = None,
        optimizer: Any = None,
        evaluators: Mapping[str, Any] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(trainer)
        self._model, self._optimizers = (
            checked_model(model),
            torchkit.checked_optimizers(optimizer),
        )
        self._evaluators = {} if evaluators is None else evaluators
        valid = isinstance(self._evaluators, Mapping) and all(
            isinstance(name, str) and isinstance(engine, Engine) and engine is not trainer
            for name, engine in self._evaluators.items()
        )
        expect("evaluators", evaluators, valid, 'a dict such as {"val": evaluator}')
        distinct = len(set(self._evaluators.values())) == len(self._evaluators)
        expect("evaluators", evaluators, distinct, "a different engine for each name")
        valid = output_transform is None or callable(output_transform)
        expect("output_transform", output_transform, valid, "a function")
        self._found_savers: list[Any] | None = None
        self._relay = EngineRelay(self, output_transform)

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Engine)

    @property
    def model(self) -> Any:
        return self._model

    @property
    def optimizers(self) -> Sequence[Any]:
        return self._optimizers

    def attach(self, cleanup: ExitStack) -> None:
        # An EXCEPTION_RAISED handler would swallow the user's errors, so `run` is wrapped.
        patch(cleanup, self.trainer, "run", self._relay.run)
        patch(cleanup, self.trainer, "state_dict", self._relay.state_dict)
        patch(cleanup, self.trainer, "load_state_dict", self._relay.load_state_dict)
        for name, engine in self._evaluators.items():
            patch(cleanup, engine, "run", Evaluator(self, self._relay, engine, name).run_or_stop)

    def position(self) -> int:
        return int(self.trainer.state.iteration)

    def accumulation(self) -> int:
        found = reachable(private.process_function(self.trainer))
        steps = found.get("gradient_accumulation_steps", found.get("accumulation_steps"))
        return steps if isinstance(steps, int) and steps > 0 else 1

    def _engines(self) -> list[Any]:
        return [self.trainer, *self._evaluators.values()]

    def schedulers(self) -> Mapping[str, Collection[str]]:
        own = {
            type(scheduler).__name__: [leaf.param_name for leaf in schedules.leaves([scheduler])]
            for scheduler in schedules.attached(self._engines())
            if not hasattr(scheduler, "lr_scheduler")  # A wrapper, whose torch scheduler is named.
        }
        return {**super().schedulers(), **own}

    def describe(self) -> Values:
        state = self.trainer.state
        return {
            "epochs": state.max_epochs,
            "batch_size": getattr(state.dataloader, "batch_size", None),
        }

    def _savers(self) -> list[Any]:
        if not self.events.in_batch or self._found_savers is None:
            handlers = (h for engine in self._engines() for h in private.handler_objects(engine))
            self._found_savers = [
                handler for handler in handlers if isinstance(handler, Checkpoint)
            ]
        return [saver for saver in self._found_savers if saver.last_checkpoint]

    def checkpoints(self) -> Checkpoints:
        # With a score, `last_checkpoint` is the one with the highest.
        paths = {s.score_function is not None: Path(s.last_checkpoint) for s in self._savers()}
        return Checkpoints(paths.get(False, paths.get(True)), paths.get(True))

    def best_weights(self) -> Values | None:
        for saver in self._savers():
            for key, saved in saver.to_save.items() if saver.score_function else ():
                if isinstance(saved, torch.nn.Module) and checked_model(saved) is self.model:
                    content = torch.load(saver.last_checkpoint, "cpu", weights_only=False)
                    weights: Values = content.get(key, content)
                    return weights
        return None

    def training_state(self) -> Sequence[object]:
        return trainable_state(private.process_function(self.trainer))

    def rate_search(self) -> RateSearch:
        return EngineSearch(self, self._engines())
