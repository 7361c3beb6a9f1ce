"""Find the scale of the rate from single steps on a single batch.

Every probe starts from one state, so it sees the same batch and dropout masks as the others.
The curve has no batch noise and no lag, and a decade costs two updates.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass

from .trials import INITIAL, Curve, Update

_PRIMED = "primed"
_PRIMING = 5
_LOWEST_POWER = -14
_HALF = 0.5

MINIMUM_COST = _PRIMING + 4 + 2 * 5
"""Updates for priming, the reference loss and five decades."""


@dataclass(frozen=True)
class Probe:
    """The loss after one step at each power of ten, and after a step of zero."""

    before: float
    after: dict[int, float]
    cost: int

    @property
    def gain(self) -> float:
        """The largest fall in the loss, or zero."""
        return max([0.0, *(self.before - loss for loss in self.after.values())])

    def curves(self) -> tuple[Curve, ...]:
        """The probes that stayed finite."""
        powers = sorted(power for power, loss in self.after.items() if math.isfinite(loss))
        rates = tuple(10.0**power for power in powers)
        losses = tuple(self.after[power] for power in powers)
        return (Curve("after one step on one batch", rates, losses),) if powers else ()

    def halfway(self) -> float:
        """The log10 of the lowest rate that makes half of `gain`, which must be positive.

        The minimum itself is unreliable: a huge step that kills the network can lower the loss.
        """
        gains = {power: self.before - loss for power, loss in self.after.items()}
        level = _HALF * self.gain
        power = min(power for power, gain in gains.items() if gain >= level)
        # A small step gains in proportion to its size, so at least a tenth a decade lower.
        below = max(gains.get(power - 1, 0.0), gains[power] / 10)
        return power - math.log(gains[power] / level) / math.log(gains[power] / below)


def probe(batch: int, adaptive: bool, budget: int) -> Generator[Update, float, Probe]:
    """Scan the decades until the loss blows up, in at most `budget` >= MINIMUM_COST updates."""
    # Steps of zero fill the optimizer's momentum, and let a loss scaler stop skipping steps.
    for step in range(_PRIMING):
        restore = INITIAL if step == 0 else None
        yield Update(0.0, batch, restore, save=_PRIMED if step == _PRIMING - 1 else None)
    # Twice, since a spike in the reference would make every rate look like a gain.
    before = min((yield from _step(0.0, batch)), (yield from _step(0.0, batch)))
    found = Probe(before, {}, _PRIMING + 4)
    while math.isfinite(found.before) and found.cost + 2 <= budget:
        power = _next_power(found, adaptive)
        if power is None:
            break
        loss = yield from _step(10.0**power, batch)
        found = Probe(found.before, found.after | {power: loss}, found.cost + 2)
    return found


def _step(rate: float, batch: int) -> Generator[Update, float, float]:
    yield Update(rate, batch, restore=_PRIMED)
    loss = yield Update(0.0, batch)
    return loss if math.isfinite(loss) else math.inf


def _next_power(found: Probe, adaptive: bool) -> int | None:
    """Go up until the loss blows up, then down until the step is too small to matter."""
    if not found.after:
        return -5 if adaptive else -4
    low, high = min(found.after), max(found.after)
    # Without normalised gradients, the rate goes as one over the scale of the loss.
    if high < (3 if adaptive else 8) and not _blown_up(found, high):
        return high + 1
    if low > _LOWEST_POWER and abs(found.after[low] - found.before) > _HALF * found.gain:
        return low - 1
    return None


def _blown_up(found: Probe, power: int) -> bool:
    """Whether the loss rose at two decades in a row, by more than a spike or rounding would."""
    first, second = (found.after.get(at, found.before) - found.before for at in (power - 1, power))
    return first > 0 and second >= max(5 * first, found.gain, 0.01 * abs(found.before))
