from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

import hookbus
from hookbus import Adapter, optimizers
from hookbus.closures import trainable_state
from hookbus.errors import SetupError, expect
from hookbus.loop import MakeFeed, Phase, Values
from hookbus.models import checked_model
from hookbus.snapshot import Snapshot

Batch = TypeVar("Batch")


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

    def train(self, batches: Iterable[Batch], epoch: int | None = None) -> Iterator[Batch]:
        """Go through one epoch. After restoring a checkpoint, say which `epoch`, from 0."""
        return iter(batches) if self.adapter is None else self.adapter.train(batches, epoch)

    def evaluate(
        self, batches: Iterable[Batch], phase: Phase = "val", name: str | None = None
    ) -> Iterator[Batch]:
        """Go through one evaluation. What is recorded in it is averaged by batch size."""
        expect("phase", phase, phase in ("val", "test", "train"), '"val", "test" or "train"')
        return (
            iter(batches) if self.adapter is None else self.adapter.evaluate(batches, phase, name)
        )

    def record(self, loss: Any = None, **metrics: Any) -> None:
        """Give this batch's undivided loss, other numbers, `predictions` and `ground_truths`."""
        if (adapter := self.adapter) is not None:
            if not adapter.events.in_batch:
                raise SetupError(
                    "record belongs inside `for batch in loop.train(loader):` or loop.evaluate. "
                    "Log other values with hookbus.bus_of(loop).log(...)."
                )
            adapter.output.update(metrics)
            metrics.pop("predictions", None), metrics.pop("ground_truths", None)
            adapter.events.record(loss, metrics)

    def finish(self, error: BaseException | None = None) -> None:
        if self.adapter is not None:
            self.adapter.events.fit_end(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.finish(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "adapter": None}


class TorchAdapter(Adapter):
    framework = "torch"

    def __init__(self, trainer: TorchLoop) -> None:
        super().__init__(trainer)
        self.output: dict[str, Any] = {}
        self._index = self._batches = 0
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

    def train(self, batches: Iterable[Batch], epoch: int | None) -> Iterator[Batch]:
        if self.events.in_fit and self.stopping:
            return iter(())
        if not self.events.in_fit:
            sampler = getattr(batches, "batch_sampler", None)
            self._batch_size = getattr(sampler or batches, "batch_size", None)
            length = len(batches) if epoch and isinstance(batches, Sized) else 0
            self._index, self._batches = 0, (epoch or 0) * length
            self.events.fit_start(self._batches, self._batches)
        self._index = self._index if epoch is None else epoch
        self.events.epoch_start(self._index)
        self._index += 1
        return self._each(batches, None)

    def evaluate(self, batches: Iterable[Batch], phase: Phase, name: str | None) -> Iterator[Batch]:
        self.events.evaluation_start(phase)
        try:
            yield from self._each(batches, name)
        finally:
            self.events.evaluation_end(complete=True)

    def _each(self, batches: Iterable[Batch], name: str | None) -> Iterator[Batch]:
        events = self.events
        for batch in batches:
            self._batches += not self.evaluating
            events.batch_start(batch, name)
            try:
                yield batch
            finally:
                output, self.output = self.output, {}
                events.batch_end(output)
            if self.stopping and not self.evaluating:
                return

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
            for batch in self.train(feed(data), None):
                self.events.record(step(batch))
