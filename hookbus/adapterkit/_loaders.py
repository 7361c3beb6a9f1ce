"""Tells apart the sets of data that are evaluated, however their loaders are rebuilt."""

import gc
import hashlib
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from hookbus._session.metric_names import split_phase
from hookbus.loop import Phase
from hookbus.torchkit._tensors import as_array, is_remote, is_sharded, is_tensor

_SAMPLED = 16
"""Items of a list, and rows and columns of an array, that go into a digest."""
_MOST_LEVELS = 6
_MOST_PIECES = 5000


def same_data(first: Any, second: Any) -> bool:
    """Say whether two loaders draw the same samples from the very same dataset."""
    return (
        first is not None
        and _dataset(first) is _dataset(second)
        and (_chosen(first) is _chosen(second) or _digest(first) == _digest(second))
    )


class LoaderNames:
    """Names the sets that one evaluator runs on: the first has no number, and others count from 1.

    Args:
        label: Such as "val", "test/ood" or "eval_squad". It gives the phase, and a name to add.
    """

    def __init__(self, label: str = "val") -> None:
        phase, self._name = split_phase(label)
        self.phase: Phase = phase or "val"
        self._sets: list[_Known] = []

    def identify(
        self, data: Any, step: int, *, training: Any = None, own: Any = None
    ) -> tuple[Phase, str | None]:
        """Return the phase and name of `data`, beside the trainer's `training` and `own` data."""
        if own is not None and same_data(data, own):
            phase, number = self.phase, 0
        elif same_data(data, training):
            phase, number = "train", 0
        elif own is not None and _digest(data) == _digest(own):
            phase, number = self.phase, 0
        else:
            phase, number = self.phase, self._number(data, step) + (own is not None)
        return phase, "/".join(filter(None, [self._name, str(number or "")])) or None

    def _number(self, data: Any, step: int) -> int:
        dataset, digest = _dataset(data), _digest(data)
        part = None if _chosen(data) is None else digest
        for index, known in enumerate(self._sets):
            if known.digest == digest or (known.dataset() is dataset and known.part == part):
                self._sets[index] = _Known(_weak(dataset), digest, part, step, steady=True)
                return index
        # Data that is drawn anew for each evaluation takes over the name of what it replaces.
        gone = (i for i, known in enumerate(self._sets) if known.is_replaced(step))
        index = next(gone, len(self._sets))
        self._sets[index : index + 1] = [_Known(_weak(dataset), digest, part, step)]
        return index


@dataclass
class _Known:
    dataset: Callable[[], Any]
    digest: bytes
    part: bytes | None
    """Set where a sampler picks from the dataset."""
    step: int
    steady: bool = False
    """It has been recognised before, so other data is no replacement for it."""

    def is_replaced(self, step: int) -> bool:
        if self.steady or step == self.step:
            return False
        if self.dataset() is not None:
            gc.collect()  # Loaders are often caught in cycles.
        return self.dataset() is None


def _weak(value: Any) -> Callable[[], Any]:
    """Refer weakly to a value, or to its first item, since a list cannot be watched for its end."""
    for _ in range(_MOST_LEVELS):
        with suppress(TypeError):
            return weakref.ref(value)
        items = value.values() if isinstance(value, dict) else value
        value = next(iter(items), None) if isinstance(value, list | tuple | dict) else None
    return lambda: None


def _dataset(loader: Any) -> Any:
    # A Subset has a `dataset` too, but is not all of it.
    return loader if hasattr(loader, "indices") else getattr(loader, "dataset", loader)


def _chosen(loader: Any) -> Any:
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, list | range | np.ndarray):
        return sampler
    return getattr(sampler, "indices", None)


def _digest(loader: Any) -> bytes:
    """Digest a sample of what a dataset holds. Reading its items would run the user's code."""
    pieces = itertools.chain(_pieces(_chosen(loader), 0), _pieces(_dataset(loader), 0))
    digest = hashlib.sha256()
    for piece in itertools.islice(pieces, _MOST_PIECES):
        digest.update(piece if isinstance(piece, bytes) else ascii(piece).encode())
    return digest.digest()


def dataset_fingerprint(dataset: Any) -> str | None:
    """Return the digest that a Hugging Face dataset keeps of itself, in a private attribute."""
    found = getattr(dataset, "__dict__", {}).get("_fingerprint")
    return found if isinstance(found, str) else None


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if value is None or isinstance(value, str | bytes | int | float | range | os.PathLike):
        yield value
    elif inspect.isclass(value) or inspect.ismodule(value):
        yield value.__name__
    elif isinstance(value, np.generic):
        yield value.item()
    elif fingerprint := dataset_fingerprint(value):
        yield fingerprint
    elif isinstance(value, np.ndarray) or is_tensor(value):
        yield from _array_pieces(value, depth)
    elif hasattr(value, "iloc"):
        yield value.shape
        yield from _pieces(value.iloc[_every(len(value))].to_numpy(), depth)
    elif depth >= _MOST_LEVELS:
        yield type(value).__name__
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value[_every(len(value))]:
            yield from _pieces(item, depth + 1)
    elif isinstance(value, Mapping):
        for item in itertools.islice(value.items(), 4 * _SAMPLED):
            yield from _pieces(item[0], depth + 1)
            yield from _pieces(item[1], depth + 1)
    elif inspect.isfunction(value):
        yield value.__qualname__
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield from _pieces(cell.cell_contents, depth + 1)
    elif hasattr(value, "__dict__"):
        yield type(value).__name__
        yield from _pieces(vars(value), depth)
    elif depth:
        yield type(value).__name__
    else:
        yield os.urandom(8)  # Nothing shows what a generator holds.


def _array_pieces(array: Any, depth: int) -> Iterator[Any]:
    plain = not is_tensor(array) or not (array.is_nested or array.is_sparse or is_sharded(array))
    if not plain or not array.ndim:
        yield id(array)
        return
    yield tuple(array.shape)
    sample = array[tuple(_every(length) for length in array.shape[:3])]
    sample = as_array(sample.cpu() if is_remote(sample) else sample)
    if sample.dtype == object:
        yield from _pieces(sample.ravel().tolist(), depth + 1)
    else:
        yield sample.tobytes()


def _every(length: int) -> slice:
    return slice(None, None, max(length // _SAMPLED, 1))
