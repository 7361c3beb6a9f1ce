"""Running means of named numbers, which may stay on a GPU."""

from collections.abc import Mapping
from typing import Any


class Means:
    def __init__(self) -> None:
        self._totals: dict[Any, tuple[Any, float]] = {}

    def add(self, values: Mapping[Any, Any], weight: float = 1) -> None:
        for name, value in values.items():
            total, weights = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + value * weight, weights + weight

    def take(self) -> dict[Any, Any]:
        """The means so far, after which they start again."""
        totals, self._totals = self._totals, {}
        return {name: total / weights for name, (total, weights) in totals.items()}
