"""Relays the events that the trainer announces."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

if TYPE_CHECKING:
    from hookbus_transformers.adapter import TransformersAdapter

_OWN_LOGS = frozenset({"loss", "learning_rate", "grad_norm", "epoch"})


class HookbusCallback(TrainerCallback):
    def __init__(self, loop: TransformersAdapter) -> None:
        self._loop = loop

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()  # A copy logs nothing.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.events.fit_start(state.global_step, state.global_step)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer evaluates after it has ended an epoch, so the next start ends it here.
        self._loop.events.epoch_start(math.floor((state.epoch or 0) + 1e-9))

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.events.batch_end()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.events.batch_end()
        if self._loop.stopping:
            control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.saved_step = state.global_step

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Subclasses add their own training metrics to `Trainer.log`."""
        logs = kwargs.get("logs") or {}
        if self._loop.events.in_fit and not any(name.endswith("_runtime") for name in logs):
            self._loop.events.report({k: v for k, v in logs.items() if k not in _OWN_LOGS})
