"""What a plain loop's code calls."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import hookbus
from hookbus import torchkit
from hookbus.errors import SetupError, expect, expect_count
from hookbus.loop import Phase
from hookbus.torchkit import checked_model

if TYPE_CHECKING:
    from hookbus_torch.adapter import TorchAdapter

Batch = TypeVar("Batch")

RECORD_ADVICE = (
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
        self.optimizers = torchkit.checked_optimizers(optimizer)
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
            raise SetupError(RECORD_ADVICE)
        adapter.record(loss, metrics, batch_size)

    @property
    def stopped(self) -> bool:
        """Whether a plugin has stopped the fit, so that `train` and `evaluate` yield nothing."""
        return self.adapter is not None and self.adapter.events.stopped

    def state_dict(self) -> dict[str, Any]:
        """Return the step, the epoch and the plugins' states, to keep in your checkpoint."""
        return {} if self.adapter is None else self.adapter.saved_state() or {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next fit go on from what `state_dict` gave. Call this before `train`."""
        if self.adapter is not None:
            self.adapter.resume_from(state)

    def finish(self, error: BaseException | None = None) -> None:
        """End the fit. The next `train` starts another."""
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
        if adapter.stops_before("batch"):
            return
        adapter.start_batch(batch, None)
        try:
            yield batch
        except GeneratorExit:
            adapter.leave_training()
            raise
        adapter.end_training_batch()


def _evaluating(
    adapter: TorchAdapter, batches: Iterable[Batch], phase: Phase, name: str | None
) -> Iterator[Batch]:
    if phase != "test" and adapter.stops_before("evaluation"):
        return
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
