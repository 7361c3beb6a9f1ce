"""Names and logs the results that a framework reports outside its batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from hookbus._session.entries import Entry
from hookbus._session.metric_names import Source
from hookbus._session.session import Session
from hookbus.loop import Phase, Values
from hookbus.media import Media

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter

Naming: TypeAlias = tuple[Phase, Source, str | None]
"""The phase, source and loader that give values their canonical names."""
_MOST_HELD = 1000


class Reports:
    """What is reported during a training batch waits for that batch's step."""

    def __init__(self, loop: Adapter, session: Session) -> None:
        self._loop, self._session = loop, session
        self.held: list[Callable[[], None]] = []

    def add(
        self,
        found: Values,
        naming: Naming | None,
        step: int | None,
        hold: bool,
    ) -> None:
        """Log numbers and media. With `naming` None, they keep their names."""
        if found:
            self.held.append(lambda: self._log(found, naming, step))
            if not hold or len(self.held) > _MOST_HELD:
                self.release()

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()

    def _log(self, found: Values, naming: Naming | None, step: int | None) -> None:
        session = self._session
        if naming is None:
            session.log(found, step)
            return
        (phase, source, loader), names = naming, session.names
        canonical = {name: names.name(phase, source, name, loader) for name in found}
        session.log({canonical[name]: value for name, value in found.items()}, step)
        metrics = {name: value for name, value in found.items() if not isinstance(value, Media)}
        if metrics and step is None:
            values = {canonical[name]: value for name, value in metrics.items()}
            self._session.hooks.metrics_reported(
                loop=self._loop, values=values, metrics=metrics, loader=loader
            )

    def supplement(self, choose: Callable[[Mapping[str, float]], Values]) -> None:
        recorder = self._session.recorder

        def build(step: int, time: float) -> Any:
            return Entry(choose(recorder.logged_with(step))).records(step, time, recorder.writer)

        recorder.submit(build)
