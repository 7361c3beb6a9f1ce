"""Ties an adapter and its trainer to a bus, until the run closes or another wrap replaces it."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from hookbus._session.session import Session, State, session_of

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter
    from hookbus.bus import Bus

# The trainer owns its adapter, and a bus must not keep a dropped trainer's model in memory.
_attached: weakref.WeakValueDictionary[int, Attachment] = weakref.WeakValueDictionary()
_one_line_runs: dict[Session, Callable[[], object]] = {}
"""Each with a weak reference to whatever else, besides a trainer, may still use it."""


class Attachment:
    def __init__(self, loop: Adapter) -> None:
        self.loop = loop
        self._cleanup = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A spawned rank has nothing to undo.

    def start(self) -> None:
        with ExitStack() as cleanup:
            self.loop.attach(cleanup)
            self._cleanup = cleanup.pop_all()
        session_of(self.loop.bus).attachments.add(self)
        _attached[id(self.loop.trainer)] = self

    def detach(self, error: BaseException | None) -> None:
        loop = self.loop
        session_of(loop.bus).attachments.discard(self)
        _attached.pop(id(loop.trainer), None)
        with loop.guarding("detach"), self._cleanup:
            loop.events.fit_end(error if loop.events.in_fit else None)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Come out of the trainer for a while, without ending anything."""
        self._cleanup.close()
        try:
            with self.loop.events.paused():
                yield
        finally:
            self.start()


def attach(loop: Adapter, bus: Bus, options: Mapping[str, Any]) -> None:
    if (earlier := attachment_of(loop.trainer)) is not None:
        earlier.detach(None)
    attachment = Attachment(loop)
    loop.bind(bus, options, attachment)
    attachment.start()


def attachment_of(trainer: object) -> Attachment | None:
    return _attached.get(id(trainer))


def adapter_of(trainer: object) -> Adapter | None:
    """Return the adapter that a trainer is wrapped with, if any."""
    attachment = attachment_of(trainer)
    return None if attachment is None else attachment.loop


def close_when_abandoned(bus: Bus, owner: object = None) -> None:
    """Have a later such call close this run, once its trainers and its `owner` are gone.

    Otherwise a sweep in one process would keep every trial's couriers until its end.
    """
    runs = _one_line_runs
    if any(s.state is not State.NEW and (s.attachments or held()) for s, held in runs.items()):
        gc.collect()  # A trainer and its callbacks refer to each other.
    for session in [s for s, held in runs.items() if not (s.attachments or held())]:
        del runs[session]
        if session.state is not State.NEW:
            session.close(None)
    runs[session_of(bus)] = (lambda: None) if owner is None else weakref.ref(owner)
