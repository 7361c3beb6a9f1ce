"""The plugin that runs a method's updates on a quiet trainer."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from hookbus.adapterkit import Adapter, RateSearch
from hookbus.errors import SetupError
from hookbus.hookspecs import hookimpl
from hookbus.lr.feed import Feed
from hookbus.lr.trials import INITIAL, Method, Setting, Verdict
from hookbus.torchkit import _ranks as distributed
from hookbus.torchkit._snapshot import Snapshot

_LONGEST_FIRST_WINDOW = 1024
_MOST_SKIPS = 32
"""A loss scaler that has halved its scale this often is facing a loss that has diverged."""


class Plan(Protocol):
    """A method, and how one rate becomes a rate for each group."""

    budget: int
    revisits: bool
    """Whether it goes back to saved states."""

    def start(self, setting: Setting, peaks: Sequence[float]) -> Method: ...

    def spread(self, rate: float) -> list[float]: ...


class Driver:
    def __init__(
        self,
        plan: Plan,
        search: RateSearch,
        run_length: int | None,
        undo: Snapshot,
        tick: Callable[[], object],
    ) -> None:
        self.verdict: Verdict | None = None
        self.rates: list[float] = []
        self.losses: list[float] = []
        self.peaks: list[float] = []
        self._plan, self._run_length, self._undo, self._tick = plan, run_length, undo, tick
        self._search = search
        self._feeds: list[Feed] = []
        self._slots: dict[str, Snapshot] = {}
        self._method: Method | None = None
        self._to_save: str | None = INITIAL if plan.revisits else None
        self._stepped = False
        self._batches = 0
        """Since the last update."""
        self._window = 0
        """Batches in an update, once one has been seen."""

    def feed(self, loader: Iterable[Any]) -> Feed:
        self._feeds.append(Feed(loader, self._undo))
        return self._feeds[-1]

    def close(self) -> None:
        self._slots.clear()
        for feed in self._feeds:
            feed.close()

    @hookimpl
    def batch_start(self, loop: Adapter) -> None:
        if self.verdict is not None:
            return
        if self._method is None:
            self.peaks = self._search.peak_rates(loop)
            self._search.stop_schedules(loop)
            self._method = self._plan.start(self._setting(loop), self.peaks)
            self._advance(loop, None)
        if self.verdict is None and not self._batches:
            if self._to_save is not None:
                self._slots.pop(self._to_save, None)
                self._slots[self._to_save] = self._search.snapshot(loop)
            if self._update.restore is not None:
                self._slots[self._update.restore].restore()
            self._to_save = self._update.save
            self.optimizer_before(loop)  # L-BFGS reads its rate before it runs its closure.
        self._batches += 1

    @hookimpl
    def optimizer_before(self, loop: Adapter) -> None:
        if self.verdict is None:
            loop.set_rates(self._plan.spread(self._update.rate))

    @hookimpl
    def step_end(self) -> None:
        self._stepped = True  # A batch may make several steps, and counts here as one.

    @hookimpl
    def batch_end(self, loop: Adapter) -> None:
        stepped, self._stepped = self._stepped, False
        if self.verdict is not None:
            return
        if stepped:
            if loop.loss is None:
                raise SetupError(f"find_lr sees no loss. {loop.loss_advice}")
            self._window = min(self._window or self._batches, self._batches)
            self._report(loop, float(loop.loss))
        elif self._window and self._batches >= _MOST_SKIPS * self._window:
            self._report(loop, math.nan)
        elif not self._window and self._batches >= _LONGEST_FIRST_WINDOW:
            raise SetupError(
                f"find_lr ran {self._batches} batches and the optimizer never stepped. "
                "Is it the one that trains the model?"
            )

    def _report(self, loop: Adapter, loss: float) -> None:
        # Every rank sees the same losses, so all take the same path and stop together.
        loss = distributed.mean_over_ranks(loss, _device(loop))
        self.rates.append(self._update.rate)
        self.losses.append(loss)
        self._batches = 0
        self._tick()
        self._advance(loop, loss)

    def _advance(self, loop: Adapter, loss: float | None) -> None:
        assert self._method is not None
        try:
            self._update = next(self._method) if loss is None else self._method.send(loss)
        except StopIteration as end:
            self.verdict = end.value
            loop.stop()
        else:
            if loss is not None and self._plan.revisits:
                for feed in self._feeds:
                    feed.cursor = self._update.batch * self._window

    def _setting(self, loop: Adapter) -> Setting:
        lengths = [feed.epoch_length for feed in self._feeds if feed.epoch_length]
        epoch_length = math.ceil(max(lengths) / loop.accumulation()) if lengths else None
        if distributed.process_group():
            device = _device(loop)
            epoch_length = round(distributed.mean_over_ranks(epoch_length or 0, device)) or None
        settings = loop.hyperparameters(loop.optimizers[0])[0]
        return Setting(
            budget=self._plan.budget,
            run_length=self._run_length or self._search.planned_updates(epoch_length),
            epoch_length=epoch_length,
            adaptive=any(name in settings for name in ("eps", "beta2")),
        )


def _device(loop: Adapter) -> Any:
    return next((getattr(each, "device", None) for _, each in loop.named_parameters()), None)
