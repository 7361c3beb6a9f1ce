"""Makes a sink's writes come twice, as they do when a reply is lost or a courier dies."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from hookbus._discovery import entry_points
from hookbus._discovery.registration import sink_manager
from hookbus.hookspecs import Connection, Destination, hookimpl
from hookbus.records import Header, Record, RunStatus


class LosesReplies:
    """Wraps a sink, given by name or as an object, and fails each write once after it is done."""

    def __init__(self, sink: Any, options: dict[str, Any] | None = None) -> None:
        inner = entry_points.build("sink", sink, options or {}) if isinstance(sink, str) else sink
        self._hook, self._options = sink_manager(inner).hook, options or {}
        self._failed: set[int] = set()

    @hookimpl
    def sink_locate(self, flush: Callable[[], object]) -> Destination:
        found = self._hook.sink_locate(flush=flush) or Destination()
        return Destination({"options": {**self._options, **found.options}}, found.in_process)

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any], isolated: bool) -> Connection | None:
        connection: Connection | None = self._hook.sink_open(
            run=run, state=state, isolated=isolated
        )
        self._state, self._buffered = state, connection is not None and connection.buffered
        return connection

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        saved = copy.deepcopy(self._state)
        is_new = records[0].id not in self._failed
        # A buffering sink starts afresh after a crash, so there only a failed write comes again.
        if not (is_new and self._buffered):
            self._hook.sink_write(records=records)
        if is_new:
            self._failed.add(records[0].id)
            self._state.clear()
            self._state.update(saved)
            raise ConnectionError("The reply was lost.")

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        self._hook.sink_close(status=status)
