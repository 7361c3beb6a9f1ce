"""The part of `Loop` that is the same for every framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hookbus._session.entries import Entry
from hookbus._session.session import Session, session_of
from hookbus.adapterkit._events import Events
from hookbus.loop import Phase, Values
from hookbus.records import Record
from hookbus.torchkit import HostCopy, is_tensor

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter
    from hookbus.bus import Bus


class LiveLoop:
    """Shows plugins the state that `Events` owns, and logs for them. See `Loop` for each member."""

    bus: Bus
    options: Mapping[str, Any]
    """The options that the trainer was wrapped with."""

    def bind(self, bus: Bus, options: Mapping[str, Any], attachment: object = None) -> None:
        """Give the adapter its bus. The core calls this, before `attach`."""
        vars(self).update(bus=bus, options=options, _attachment=attachment)

    def __getstate__(self) -> dict[str, Any]:
        # For ranks that are spawned with a pickle of the trainer.
        return {name: value for name, value in vars(self).items() if name not in _CACHED}

    @functools.cached_property
    def _session(self) -> Session:
        return session_of(self.bus)

    @functools.cached_property
    def events(self) -> Events:
        return Events(cast("Adapter", self), self._session)

    @property
    def step(self) -> int:
        return self._session.recorder.step

    @property
    def in_fit(self) -> bool:
        return self.events.in_fit

    @property
    def phase(self) -> Phase:
        return self.events.phase

    @property
    def evaluating(self) -> bool:
        return self.events.evaluating

    @property
    def epoch(self) -> int:
        return self.events.epoch

    @property
    def fit(self) -> int:
        return self.events.fit_number

    @property
    def loss(self) -> Any:
        return self.events.loss

    @property
    def grad_scale(self) -> Any:
        return self.events.grad_scale

    @property
    def updating_optimizers(self) -> Sequence[Any]:
        return self.events.updating_optimizers

    @property
    def is_writer(self) -> bool:
        return self._session.recorder.writer is not None

    @property
    def stopping(self) -> bool:
        """Whether the fit must end before another batch. See `Events.stops_before`."""
        return bool(self.events.stops_before("batch"))

    def stop(self, reason: str | None = None, failed: bool = False) -> None:
        self.events.stop(reason, failed)

    def lead_value(self, topic: str, value: float) -> float | None:
        exchange = self.events.exchange
        return value if exchange is None else exchange.lead_value(topic, value)

    def notice(self, source: str, message: str) -> None:
        self._session.faults.notice(source, message)

    def fault(self, where: str, error: Exception) -> None:
        """Report an exception in this adapter. Training goes on, unless the bus is strict."""
        self._session.faults.report(self._source(where), error)

    def guarding(self, where: str) -> AbstractContextManager[None]:
        """Treat an exception in this block as a fault of the adapter."""
        return self._session.faults.guarding(self._source(where))

    def _source(self, where: str) -> str:
        return f"{type(self).__name__}.{where.lstrip('_')}"

    def name_run(self, name: str) -> None:
        """Give the framework's name for the run to a run that has none, and has not begun."""
        self._session.rename(name)

    def share_run(self) -> None:
        """Open the run now, for a trainer whose forked ranks will write to it."""
        self._session.share()

    def log_later(self, values: Values, finish: Callable[[dict[str, Any], int], Values]) -> None:
        recorder = self._session.recorder
        if recorder.writer is None:
            return
        arrived, copies = dict(values), {}
        for name, value in arrived.items():
            if type(value) is not float and is_tensor(value):
                copies[name] = HostCopy(value)

        def build(step: int, time: float) -> Any:
            for name, copy in copies.items():
                arrived[name] = copy.result()
            return Entry(finish(arrived, step)).records(step, time, recorder.writer)

        recorder.submit(build, [*copies.values()], from_plugin=True)

    def log_gathered(
        self, topic: str, values: Values, finish: Callable[[list[dict[str, Any]], int], Values]
    ) -> None:
        if (exchange := self.events.exchange) is None:
            return self.log_later(values, lambda own, step: finish([own], step))
        gathered = exchange.gather(topic, self.events.steps_begun, values)
        recorder = self._session.recorder

        def build(step: int, time: float) -> Any:
            return Entry(finish(gathered.result(), step)).records(step, time, recorder.writer)

        if recorder.writer is not None:
            recorder.submit(build, [gathered], from_plugin=True)

    def log_files(
        self, write: Callable[[Path], object], describe: Callable[[Path, int, float], Record]
    ) -> None:
        self._session.log_files(write, describe)


_CACHED = ("events", "_session")
