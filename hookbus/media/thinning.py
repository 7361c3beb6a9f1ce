"""Shortens a curve for drawing, without losing its spikes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def thin(values: Sequence[float] | NDArray[np.float64], most: int) -> NDArray[np.intp]:
    """The indices of about `most` points: both ends, and each stretch's extremes and first NaN."""
    count = len(values)
    if count <= most:
        return np.arange(count)
    width = -(-2 * count // most)
    rows = np.pad(np.asarray(values, dtype=float), (0, -count % width), mode="edge").reshape(
        -1, width
    )
    finite, starts = np.isfinite(rows), np.arange(0, count, width)
    picks = [
        starts + np.where(finite, rows, np.inf).argmin(axis=1),
        starts + np.where(finite, rows, -np.inf).argmax(axis=1),
        (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        np.array([0, count - 1]),
    ]
    return np.unique(np.concatenate(picks).clip(max=count - 1))
