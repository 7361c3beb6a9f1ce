"""Compare peak rates by miniature training runs.

Every run starts from the same state and sees the same batches, so differences between runs are
due to the rate. A rate is handled as its log10, called a power.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .trials import INITIAL, Curve, Update

Losses: TypeAlias = NDArray[np.float64]

STRIDE = 0.5
"""Decades between the first runs."""
TIE = 0.3
"""Runs whose scores differ by this share of the noise between batches are about equally good."""

_WARM_UP, _DECAY = 0.18, 0.4
_SHORTEST = 16
_MOST_RUNS = 8


@dataclass(frozen=True)
class Race:
    """Losses on the batches that end each run: before any training, and by peak power."""

    length: int
    untrained: Losses
    tails: dict[float, Losses]

    @property
    def scores(self) -> dict[float, float]:
        """The mean final loss by rising power, infinite where the run diverged."""
        return {power: _score(self.tails[power]) for power in sorted(self.tails)}

    @property
    def winner(self) -> float:
        """The power with the lowest score."""
        scores = self.scores
        return min(scores, key=scores.__getitem__)

    @property
    def progress(self) -> float:
        """How far the winner lowered the loss."""
        return _score(self.untrained) - self.scores[self.winner]

    def curves(self) -> tuple[Curve, ...]:
        """The runs that stayed finite, and the level that they started from."""
        scores = {10**power: score for power, score in self.scores.items() if score < math.inf}
        if not scores:
            return ()
        return (
            Curve(f"after a run of {self.length} steps", tuple(scores), tuple(scores.values())),
            Curve("before the runs", tuple(scores), (_score(self.untrained),) * len(scores)),
        )


def race(guess: float, budget: int, planned: int | None) -> Generator[Update, float, Race]:
    """Bracket the best power, starting around `guess`, in at most `budget` updates."""
    length = _length(budget, planned)
    scored = _scored(length)
    budget -= len(scored)

    power = guess - STRIDE / 2
    losses = yield from _run(10**power, length)
    untrained = np.empty(len(scored))
    for index, batch in enumerate(scored):
        untrained[index] = yield Update(0.0, batch, restore=None if index else INITIAL)
    # A batch that has no finite loss before training says nothing about the rate.
    usable = np.isfinite(untrained)

    raced = Race(length, untrained[usable], {})
    while True:
        budget -= len(losses)
        tail = np.array(losses + [math.inf] * (length - len(losses)))[scored][usable]
        raced = replace(raced, tails=raced.tails | {power: tail})
        if budget < length or len(raced.tails) == _MOST_RUNS:
            return raced
        power = _next_power(raced)
        losses = yield from _run(10**power, length)


def _scored(length: int) -> range:
    """The steps that score a run. Each loss comes before its step, so it acts as held out."""
    return range(length - max(length // 4, 3), length)


def _length(budget: int, planned: int | None) -> int:
    """Steps in each run. A few long runs say more about a real one than many short runs."""
    runs = 3 if budget < 150 else 4 if budget < 500 else 6
    length = budget // runs
    while runs * length + len(_scored(length)) > budget:
        length -= 1
    return min(length, max(planned, _SHORTEST)) if planned else length


def _run(peak: float, length: int) -> Generator[Update, float, list[float]]:
    """Warm up, hold and decay. The hold gives a rate that is too high the time to show it."""
    losses: list[float] = []
    for step in range(length):
        share = min((step + 1) / (_WARM_UP * length), 1.0, (length - step) / (_DECAY * length))
        losses.append((yield Update(peak * share, step, restore=None if step else INITIAL)))
        # Under a loss scaler, training outlives a single overflow.
        if step >= 2 and not any(map(math.isfinite, losses[-3:])):
            break
    return losses


def _score(tail: Losses) -> float:
    if tail.size == 0 or not np.isfinite(tail).all():
        return math.inf
    return float((tail / tail.size).sum())  # Dividing first cannot overflow.


def _next_power(raced: Race) -> float:
    """Step outwards while the winner is at an edge, then halve the gaps beside it."""
    scores, best = raced.scores, raced.winner
    powers = list(scores)
    if scores[best] == math.inf:
        return powers[0] - 2 * STRIDE
    noise = raced.untrained.std()
    if raced.progress < noise:
        if len(powers) == 1:  # The first run may have killed the network.
            return best - 2 * STRIDE
        if scores[powers[-1]] < scores[best] + TIE * noise:  # All level, so look for harm.
            return powers[-1] + STRIDE
    at = powers.index(best)
    gaps = {power: round(abs(power - best), 6) for power in powers[max(at - 1, 0) : at + 2]}
    other = max(gaps, key=lambda power: (gaps[power], -scores[power]))
    if gaps[other] > STRIDE or powers[0] < best < powers[-1]:
        return (best + other) / 2
    return best + STRIDE if best == powers[-1] else best - STRIDE
