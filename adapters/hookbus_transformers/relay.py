"""Relays the trainer's fits, and what passes through `Trainer.log`."""

import copy
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hookbus.adapterkit._adapter import Adapter, Relay
from hookbus.adapterkit._guard import guarded, guarded_around
from hookbus_transformers import settings
from hookbus_transformers.evaluations import Evaluations
from hookbus_transformers.logs import TrainingLogs

_STATE_FILE = "hookbus_state.pt"


class TrainerRelay(Relay, TrainerCallback):
    def __init__(self, loop: Adapter, evaluations: Evaluations) -> None:
        super().__init__(loop)
        self.saved_step: int | None = None
        self._evaluations, self._logs = evaluations, TrainingLogs(loop)
        self._resumed_from: Any = None
        self._latest_entry: Any = None
        self._settings_are_due = True

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()  # A copy logs nothing.

    @guarded_around
    def train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.saved_step = None
        self._resumed_from = args[0] if args else kwargs.get("resume_from_checkpoint")
        with self.loop.events.ending_fit():
            return train(*args, **kwargs)

    @guarded_around
    def training_step(
        self, step: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.loop.events.batch_start(copy.copy(inputs))  # The step may pop the labels.
        share = step(model, inputs, *args, **kwargs)
        # The shares of a window add up to its loss, and the bus takes their mean.
        batches = self.loop.trainer.current_gradient_accumulation_steps
        self.loop.events.record(share if batches == 1 else share * batches)
        return share

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        events, self._settings_are_due = self.loop.events, True
        events.fit_retried()  # `auto_find_batch_size` begins again without ending.
        events.fit_start(state.global_step, state.global_step, self._saved_state())
        if not self.loop.trainer.args.auto_find_batch_size:
            self._log_settings(args)

    @guarded
    def _saved_state(self) -> Mapping[str, Any] | None:
        folder = self._resumed_from
        if folder is True:
            folder = get_last_checkpoint(self.loop.trainer.args.output_dir)  # type: ignore[no-untyped-call]
        if not folder or not Path(folder, _STATE_FILE).exists():
            return None
        saved: Mapping[str, Any] = torch.load(Path(folder, _STATE_FILE), "cpu", weights_only=True)
        return saved

    @guarded
    def _log_settings(self, args: Any) -> None:
        self._settings_are_due = False
        settings.log(self.loop, args)

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer evaluates after it has ended an epoch, so the next start ends it here.
        self.loop.events.epoch_start(math.floor((state.epoch or 0) + 1e-9))

    @guarded
    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loop.events.batch_end()

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loop.events.batch_end()
        if self._settings_are_due:
            self._log_settings(args)
        if self.loop.stopping:
            control.should_training_stop = True

    @guarded
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step
        folder, saved = self.loop.checkpoints().latest, self.loop.events.state_dict()
        if self.loop.trainer.args.should_save and folder is not None and folder.is_dir():
            torch.save(saved, folder / _STATE_FILE)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = dict(kwargs.get("logs") or {})
        # Earlier callbacks take entries out, but the history has them as they were.
        if state.log_history and (entry := state.log_history[-1]) is not self._latest_entry:
            self._latest_entry = entry
            if entry.get("step") == state.global_step:
                logs = {**{k: v for k, v in entry.items() if k != "step"}, **logs}
        if self._settings_are_due and not self.loop.events.in_fit:
            self._log_settings(args)
        self._logs.take_counters(logs)
        self._logs.log(self._evaluations.take(logs))
