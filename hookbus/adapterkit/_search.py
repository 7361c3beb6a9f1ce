"""The contract between `find_lr` and one framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hookbus import torchkit
from hookbus.adapterkit._adapter import Adapter
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot


class RateSearch(ABC):
    """Trains quietly for one search, and applies its result.

    `self.loop` is an adapter of the user's trainer. A `running` one may have another trainer.
    """

    def __init__(self, loop: Adapter) -> None:
        self.loop = loop

    @abstractmethod
    def run(self, feed: MakeFeed, undo: Snapshot, /, *args: Any, **kwargs: Any) -> None:
        """Train on `feed(loader)` until stopped, with no user callback, scheduler or evaluation.

        The other arguments are those of `find_lr`. Whatever this changes besides the random state
        must first be given to `undo`.
        """

    @contextmanager
    def listening(self, trainer: Any = None) -> Iterator[None]:
        """Relay the events of the user's trainer, or of another that stands in for it."""
        running = self.loop
        if trainer is not None:
            running = type(self.loop)(trainer, **self.loop.options)
            running.bind(self.loop.bus, self.loop.options)
        with running.events.ending_fit(), running.listening():
            yield

    def peak_rates(self, running: Adapter) -> list[float]:
        """Return the rate that each group was configured with, wherever its schedule is now."""
        if all(hasattr(optimizer, "param_groups") for optimizer in running.optimizers):
            return torchkit.peak_rates(running.optimizers)
        return [float(g["lr"]) for o in running.optimizers for g in running.hyperparameters(o)]

    def stop_schedules(self, running: Adapter) -> None:
        """Silence the schedulers that exist only once training has begun."""
        return None

    def planned_updates(self, epoch_length: int | None) -> int | None:
        """Return the length of the real fit, if the trainer knows it."""
        return None

    def snapshot(self, running: Adapter) -> Snapshot:
        """Return the state that a trial goes back to."""
        return running.snapshot()

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        """Make later fits peak at `rates`. `searched` is what `peak_rates` gave."""
        if all(hasattr(optimizer, "param_groups") for optimizer in self.loop.optimizers):
            torchkit.rescale_rates(self.loop.optimizers, rates)
        else:
            self.loop.set_rates(rates)
