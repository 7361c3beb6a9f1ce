"""Logs for a framework's logger object before it has met a trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hookbus._session.session import session_of
from hookbus.adapterkit._values import Sorter
from hookbus.loop import Values

if TYPE_CHECKING:
    from hookbus.bus import Bus


class Reporter:
    """Logs to a bus without ever raising, and reports faults under the name `source`."""

    def __init__(self, bus: Bus, source: str) -> None:
        self.bus, self._source = bus, source

    def log(self, values: Values, step: int | None = None) -> None:
        """Log whatever can be a metric or media, under its own name, and report the rest."""
        with session_of(self.bus).faults.guarding(f"{self._source}.log"):
            self.bus.log(Sorter(tuple, self.notice, media=True).sort(values), step)

    def notice(self, message: str) -> None:
        session_of(self.bus).faults.notice(self._source, message)

    def fault(self, where: str, error: Exception) -> None:
        session_of(self.bus).faults.report(f"{self._source}.{where}", error)
