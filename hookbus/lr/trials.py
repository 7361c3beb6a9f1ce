"""The contract between a rate-finding method and the driver that runs it on a trainer.

A method is a generator. It yields one `Update` at a time, is sent that update's training loss,
and returns a `Verdict`. It sees no model, tensor or framework.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeAlias

INITIAL = "initial"
"""The slot that holds the weights, optimizer state and random state from before the search."""


@dataclass(frozen=True)
class Update:
    """One optimizer step to take.

    The loss sent back is measured before the step, in training mode. It is NaN or infinite
    once training has diverged.
    """

    rate: float
    """The rate of the reference parameter group. The other groups keep their ratio to it."""
    batch: int
    """A position in the loader's stream, which cycles. One position always gives one batch."""
    restore: str | None = None
    """Go back to this slot before the step."""
    save: str | None = None
    """Keep the state in this slot after the step. Each slot is a host copy of the model."""


@dataclass(frozen=True)
class Setting:
    """What a method may know about the training that it chooses a rate for."""

    budget: int
    """The most updates that the method may take."""
    run_length: int | None
    """The planned number of updates in the real run, where known."""
    epoch_length: int | None
    """Updates in one pass over the data, where known."""
    adaptive: bool
    """Whether the optimizer normalises gradients, as Adam and RMSprop do and SGD does not."""


@dataclass(frozen=True)
class Curve:
    """Loss against rate, as one line of the plot."""

    label: str
    rates: tuple[float, ...]
    losses: tuple[float, ...]


@dataclass(frozen=True)
class Verdict:
    """A rate and its plausible range, or no rate. `reason` says why, in one plain sentence."""

    suggestion: float | None
    reason: str
    plausible: tuple[float, float] | None = None
    curves: tuple[Curve, ...] = field(default=())


Method: TypeAlias = Generator[Update, float, Verdict]
