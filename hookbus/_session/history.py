"""The counters of a run, and how a resumed run or a restored checkpoint gets them back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from hookbus import records
from hookbus._journal import lines as journal


@dataclass
class History:
    fits: int = 0
    epochs: int = 0
    """The number of the epoch that the next fit starts with."""
    params: dict[str, Any] = field(default_factory=dict)
    is_resumed: bool = False
    """It was read from a journal that an earlier process wrote."""
    is_taking_over: bool = False
    """No fit has begun since then."""

    def add_params(self, values: dict[str, Any]) -> None:
        self.params.update(values)

    def begin_fit(self) -> int:
        self.fits, self.is_taking_over = self.fits + 1, False
        return self.fits

    def begin_epoch(self, epoch: int) -> None:
        self.epochs = epoch + 1

    def forget_fit(self, first_epoch: int) -> None:
        """Give back the numbers of a fit that logged nothing."""
        self.fits, self.epochs = self.fits - 1, first_epoch


def read_history(folder: Path) -> tuple[History, int]:
    """Return a run's history, and the step of its latest update."""
    fits, epochs, step, params = 0, 0, 0, {}
    for record, _ in journal.read(folder):
        if isinstance(record, records.Params):
            params.update(record.values)
        elif isinstance(record, records.Mark):
            fits = record.fit
        elif _is_update(record):
            step, epochs = record.step, int(record.values["epoch"]) + 1
    return History(fits, epochs, params, is_resumed=True, is_taking_over=True), step


def find_checkpoint(folder: Path, position: int) -> tuple[int, int] | None:
    """The step and first epoch that the run had when the framework's counter was `position`."""
    found = None
    for mark, last_step, end in _stretches(folder):
        if mark.position <= position < end:
            steps = (position - mark.position) // mark.stride
            found = min(mark.step + steps, last_step), mark.first_epoch
    return found


def _stretches(folder: Path) -> Iterator[tuple[records.Mark, int, int]]:
    """Each mark, the last step that it describes, and the position where it stops holding."""
    mark, step = None, 0

    def open_ended(last: records.Mark) -> tuple[records.Mark, int, int]:
        return last, step, last.position + (step - last.step + 1) * last.stride

    for record, _ in journal.read(folder):
        if isinstance(record, records.Mark):
            if mark is not None:
                yield (mark, step, record.position) if record.fit == mark.fit else open_ended(mark)
            mark, step = record, record.step
        elif _is_update(record):
            step = record.step
    if mark is not None:
        yield open_ended(mark)


def _is_update(record: object) -> TypeGuard[records.Scalars]:
    return (
        isinstance(record, records.Scalars)
        and record.update
        and math.isfinite(record.values.get("epoch", math.nan))
    )


class PositionMarker:
    """Makes a mark whenever the framework's counter changes its pace against the step."""

    def __init__(self, fit: int, first_epoch: int, position: int) -> None:
        self._fit = fit
        self._first_epoch = first_epoch
        self._position = position
        self._stride = 0

    def keeps_pace(self, position: int) -> bool:
        """Move on to `position`, unless that needs a mark."""
        if self._stride_to(position) != self._stride:
            return False
        self._position = position
        return True

    def advance(self, position: int, step: int, time: float, force: bool) -> list[records.Record]:
        """Move on to `position`. `force` is for a batch that made several steps."""
        if not force and self.keeps_pace(position):
            return []
        stride = self._stride = self._stride_to(position)
        self._position = position
        return [records.Mark(self._fit, self._first_epoch, position, stride, step=step, time=time)]

    def _stride_to(self, position: int) -> int:
        return max(position - self._position, 1)
