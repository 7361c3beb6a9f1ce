"""Geometry for the page's SVG charts. A run can have a thousand, too many for matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from hookbus import records
from hookbus.media.thinning import thin

LEFT, RIGHT, TOP, BOTTOM = 58, 386, 10, 196
_LARGEST = 1e300
_MOST_COLUMNS = 40
_ROWS = 32
_SHADES = 6


@dataclass(frozen=True)
class Line:
    run: int
    path: str
    dots: str
    """Lone points, which a line cannot show."""
    gaps: str
    """Marks at the top, where a value is NaN or infinite."""


@dataclass(frozen=True)
class Chart:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: Sequence[Line] = ()
    cells: Sequence[tuple[float, str]] = ()
    """The opacity and outline of each shade of a heat map."""
    column_width: float = 0.0


class _Axis:
    def __init__(self, values: NDArray[Any], start: int, end: int, whole: bool = False) -> None:
        finite = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        if high - low <= max(abs(low) * 1e-12, 1e-280):
            margin = 1.0 if whole or abs(low) < 1e-280 else abs(low) / 2
            low, high = low - margin, high + margin
        self._low, self._high, self._start, self._end = low, high, start, end
        ticks = np.asarray(MaxNLocator(4, integer=whole).tick_values(low, high))
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        digits = min(max(math.ceil(math.log10(max(-low, high) / (high - low))) + 2, 3), 8)
        labels = [f"{t:,.0f}" if whole and high < 1e9 else f"{t + 0.0:.{digits}g}" for t in ticks]
        self.ticks = list(zip(self.place(ticks).tolist(), labels, strict=True))

    def place(self, values: NDArray[Any]) -> NDArray[Any]:
        share = (values.clip(-_LARGEST, _LARGEST) - self._low) / (self._high - self._low)
        placed: NDArray[Any] = np.round(self._start + share * (self._end - self._start), 1)
        return placed


def line_chart(series: dict[int, tuple[Sequence[int], Sequence[float]]], most: int) -> Chart:
    """`series` has the steps and values of each run, by the run's number."""
    thinned = {}
    for run, (steps, values) in series.items():
        y = np.asarray(values, dtype=float)
        kept = thin(y, most)
        thinned[run] = np.asarray(steps, dtype=float)[kept], y[kept]
    x_axis = _Axis(np.concatenate([x for x, _ in thinned.values()]), LEFT, RIGHT, whole=True)
    y_axis = _Axis(np.concatenate([y for _, y in thinned.values()]), BOTTOM, TOP)
    lines = []
    for run, (x, y) in thinned.items():
        finite = np.isfinite(y)
        # The pen lifts at a gap, and where a restored checkpoint went back in time.
        joined = np.r_[False, finite[:-1] & (np.diff(x) >= 0)] & finite
        dotted = finite & (~(joined | np.r_[joined[1:], False]) | (len(x) <= 30))
        points = list(zip(x_axis.place(x).tolist(), y_axis.place(y).tolist(), strict=True))
        path = "".join(
            "{}{:g} {:g}".format("L" if joined[i] else "M", *points[i])
            for i in np.flatnonzero(finite)
        )
        dots = "".join("M{:g} {:g}h0".format(*points[i]) for i in np.flatnonzero(dotted))
        gaps = "".join(f"M{points[i][0]:g} {TOP}v8" for i in np.flatnonzero(~finite))
        lines.append(Line(run, path, dots, gaps))
    return Chart(x_axis.ticks, y_axis.ticks, lines=lines)


def heat_map(histograms: Sequence[records.Histogram], most: int = _MOST_COLUMNS) -> Chart:
    """One column for each histogram, darker where values are denser."""
    shown = spaced(histograms, min(most, _MOST_COLUMNS))
    ends = np.array([[h.low, h.high] for h in shown]).clip(-_LARGEST, _LARGEST)
    y_axis = _Axis(ends.ravel(), BOTTOM, TOP)
    rows = np.linspace(ends.min(), ends.max(), _ROWS + 1)
    width, height = (RIGHT - LEFT) / len(shown), (BOTTOM - TOP) / _ROWS
    shades = [""] * (_SHADES + 1)
    for column, histogram in enumerate(shown):
        density = np.diff(np.interp(rows, histogram.edges, np.r_[0, np.cumsum(histogram.counts)]))
        levels = np.ceil(np.sqrt(density.clip(0) / (density.max() or 1)) * _SHADES).astype(int)
        starts = np.flatnonzero(np.r_[True, np.diff(levels) != 0])
        for start, end in zip(starts, [*starts[1:], _ROWS], strict=True):
            x, y = LEFT + (column + 0.5) * width, BOTTOM - start * height
            shades[levels[start]] += f"M{x:.1f} {y:.1f}V{BOTTOM - end * height:.1f}"
    ticks = [(LEFT + (i + 0.5) * width, f"{shown[i].step:,}") for i in spaced(range(len(shown)), 5)]
    cells = [(level / _SHADES, path) for level, path in enumerate(shades) if level and path]
    return Chart(ticks, y_axis.ticks, cells=cells, column_width=width)


def spaced(items: Sequence[Any], most: int) -> list[Any]:
    """At most `most` items, evenly spread, with the last among them."""
    places = np.linspace(len(items) - 1, 0, min(most, len(items))).round().astype(int)
    return [items[index] for index in places[::-1]]
