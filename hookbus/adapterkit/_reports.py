"""Names and logs the results that a framework reports outside its batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hookbus._session.entries import Entry
from hookbus._session.metric_names import Source
from hookbus.loop import Phase, Values
from hookbus.media import Media

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter

_MOST_HELD = 1000


class Reports:
    """What is reported during a training batch waits for that batch's step."""

    def __init__(self, loop: Adapter, hook: Any) -> None:
        self._loop, self._announce = loop, hook.metrics_reported
        self.held: list[Callable[[], None]] = []

    def add(
        self,
        found: Values,
        named: tuple[Phase, Source, str | None] | None,
        step: int | None,
        hold: bool,
    ) -> None:
        """Log numbers and media. With `named` None, they keep their names."""
        if found:
            self.held.append(lambda: self._log(found, named, step))
            if not hold or len(self.held) > _MOST_HELD:
                self.release()

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()

    def _log(
        self, found: Values, named: tuple[Phase, Source, str | None] | None, step: int | None
    ) -> None:
        bus = self._loop.bus
        if named is None:
            bus.log(found, step)
            return
        (phase, source, loader), names = named, bus.session.names
        canonical = {name: names.name(phase, source, name, loader) for name in found}
        bus.log({canonical[name]: value for name, value in found.items()}, step)
        metrics = {name: value for name, value in found.items() if not isinstance(value, Media)}
        if metrics and step is None:
            values = {canonical[name]: value for name, value in metrics.items()}
            self._announce(loop=self._loop, values=values, metrics=metrics, loader=loader)

    def supplement(self, choose: Callable[[Mapping[str, float]], Values]) -> None:
        recorder = self._loop.bus.session.recorder

        def build(step: int, time: float) -> Any:
            return Entry(choose(recorder.logged_with(step))).records(step, time, recorder.writer)

        recorder.submit(build)
