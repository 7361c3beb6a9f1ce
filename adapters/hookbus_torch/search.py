"""Searches for a rate by calling the user's step function."""

from collections.abc import Callable
from typing import Any

from hookbus.adapterkit import Adapter, RateSearch
from hookbus.errors import expect
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot, find_schedulers, trainable_state


class StepSearch(RateSearch):
    def run(self, feed: MakeFeed, undo: Snapshot, /, data: Any, step: Callable[[Any], Any]) -> None:
        wanted = "a function that trains on a batch and returns the loss"
        expect("step", step, callable(step), wanted)
        loop = self.loop
        self._state = [*trainable_state(step), *find_schedulers(loop.optimizers)]
        undo.keep(loop.model, *loop.optimizers, *self._state)
        with self.listening():
            for batch in loop.trainer.train(feed(data)):
                loop.events.record(step(batch))

    def snapshot(self, running: Adapter) -> Snapshot:
        snapshot = running.snapshot()
        snapshot.keep(*self._state)
        return snapshot
