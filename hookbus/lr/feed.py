"""A loader as an endless stream that can go back, so that trials share their batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hookbus.errors import SetupError
from hookbus.torchkit._batches import length_of
from hookbus.torchkit._private import loader_with_own_workers
from hookbus.torchkit._snapshot import RandomState, Snapshot
from hookbus.torchkit._tensors import is_remote

CACHE_BYTES = 2 * 2**30
"""Past this, a trial gets fresh batches. A byte on a GPU counts as eight."""
_ENDLESS = 10**8


class Feed:
    def __init__(self, loader: Iterable[Any], undo: Snapshot) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise SetupError(f"find_lr needs a data loader, but got {type(loader).__name__}.")
        undo.keep_data(loader)
        self.cursor = 0
        self.epoch_length = length_of(loader)
        self._loader = loader_with_own_workers(loader)
        self._stream: Iterator[Any] = iter(())
        self._random = RandomState()
        self._cache: dict[int, Any] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        # With a length, frameworks do not fetch ahead, so the cursor can move between updates.
        return _ENDLESS

    def __iter__(self) -> Iterator[Any]:
        while True:
            position, self.cursor = self.cursor, self.cursor + 1
            if position in self._cache:
                yield copy.deepcopy(self._cache[position])  # A step may change it in place.
                continue
            batch = self._fetch(position)
            if self._cached_bytes < CACHE_BYTES:
                self._cache[position] = batch
                self._cached_bytes += _bytes(batch)
                batch = copy.deepcopy(batch)
            yield batch

    def close(self) -> None:
        self._stream, self._loader = iter(()), ()
        self._cache.clear()

    def _fetch(self, position: int) -> Any:
        # Loading draws from a stream of its own, so that dropout is the same in every trial.
        training = RandomState()
        self._random.restore()
        try:
            for _ in range(2):
                for batch in self._stream:
                    return batch
                self._stream = _batches(self._loader)
            if not self._cache:
                raise SetupError("find_lr got a data loader with no batches in it.")
            earlier = list(self._cache.values())  # An iterator that has run out.
            return earlier[position % len(earlier)]
        finally:
            self._random = RandomState()
            training.restore()


def _batches(loader: Iterable[Any]) -> Iterator[Any]:
    # A plain generator, because `for` would restart an iterator whose `__iter__` resets it.
    yield from loader


def _bytes(batch: Any) -> int:
    if hasattr(batch, "nbytes"):
        return (
            0
            if getattr(batch, "is_sparse", False)
            else batch.nbytes * (8 if is_remote(batch) else 1)
        )
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return sum(map(_bytes, batch)) if isinstance(batch, list | tuple) else 0
