"""Relays the trainer's fits, and what passes through `Trainer.log`."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hookbus.adapterkit import Adapter, Relay, guarded, guarded_around
from hookbus_transformers import settings
from hookbus_transformers.evaluations import Evaluations
from hookbus_transformers.logs import TrainingLogs

_STATE_FILE = "hookbus_state.pt"


class TrainerRelay(Relay, TrainerCallback):
    def __init__(self, loop: Adapter) -> None:
        super().__init__(loop)
        self.saved_step: int | None = None
        self.evaluations = Evaluations(loop, self._end_epoch_if_over)
        self._logs = TrainingLogs(loop)
        self._epoch_is_over = False
        self._resumed_from: Any = None
        self._latest_entry: Any = None
        self._settings_are_due = True
        self._changed_arguments = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()  # A copy logs nothing.

    @guarded_around
    def train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.saved_step = None
        self._resumed_from = args[0] if args else kwargs.get("resume_from_checkpoint")
        self._epoch_is_over = False
        with self.loop.events.ending_fit(), self._changed_arguments, ExitStack() as cleanup:
            trainer_log = logging.getLogger("transformers.trainer")
            trainer_log.addFilter(self._is_true)
            cleanup.callback(trainer_log.removeFilter, self._is_true)
            return train(*args, **kwargs)

    @guarded
    def _is_true(self, record: logging.LogRecord) -> bool:
        """Hide the warning that an epoch had no data, if it was stopped before any batch."""
        return not (self.loop.events.stopped and "a single sample" in str(record.msg))

    @guarded_around
    def get_batch_samples(self, get: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return ([], None) if self._stop_before("batch") else get(*args, **kwargs)

    def _stop_before(self, what: Literal["batch", "epoch", "evaluation"]) -> bool:
        if stops := self.loop.events.stops_before(what):
            control = self.loop.trainer.control
            control.should_training_stop, control.should_evaluate = True, False
        return stops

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
        if args.eval_on_start and self._stop_before("evaluation"):
            args.eval_on_start = False  # This evaluation does not look at the control flags.
            self._changed_arguments.callback(setattr, args, "eval_on_start", True)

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
        self._changed_arguments.close()
        self._epoch_is_over = False
        if not self._stop_before("epoch"):
            self.loop.events.epoch_start(math.floor((state.epoch or 0) + 1e-9))

    @guarded
    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loop.events.batch_end()
        self._stop_before("evaluation")

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_substep_end(args, state, control)
        if self._settings_are_due:
            self._log_settings(args)

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_is_over = True
        # The trainer evaluates after it has ended an epoch, and here that comes within it.
        if not control.should_evaluate or self._stop_before("evaluation"):
            self._end_epoch_if_over()

    @guarded
    def _end_epoch_if_over(self) -> None:
        if self._epoch_is_over:
            self._epoch_is_over = False
            self.loop.events.epoch_end()
            self._stop_before("epoch")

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
        self._logs.log(self.evaluations.take(logs))
