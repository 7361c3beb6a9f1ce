"""Journals records in the order of their calls, each as soon as its values have arrived."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from hookbus.journal import Writer
from hookbus.records import Record, Scalars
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

    def ready(self) -> bool:
        return self.complete and all(flag.ready() for flag in self.overflows)


@dataclass
class _Entry:
    waits: Sequence[Pending]
    build: Build
    step: int
    time: float
    at_current_step: bool
    update: bool
    doubt: Doubt | None

    def ready(self) -> bool:
        return all(value.ready() for value in self.waits)


class Recorder:
    """Owns the step counter. `writer` is None where nothing is to be written."""

    def __init__(self, on_fault: Callable[[str, Exception], None]) -> None:
        self.writer: Writer | None = None
        self.step = 0
        self.doubt: Doubt | None = None
        """While set, records belong to this update, and are dropped if it was skipped."""
        self.in_step_end = False
        """While set, the scalars of plugins make one line, which `end_step` writes."""
        self.lock = threading.RLock()
        self._shared: Scalars | None = None
        self._queue: deque[_Entry | Doubt] = deque()
        self._on_fault = on_fault

    @property
    def idle(self) -> bool:
        return not self._queue

    def add(self, record: Record) -> None:
        """Journal a record now, ahead of any that are waiting."""
        with self.lock:
            self._write_shared()
            self._append(record)

    def submit(
        self,
        build: Build,
        waits: Sequence[Pending] = (),
        step: int | None = None,
        from_plugin: bool = False,
    ) -> None:
        with self.lock:
            at = self.step if step is None else step
            update = from_plugin and self.in_step_end
            if waits or self._queue:
                entry = _Entry(waits, build, at, time.time(), step is None, update, self.doubt)
                self._queue.append(entry)
                self.drain()
            else:
                self._write(build, at, time.time(), update)

    def end_step(self) -> None:
        with self.lock:
            self.in_step_end, self.doubt = False, None
            self._write_shared()

    def suspect(self, doubt: Doubt) -> None:
        """Hold later records until it is known whether the current step took place."""
        with self.lock:
            self._queue.append(doubt)

    def drain(self, wait: bool = False) -> None:
        with self.lock:
            while self._queue and (wait or self._queue[0].ready()):
                head = self._queue.popleft()
                if isinstance(head, Doubt):
                    self._settle(head)
                elif head.doubt is None or not head.doubt.skipped:
                    self._write(head.build, head.step, head.time, head.update)
            self._write_shared()

    def _settle(self, doubt: Doubt) -> None:
        doubt.skipped = not doubt.certain and all(flag.result().any() for flag in doubt.overflows)
        if doubt.skipped:
            self.step -= 1
            for entry in self._queue:
                if isinstance(entry, _Entry) and entry.at_current_step:
                    entry.step -= 1

    def _write(self, build: Build, step: int, when: float, update: bool) -> None:
        try:
            for record in build(step, when):
                line = self._shared
                if not update or type(record) is not Scalars:
                    self.add(record)
                elif line and line.step == step and line.values.keys().isdisjoint(record.values):
                    line.values.update(record.values)
                else:
                    self._write_shared()
                    self._shared = Scalars(record.values, True, step=step, time=when)
        except OSError as error:
            self._on_fault("the disk", error)
        except Exception as error:
            self._on_fault("a logged value", error)

    def _write_shared(self) -> None:
        if self._shared is not None:
            record, self._shared = self._shared, None
            self._append(record)

    def _append(self, record: Record) -> None:
        if self.writer is not None:
            try:
                self.writer.append(record)
            except OSError as error:
                self._on_fault("the disk", error)
