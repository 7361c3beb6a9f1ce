"""Averages what an evaluation's batches record, by the number of samples in each."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hookbus.adapterkit._means import Means
from hookbus.torchkit._batches import batch_size, planned_sizes, possible_sizes


class Evaluation:
    def __init__(self, data: Any = None) -> None:
        self._numbers: dict[str, Any] = {}
        self._given_size: int | None = None
        self._planned: Iterator[int] = planned_sizes(data)
        self._means: defaultdict[str | None, Means] = defaultdict(Means)
        self._guesses: defaultdict[str | None, list[list[int]]] = defaultdict(list)

    @property
    def loaders(self) -> list[str | None]:
        return list(self._means)

    def record(self, numbers: dict[str, Any], size: int | None) -> None:
        self._numbers.update(numbers)
        if size is not None:
            self._given_size = int(size)

    def end_batch(self, batch: Any, loader: str | None) -> None:
        numbers, size, planned = self._numbers, self._given_size, next(self._planned, None)
        self._numbers, self._given_size = {}, None
        if not numbers:
            return
        if size is None:
            sizes = possible_sizes(batch)
            if planned is not None and (planned in sizes or not sizes):
                size = planned
            else:
                size = sizes[0] if sizes else batch_size(batch) or 1
                self._guesses[loader].append(sizes)
        if size:
            self._means[loader].add(numbers, size)

    def take(self, loader: str | None) -> tuple[dict[str, Any], bool]:
        """Return a loader's means, and whether the sizes that weigh them are beyond doubt."""
        guesses = self._guesses.pop(loader, [])
        clear = len(guesses) < 2 or (all(guesses) and not _looks_time_major(guesses))
        return self._means.pop(loader, Means()).take(), clear


def _looks_time_major(guesses: list[list[int]]) -> bool:
    """Say whether the second axis, and not the first, behaves as a batch size does."""
    *full, last = guesses
    if not all(len(sizes) > 1 for sizes in full):
        return False
    steady = [len({sizes[axis] for sizes in full}) == 1 for axis in (0, 1)]
    if not steady[0]:
        return steady[1]
    return steady[1] and last[0] >= full[0][0] and last[-1] != full[0][1]
