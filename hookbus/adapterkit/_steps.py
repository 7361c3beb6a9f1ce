"""Groups a fit's batches and optimizer updates into steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hookbus._session.history import PositionMarker
from hookbus._session.recorder import Recorder, UnconfirmedStep
from hookbus.adapterkit._health import Health
from hookbus.adapterkit._means import Means
from hookbus.adapterkit._outputs import LOSS_NAMES
from hookbus.torchkit._tensors import HostCopy

LOSS = None
"""The loss's key among a batch's numbers. No name of the user's can equal it."""
Numbers = dict[str | None, Any]


class Steps:
    """Moves the step at each update, and calls `on_step` with the means of that step's batches."""

    def __init__(
        self,
        recorder: Recorder,
        marker: PositionMarker,
        health: Health,
        on_step: Callable[[Numbers], None],
    ) -> None:
        self.begun = 0
        """Steps begun in this fit. Unlike the run's step, the same on all ranks at all times."""
        self.batches = 0
        self.applied = False
        """The open batch has made an update."""
        self.unconfirmed: UnconfirmedStep | None = None
        self._recorder, self._marker, self._health = recorder, marker, health
        self._on_step = on_step
        self._open = self._skipped = self._split = False
        self._numbers: Numbers = {}
        self._later: Numbers = {}
        self._window = Means()
        self._waiting = False
        """Earlier batches have left gradients for the next update."""

    @property
    def is_open(self) -> bool:
        """Whether the step has already moved for the open batch."""
        return self._open

    def record(self, numbers: Numbers) -> None:
        if self.applied and (self._later or (LOSS in numbers and LOSS in self._numbers)):
            self._later.update(numbers)  # A second loss, which may belong to a second update.
        else:
            self._numbers.update(numbers)

    def start_update(self, overflow: Any, alone: bool) -> None:
        """Move the step, once a batch, or at each update of an optimizer that is `alone`."""
        if self.applied and alone:
            later, self._later = self._later, {}
            self._settle(None)
            self._numbers, self._split = later, True
        if not self._open:
            self._open, self.begun = True, self.begun + 1
            self.unconfirmed = None if overflow is None else UnconfirmedStep(self._health.confirm)
            self._recorder.begin_step(self.unconfirmed)
        if self.unconfirmed is not None:
            self.unconfirmed.add(None if overflow is None else HostCopy(overflow))

    def end_update(self) -> None:
        self.applied = self._open

    def skip(self) -> None:
        self._skipped = True

    def discard_window(self) -> None:
        if self._waiting:
            self._waiting = False
            self._health.skipped(self._window.take().get(LOSS))

    def end_batch(self, position: int | None, gradients_are_gone: Callable[[], bool]) -> bool:
        """Return whether the batch ended its window, with an update or without."""
        self.batches += 1
        self._numbers.update(self._later)
        self._later.clear()
        skipped, self._skipped = self._skipped, False
        if self._open:
            self._settle(position or self.batches)
            return True
        ended = gradients_are_gone() or skipped
        self._window.add(self._take_numbers())
        self._waiting = True
        if ended:
            self.discard_window()
        return ended

    def _take_numbers(self) -> Numbers:
        numbers, self._numbers = self._numbers, {}
        if LOSS not in numbers:
            for name in LOSS_NAMES:
                if name in numbers:
                    numbers[LOSS] = numbers.pop(name)
                    break
        return numbers

    def _settle(self, position: int | None) -> None:
        """End the open step. `position` is None if its batch goes on."""
        applied, unconfirmed, recorder = self.applied, self.unconfirmed, self._recorder
        self._open = self.applied = False
        try:
            numbers = self._take_numbers()
            if not applied:  # The optimizer raised.
                if unconfirmed is None:
                    recorder.cancel_step()
                return
            if self._waiting:
                self._window.add(numbers)
                numbers, self._waiting = self._window.take(), False
            if unconfirmed is None:
                self._health.confirm(False)
            recorder.open_line(unconfirmed)
            if position is not None:
                self._mark(position)
            self._on_step(numbers)
        finally:
            self.unconfirmed = None
            if unconfirmed is not None:
                unconfirmed.close()
            recorder.close_line()

    def _mark(self, position: int) -> None:
        marker, split, self._split = self._marker, self._split, False
        if split or not (self._recorder.idle and marker.keeps_pace(position)):
            self._recorder.submit(lambda step, time: marker.advance(position, step, time, split))
