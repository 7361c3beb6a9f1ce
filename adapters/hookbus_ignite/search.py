"""Searches for a rate with the user's own engine, without its handlers."""

from collections.abc import Sequence
from typing import Any

from hookbus import torchkit
from hookbus.adapterkit import Adapter, RateSearch
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot
from hookbus_ignite import private, schedules


class EngineSearch(RateSearch):
    def __init__(self, loop: Adapter, engines: Sequence[Any]) -> None:
        super().__init__(loop)
        self._engines = engines

    def run(
        self, feed: MakeFeed, undo: Snapshot, /, data: Any, max_epochs: int | None = None
    ) -> None:
        loop, self._max_epochs = self.loop, max_epochs
        self._schedulers = torchkit.find_schedulers(loop.optimizers)
        # Read while Ignite's own schedulers are still attached.
        configured = zip(self._scheduled_rates(), super().peak_rates(loop), strict=True)
        self._peaks = [max(rates.values(), default=peak) for rates, peak in configured]
        undo.keep(loop.model, *loop.optimizers, *loop.training_state(), *self._schedulers)
        undo.keep_attributes(loop.trainer)
        private.start_afresh(loop.trainer)
        with self.listening():
            loop.trainer.run(feed(data))

    def _scheduled_rates(self) -> list[dict[Any, float]]:
        """Return for each group the highest rate of each scheduler that sets it."""
        groups = (group for optimizer in self.loop.optimizers for group in optimizer.param_groups)
        setters = (schedules.rate_setters(self._engines, group) for group in groups)
        return [{setter: max(schedules.rates_of(setter)) for setter in each} for each in setters]

    def peak_rates(self, running: Adapter) -> list[float]:
        return self._peaks

    def planned_updates(self, epoch_length: int | None) -> int | None:
        return self._max_epochs * epoch_length if self._max_epochs and epoch_length else None

    def snapshot(self, running: Adapter) -> Snapshot:
        snapshot = running.snapshot()
        snapshot.keep(*self._schedulers)
        return snapshot

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        factors = {}
        for scheduled, rate in zip(self._scheduled_rates(), rates, strict=True):
            if peak := max(scheduled.values(), default=0):
                factors.update(dict.fromkeys(scheduled, rate / peak))
        super().apply_rates(rates, searched)
        for setter, factor in factors.items():
            schedules.multiply(setter, factor)
