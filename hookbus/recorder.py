"""Journals records in the order of their calls, each as soon as its values have arrived."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from hookbus.journal import Writer
from hookbus.records import Record
from hookbus.tensors import Pending

Build = Callable[[int, float], Iterable[Record]]
"""Makes records from the step and time of the logging call."""


@dataclass
class Doubt:
    """An update that a GPU may have skipped. A fused optimizer decides that on the device."""

    overflows: list[Pending] = field(default_factory=list)
    certain: bool = False
    """Another optimizer did update on this batch."""
    complete: bool = False
    skipped: bool = False


@dataclass
class _Entry:
    waits: Sequence[Pending]
    build: Build
    step: int
    time: float
    at_current_step: bool
    doubt: Doubt | None


class Recorder:
    """Owns the step counter. `writer` is None where nothing is to be written."""

    def __init__(self, on_fault: Callable[[str, Exception], None]) -> None:
        self.writer: Writer | None = None
        self.step = 0
        self.doubt: Doubt | None = None
        """While set, records belong to this update, and are dropped if it was skipped."""
        self.lock = threading.RLock()
        self._queue: deque[_Entry | Doubt] = deque()
        self._on_fault = on_fault

    @property
    def idle(self) -> bool:
        return not self._queue

    def add(self, record: Record) -> None:
        """Journal a record now, ahead of any that are waiting."""
        with self.lock:
            if self.writer is not None:
                try:
                    self.writer.append(record)
                except OSError as error:
                    self._on_fault("the disk", error)

    def submit(self, build: Build, waits: Sequence[Pending] = (), step: int | None = None) -> None:
        with self.lock:
            at = self.step if step is None else step
            if waits or self._queue:
                self._queue.append(_Entry(waits, build, at, time.time(), step is None, self.doubt))
                self.drain()
            else:
                self._write(build, at, time.time())

    def suspect(self, doubt: Doubt) -> None:
        """Hold later records until it is known whether the current step took place."""
        with self.lock:
            self._queue.append(doubt)

    def drain(self, wait: bool = False) -> None:
        with self.lock:
            while self._queue:
                head = self._queue[0]
                if isinstance(head, Doubt):
                    if not (wait or (head.complete and all(o.ready() for o in head.overflows))):
                        return
                    self._queue.popleft()
                    self._settle(head)
                elif wait or all(value.ready() for value in head.waits):
                    self._queue.popleft()
                    if head.doubt is None or not head.doubt.skipped:
                        self._write(head.build, head.step, head.time)
                else:
                    return

    def _settle(self, doubt: Doubt) -> None:
        doubt.skipped = not doubt.certain and all(flag.result().any() for flag in doubt.overflows)
        if doubt.skipped:
            self.step -= 1
            for entry in self._queue:
                if isinstance(entry, _Entry) and entry.at_current_step:
                    entry.step -= 1

    def _write(self, build: Build, step: int, when: float) -> None:
        try:
            for record in build(step, when):
                self.add(record)
        except OSError as error:
            self._on_fault("the disk", error)
        except Exception as error:
            self._on_fault("a logged value", error)
