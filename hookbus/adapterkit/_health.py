"""Notices a fit whose updates are being skipped, or are not seen at all."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any


class Health:
    MOST_SKIPS = 20
    """A loss scaler takes up to 16 to find its scale."""
    MOST_BAD_SKIPS = 8
    """Where the loss is not finite, or the fit ends."""
    MOST_IDLE_BATCHES = 1024

    def __init__(self, notice: Callable[[str], None], step: Callable[[], int]) -> None:
        self._notice, self._step = notice, step
        self.unannounced: deque[Any] = deque()
        """The loss of each skipped step that plugins have yet to hear of. Any thread may add."""
        self._in_a_row = 0
        self._loss: Any = None
        self._reported = self._updated = False

    def confirm(self, skipped: bool) -> None:
        if skipped:
            self.skipped(None)
        else:
            self._in_a_row, self._reported, self._updated = 0, False, True

    def skipped(self, loss: Any) -> None:
        self._in_a_row, self._loss = self._in_a_row + 1, loss
        self.unannounced.append(loss)
        diverged = type(loss) is float and not math.isfinite(loss)
        if self._in_a_row >= (self.MOST_BAD_SKIPS if diverged else self.MOST_SKIPS):
            self._report_skips()

    def batch_passed(self, batches: int) -> None:
        if batches == self.MOST_IDLE_BATCHES and not (self._updated or self._in_a_row):
            self._report_idle()

    def fit_finished(self, batches: int) -> None:
        idle = batches and not self._updated
        if idle:
            self._report_idle()
        if self._in_a_row >= self.MOST_BAD_SKIPS or (idle and self._in_a_row):
            self._report_skips()

    def _report_skips(self) -> None:
        if not self._reported:
            self._reported = True
            loss = f" The latest loss is {self._loss:.4g}." if type(self._loss) is float else ""
            self._notice(
                f"{self._in_a_row} updates in a row were skipped after step {self._step()}, and "
                f"their batches are not logged.{loss} A loss scaler does that while gradients are "
                "NaN or infinite."
            )

    def _report_idle(self) -> None:
        self._notice(
            "the optimizer never stepped, so no batch is logged. Is it the one that trains the "
            "model? An adapter must report one that is not torch's, with events.update_start."
        )
