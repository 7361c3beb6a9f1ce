"""Finds how many samples a batch holds."""

import dataclasses
from collections.abc import Iterator, Mapping, Sized
from typing import Any

_MOST_LEVELS = 6
_MOST_PARTS = 64
"""Looked at in one list or dict."""


def batch_size(batch: Any) -> int | None:
    """Return the likeliest number of samples in a batch of any nesting."""
    sizes = possible_sizes(batch)
    return sizes[0] if sizes else next((own[0] for own in _each_part(batch, 0)), None)


def possible_sizes(batch: Any, depth: int = 0) -> list[int]:
    """Return the sizes that fit every part of a batch, likeliest first.

    A tensor's samples lie along its first axis, or along its second if time comes first.
    """
    if getattr(batch, "is_nested", False):
        return [batch.size(0)]
    if hasattr(batch, "batch_sizes"):  # A PackedSequence.
        return [int(batch.batch_sizes[0])]
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return [graphs]
    if isinstance(shape := getattr(batch, "shape", None), tuple):
        return list(dict.fromkeys(shape[:2]))
    parts = list(_each_part(batch, depth))
    common = [size for size in parts[0] if all(size in part for part in parts)] if parts else []
    # The outermost list holds inputs and targets. Any other may hold one item for each sample.
    if isinstance(batch, list | tuple) and (depth or not parts) and len(batch) not in common:
        return [*common, len(batch)]
    return common


def _each_part(batch: Any, depth: int) -> Iterator[list[int]]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    if isinstance(batch, list | tuple) and depth < _MOST_LEVELS:
        yield from filter(None, (possible_sizes(part, depth + 1) for part in batch[:_MOST_PARTS]))


def planned_sizes(loader: Any) -> Iterator[int]:
    """Yield the size of each batch that a loader with a `batch_size` means to give."""
    size = getattr(loader, "batch_size", None)
    if isinstance(size, int) and size > 0:
        count = length_of(getattr(loader, "sampler", None)) or 0
        yield from (min(size, count - done) for done in range(0, count, size))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # A DataLoader over an iterable dataset.
        return None
