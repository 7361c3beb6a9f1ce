import sys
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hookbus import records
from hookbus._journal.lines import Writer
from hookbus.errors import expect
from hookbus.media.base import Media, numeric
from hookbus.torchkit._tensors import HostCopy, is_remote

MOST_BINS = 512


class Histogram(Media):
    """The distribution of some values, in equal bins. NaN and infinity are counted apart."""

    def __init__(self, values: Any, bins: int = 64) -> None:
        valid = isinstance(bins, int) and 1 <= bins <= MOST_BINS
        expect("bins", bins, valid, f"a whole number from 1 to {MOST_BINS}")
        values = numeric("Histogram", values, "a tensor, array or list of real numbers")
        self._bins = bins
        self._values: HostCopy | None = HostCopy(values)
        self.waits = (self._values,) if is_remote(values) else ()

    @classmethod
    def from_counts(
        cls, counts: Iterable[int], low: float, high: float, nonfinite: int = 0
    ) -> Self:
        """Values that are already counted, in equal bins from `low` to `high`."""
        histogram = cls.__new__(cls)
        counts = tuple(map(int, counts))
        expect("counts", counts, 1 <= len(counts) <= MOST_BINS, f"1 to {MOST_BINS} numbers")
        valid = -sys.float_info.max <= low < high <= sys.float_info.max
        expect("low and high", (low, high), valid, "finite and rising")
        counted = (float(low), float(high), counts, int(nonfinite))
        vars(histogram).update(_values=None, _counted=counted)
        return histogram

    def record(self, name: str, step: int, time: float, writer: Writer) -> records.Histogram:
        if self._values is not None:
            values = self._values.result().astype(np.float64).ravel()
            finite = values[np.isfinite(values)]
            low, high = bin_range(finite.min(), finite.max()) if finite.size else (0.0, 1.0)
            counts = tuple(count_bins(finite, low, high, self._bins).tolist())
            self._counted = (low, high, counts, values.size - finite.size)
        return records.Histogram(name, *self._counted, step=step, time=time)


def bin_range(low: float, high: float) -> tuple[float, float]:
    """The range from `low` to `high`, widened if it is too narrow to divide."""
    low, high = float(low), float(high)
    if high - low > max(abs(low) * 1e-12, 1e-300):
        return low, high
    margin = max(abs(low) * 1e-3, 1e-12) if low else 0.5
    return max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)


def count_bins(finite: NDArray[Any], low: float, high: float, bins: int) -> NDArray[np.int64]:
    """Unlike `numpy.histogram`, this copes with ranges whose width overflows."""
    width = high / bins - low / bins if bins > 1 else np.inf
    positions = np.divide(finite, width, dtype=np.float64)
    positions -= low / width
    positions.clip(0, bins - 1, out=positions)
    return np.bincount(positions.astype(np.intp), minlength=bins)
