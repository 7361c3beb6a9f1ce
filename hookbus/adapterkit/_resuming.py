"""Finds the step and epoch that a restored checkpoint had."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hookbus._session.history import find_checkpoint
from hookbus._session.session import Session
from hookbus.torchkit._optimizers import counted_updates


@dataclass(frozen=True)
class Start:
    """Where a fit starts."""

    step: int
    first_epoch: int
    guessed_from: int = 0
    """The batches that were taken for one step each, until a first update shows better."""
    floor: int = 0
    """The run's step before the checkpoint was restored."""

    def corrected(self, window: int, optimizers: Sequence[Any]) -> int:
        """Return the step, now that the first update has taken `window` batches."""
        estimate, counted = self.guessed_from // window, counted_updates(optimizers)
        # A count that is far too low belongs to an optimizer that came in late.
        trusted = len(optimizers) == 1 and counted * 2 > estimate
        return max(counted if trusted else estimate, self.floor)


def restored_start(
    session: Session, position: int, steps: int | None, saved: Mapping[str, Any] | None
) -> Start:
    """Trust what was saved with the checkpoint, then the run's journal, then the framework."""
    now, writer = session.recorder.step, session.recorder.writer
    if saved:
        own = saved.get("run", session.header.run_id) == session.header.run_id
        return Start(saved["step"] if own else max(saved["step"], now), saved.get("first_epoch", 0))
    if found := writer and find_checkpoint(writer.folder, position):
        return Start(*found)
    if steps is None:
        return Start(max(position, now), 0, position, now)
    return Start(max(steps, now), 0)
