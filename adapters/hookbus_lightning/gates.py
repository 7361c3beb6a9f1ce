"""Ends a fit where `loop.stop` asks for it."""

from collections.abc import Callable
from typing import Any, Literal

from hookbus.adapterkit import Adapter, Relay, guarded, guarded_around


class Gates(Relay):
    """Wraps the loops of one fit. A StopIteration must pass the guard, so it is raised outside."""

    def __init__(self, loop: Adapter) -> None:
        super().__init__(loop)
        self._has_trained = self._has_validated = False

    def start_epoch(self, start: Callable[[], None], /) -> None:
        self._has_trained = False
        if self._stops_before("epoch"):
            raise StopIteration
        start()

    def run_batch(self, advance: Callable[..., None], /, *args: Any) -> None:
        if self._stops_before("batch"):
            raise StopIteration
        self._has_trained = True
        advance(*args)

    @guarded_around
    def validates_now(self, is_due: Callable[..., bool], /, *args: Any) -> bool:
        validates = is_due(*args) and not self._stops_before("evaluation")
        self._has_validated |= validates
        return validates

    def end_epoch(self, end: Callable[[], None], /) -> None:
        if self._lacks_results():
            raise StopIteration
        end()

    @guarded
    def _stops_before(self, what: Literal["batch", "epoch", "evaluation"]) -> bool:
        return self.loop.events.stops_before(what)

    @guarded
    def _lacks_results(self) -> bool:
        """Say whether the stop came so early that callbacks would fail for want of their metric."""
        if not self.loop.events.stopped:
            return False
        awaits_validation = self.loop.trainer.enable_validation and not self._has_validated
        return awaits_validation or not self._has_trained
