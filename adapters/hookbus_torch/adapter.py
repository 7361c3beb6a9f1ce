"""Relays what a `TorchLoop` is told."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

from hookbus import Adapter
from hookbus.adapterkit import RateSearch, guarded
from hookbus.loop import Phase, Values
from hookbus.torchkit import length_of
from hookbus_torch import leaving
from hookbus_torch.loop import RECORD_ADVICE, TorchLoop
from hookbus_torch.search import StepSearch


class TorchAdapter(Adapter):
    framework = "torch"
    loss_advice = "Call loop.record(loss) in each batch."
    size_advice = "Pass it to record, as in loop.record(loss, batch_size=len(y))."

    def __init__(self, trainer: TorchLoop) -> None:
        super().__init__(trainer)
        self._outputs: dict[bool, dict[str, Any]] = {False: {}, True: {}}
        """What the open training batch, and the open evaluation batch, have recorded."""
        self._index = self._batches = self._evaluations = 0
        self._batch_size: int | None = None
        self._saved: Mapping[str, Any] = {}

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, TorchLoop)

    def attach(self, cleanup: ExitStack) -> None:
        self.trainer.adapter = self
        cleanup.callback(setattr, self.trainer, "adapter", None)

    @property
    def model(self) -> Any:
        return self.trainer.model

    @property
    def optimizers(self) -> Sequence[Any]:
        found: list[Any] = self.trainer.optimizers
        return found

    def position(self) -> int:
        return self._batches

    def describe(self) -> Values:
        return {"batch_size": self._batch_size}

    @guarded
    def start_epoch(self, batches: Iterable[Any], epoch: int | None, step: int | None) -> bool:
        """Return False if the fit has been stopped."""
        events = self.events
        self.end_evaluation(self._evaluations, complete=False)
        events.epoch_end()
        sampler = getattr(batches, "batch_sampler", None)
        self._batch_size = getattr(sampler or batches, "batch_size", None)
        if not events.in_fit:
            epoch = self._saved.get("next_epoch") if epoch is None else epoch
            self._index, self._batches = 0, (epoch or 0) * (length_of(batches) or 0)
            saved, self._saved = self._saved, {}
            saved = saved if step is None else {**saved, "step": int(step)}
            events.fit_start(self._batches, None, saved)
        if events.stops_before("epoch"):
            return False
        self._index = self._index if epoch is None else int(epoch)
        events.epoch_start(self._index)
        self._index += 1
        return True

    @guarded
    def start_evaluation(self, phase: Phase, batches: Iterable[Any]) -> int:
        self.end_evaluation(self._evaluations, complete=False)
        self.events.evaluation_start(phase, batches)
        self._evaluations += 1
        return self._evaluations

    @guarded
    def was_left_on_purpose(self) -> bool:
        return leaving.is_deliberate()

    @guarded
    def end_evaluation(self, turn: int | None, complete: bool) -> None:
        """End evaluation number `turn`, unless a later one has taken its place."""
        if self.evaluating and turn in (None, self._evaluations):
            self.end_batch()
            if not complete:
                self.notice(
                    type(self).__name__,
                    "an evaluation was left unfinished, so its means are not logged. To evaluate "
                    "part of a loader, give loop.evaluate an itertools.islice of it.",
                )
            self.events.evaluation_end(complete)

    @guarded
    def start_batch(self, batch: Any, name: str | None) -> None:
        self._batches += not self.evaluating
        self.events.batch_start(batch, name)

    @guarded
    def record(self, loss: Any, metrics: dict[str, Any], batch_size: int | None) -> None:
        events = self.events
        if not events.in_batch:
            values = {"loss": loss, **metrics}
            names = ", ".join(name for name, value in values.items() if value is not None)
            self.notice(type(self).__name__, f"{names} came between batches. {RECORD_ADVICE}")
            events.log(values)
            return
        if metrics:
            self._outputs[events.evaluating].update(metrics)
            metrics.pop("predictions", None), metrics.pop("ground_truths", None)
        events.record(loss, metrics, batch_size)

    @guarded
    def end_batch(self) -> None:
        events = self.events
        output, self._outputs[events.evaluating] = self._outputs[events.evaluating], {}
        events.batch_end(output)

    @guarded
    def end_training_batch(self) -> None:
        if self.evaluating:
            self.end_evaluation(self._evaluations, complete=False)
        self.end_batch()

    @guarded
    def stops_before(self, what: Literal["batch", "evaluation"]) -> bool:
        return self.events.stops_before(what)

    @guarded
    def leave_training(self) -> None:
        self.end_training_batch()
        if not self.events.steps_begun and not leaving.is_deliberate():
            self.events.fit_retried()  # As under `find_executable_batch_size`.

    @guarded
    def finish(self, error: BaseException | None) -> None:
        self.end_evaluation(self._evaluations, complete=False)
        self.events.fit_end(error)

    @guarded
    def saved_state(self) -> dict[str, Any]:
        events = self.events
        in_batch = events.in_batch and not events.evaluating
        if events.has_plugin_state and not (events.in_batch or events.evaluating):
            events.epoch_end()
        return {**events.state_dict(), "next_epoch": self._index - in_batch}

    @guarded
    def resume_from(self, state: Mapping[str, Any]) -> None:
        self.finish(None)
        self._saved = state

    def rate_search(self) -> RateSearch:
        return StepSearch(self)
