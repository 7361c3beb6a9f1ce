"""The loss that a full training reaches at each rate, measured on a grid and interpolated."""

import json
import math
from pathlib import Path

import numpy as np

from .tasks import Task

FILE = Path(__file__).with_name("truth.json")
CAP = 10.0
"""No training counts as worse than this many times the best."""
PER_DECADE = 4
SEEDS_NEAR, SEEDS_FAR = 8, 2

Grid = dict[int, list[float | None]]
"""Final losses by seed, None where training diverged, at the rate 10 ** (key / PER_DECADE)."""


def _ratios(grid: Grid) -> dict[int, float]:
    """The geometric mean of the capped losses at each point, over that at the best point."""
    losses = {
        point: np.array([math.inf if value is None else value for value in grid[point]])
        for point in sorted(grid)
    }
    ceiling = CAP * min(np.median(values) for values in losses.values())
    means = {
        point: math.exp(np.log(np.minimum(values, ceiling)).mean())
        for point, values in losses.items()
    }
    return {point: min(mean / min(means.values()), CAP) for point, mean in means.items()}


def measure(task: Task) -> Grid:
    """Train at every decade, then at finer steps and with more seeds around the best rate."""
    grid: Grid = {}

    def fill(point: int, seeds: int) -> None:
        losses = grid.setdefault(point, [])
        for seed in range(len(losses), seeds):
            value = task.train(10 ** (point / PER_DECADE), seed)
            losses.append(float(f"{value:.4g}") if math.isfinite(value) else None)

    for decade in range(-7, 3):
        fill(decade * PER_DECADE, 1)
    best = None
    while (leader := min((ratios := _ratios(grid)), key=ratios.__getitem__)) != best:
        best = leader
        for offset in (-6, -4, -3, 3, 4):
            fill(best + offset, SEEDS_FAR)
        for offset in range(-2, 3):
            fill(best + offset, SEEDS_NEAR)
    return dict(sorted(grid.items()))


def load() -> dict[str, Grid]:
    """The cached grids by task name."""
    stored = json.loads(FILE.read_text()) if FILE.exists() else {}
    return {name: {int(key): row for key, row in grid.items()} for name, grid in stored.items()}


def store(name: str, grid: Grid) -> None:
    """Replace one task's grid in the cache."""
    grids = sorted((load() | {name: grid}).items())
    lines = (f"{json.dumps(task)}: {json.dumps(points)}" for task, points in grids)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def best_rate(grid: Grid) -> float:
    """The grid's rate with the lowest loss."""
    ratios = _ratios(grid)
    return 10 ** (min(ratios, key=ratios.__getitem__) / PER_DECADE)


def ratio(grid: Grid, rate: float | None) -> float:
    """Loss at this rate over the best loss. No rate at all counts as the worst case."""
    if rate is None or not 0 < rate < math.inf:
        return CAP
    ratios = _ratios(grid)
    logs = np.log(list(ratios.values()))
    return math.exp(np.interp(PER_DECADE * math.log10(rate), list(ratios), logs))
