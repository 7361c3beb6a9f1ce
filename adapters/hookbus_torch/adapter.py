from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

import hookbus
from hookbus import Adapter
from hookbus.adapterkit._guard import guarded
from hookbus.errors import SetupError, expect, expect_count
from hookbus.loop import MakeFeed, Phase, Values
from hookbus.torchkit import _optimizers as optimizers
from hookbus.torchkit._batches import length_of
from hookbus.torchkit._closures import trainable_state
from hookbus.torchkit._models import checked_model
from hookbus.torchkit._snapshot import Snapshot
from hookbus_torch import leaving

Batch = TypeVar("Batch")

_RECORD_ADVICE = (
    "record belongs inside `for batch in loop.train(loader):` or loop.evaluate. "
    "Log other values with hookbus.bus_of(loop).log(...)."
)


def track(model: Any, optimizer: Any, **options: Any) -> TorchLoop:
    """The one-line form. Takes the options of `hookbus.Bus`."""
    return hookbus.wrap(TorchLoop(model, optimizer), **options)


class TorchLoop:
    """Stands for a loop of your own. Until it is wrapped, it only passes batches through.

    Its fit ends at `finish()`, at the end of a `with` block, or when the run closes.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model = checked_model(model)
        self.optimizers = optimizers.checked_optimizers(optimizer)
        self.adapter: TorchAdapter | None = None
        self._has_begun = False

    def train(
        self, batches: Iterable[Batch], epoch: int | None = None, step: int | None = None
    ) -> Iterator[Batch]:
        """Go through one epoch.

        After restoring a checkpoint, say which `epoch` this is, from 0, and which `step` it had.
        """
        for name, value in {"epoch": epoch, "step": step}.items():
            if value is not None:
                expect_count(name, operator.index(value), least=0)
        adapter, self._has_begun = self.adapter, True
        if adapter is None:
            return iter(batches)
        if adapter.start_epoch(batches, epoch, step) is False:
            return iter(())
        return _training(adapter, batches)

    def evaluate(
        self, batches: Iterable[Batch], phase: Phase = "val", name: str | None = None
    ) -> Iterator[Batch]:
        """Go through one evaluation. What is recorded in it is averaged by batch size."""
        expect("phase", phase, phase in ("val", "test", "train"), '"val", "test" or "train"')
        adapter, self._has_begun = self.adapter, True
        return iter(batches) if adapter is None else _evaluating(adapter, batches, phase, name)

    def record(self, loss: Any = None, *, batch_size: int | None = None, **metrics: Any) -> None:
        """Give this batch's undivided loss, other numbers, `predictions` and `ground_truths`.

        In an evaluation, `batch_size` is this batch's weight in the means.
        """
        if (adapter := self.adapter) is None:
            return
        if not self._has_begun:
            raise SetupError(_RECORD_ADVICE)
        adapter.record(loss, metrics, batch_size)

    def finish(self, error: BaseException | None = None) -> None:
        if self.adapter is not None:
            self.adapter.finish(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.finish(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "adapter": None}


def _training(adapter: TorchAdapter, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        adapter.start_batch(batch, None)
        try:
            yield batch
        except GeneratorExit:
            adapter.leave_training()
            raise
        if adapter.end_training_batch():
            return


def _evaluating(
    adapter: TorchAdapter, batches: Iterable[Batch], phase: Phase, name: str | None
) -> Iterator[Batch]:
    complete, turn = False, adapter.start_evaluation(phase, batches)
    try:
        for batch in batches:
            adapter.start_batch(batch, name)
            yield batch
            adapter.end_batch()
        complete = True
    except GeneratorExit:
        complete = bool(adapter.was_left_on_purpose())
        raise
    finally:
        adapter.end_evaluation(turn, complete)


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
        self._step_state: list[Any] = []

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
        if events.in_fit and self.stopping:
            return False
        sampler = getattr(batches, "batch_sampler", None)
        self._batch_size = getattr(sampler or batches, "batch_size", None)
        if not events.in_fit:
            self._index, self._batches = 0, (epoch or 0) * (length_of(batches) or 0)
            events.fit_start(self._batches, None, None if step is None else {"step": int(step)})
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
            self.notice(type(self).__name__, f"{names} came between batches. {_RECORD_ADVICE}")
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
    def end_training_batch(self) -> bool:
        """Return whether the fit has been stopped."""
        if self.evaluating:
            self.end_evaluation(self._evaluations, complete=False)
        self.end_batch()
        return self.stopping

    @guarded
    def leave_training(self) -> None:
        self.end_training_batch()
        if not self.events.steps_begun and not leaving.is_deliberate():
            self.events.fit_retried()  # As under `find_executable_batch_size`.

    @guarded
    def finish(self, error: BaseException | None) -> None:
        self.end_evaluation(self._evaluations, complete=False)
        self.events.fit_end(error)

    def training_state(self) -> Sequence[object]:
        return self._step_state

    def run_quietly(
        self, feed: MakeFeed, undo: Snapshot, /, data: Any, step: Callable[[Any], Any]
    ) -> None:
        expect(
            "step", step, callable(step), "a function that trains on a batch and returns the loss"
        )
        self._step_state = [*trainable_state(step), *optimizers.find_schedulers(self.optimizers)]
        undo.keep(self.model, *self.optimizers, *self._step_state)
        with self.listening():
            for batch in self.trainer.train(feed(data)):
                self.events.record(step(batch))
