"""Journals records in the order of their calls, each as soon as its values have arrived."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from hookbus._journal.lines import Writer
from hookbus._session.faults import Faults
from hookbus.records import Record, Scalars
from hookbus.torchkit._tensors import Pending

Build = Callable[[int, float], Iterable[Record]]
"""Makes records from the step and time of the logging call."""


@dataclass
class UnconfirmedStep:
    """Stands for an update that a fused optimizer may have skipped, on its device."""

    on_settled: Callable[[bool], None]
    """Is told whether the update was skipped."""
    overflows: list[Pending] = field(default_factory=list)
    certain: bool = False
    """Another optimizer did update on this batch."""
    complete: bool = False
    skipped: bool = False

    def add(self, overflow: Pending | None) -> None:
        """Take one optimizer's flag, or None for one that surely updates."""
        if overflow is None:
            self.certain = True
        else:
            self.overflows.append(overflow)

    def close(self) -> None:
        self.complete = True

    def settle(self) -> bool:
        """Return whether the step was skipped, after waiting for the flags if need be."""
        self.skipped = not self.certain and all(flag.result().any() for flag in self.overflows)
        return self.skipped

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
    unconfirmed: UnconfirmedStep | None
    source: str

    def ready(self) -> bool:
        return all(value.ready() for value in self.waits)


class Recorder:
    """Owns the step, which no other object changes. With no `writer`, it writes nothing."""

    def __init__(self, faults: Faults) -> None:
        self.writer: Writer | None = None
        self._step = 0
        self.lock = threading.RLock()
        self._unconfirmed: UnconfirmedStep | None = None
        self._line_is_open = False
        self._shared: Scalars | None = None
        self._step_lines: list[Scalars] = []
        self._queue: deque[_Entry | UnconfirmedStep] = deque()
        self._faults = faults

    @property
    def step(self) -> int:
        return self._step

    def write_to(self, writer: Writer | None) -> None:
        """Close the journal in hand, if any, and write to this one from now on."""
        with self.lock:
            earlier, self.writer = self.writer, writer
            if earlier is not None:
                earlier.close()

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
            at = self._step if step is None else step
            update = from_plugin and self._line_is_open
            source = self._faults.running or "a logged value"
            if waits or self._queue:
                now, current = time.time(), step is None
                self._queue.append(
                    _Entry(waits, build, at, now, current, update, self._unconfirmed, source)
                )
                self.drain()
            else:
                self._write(build, at, time.time(), update, source)

    def move_to(self, step: int) -> None:
        with self.lock:
            self._step = step

    def begin_step(self, unconfirmed: UnconfirmedStep | None) -> None:
        """Count a step. If it is unconfirmed, later records wait until that is settled."""
        with self.lock:
            self._step += 1
            if unconfirmed is not None:
                self._queue.append(unconfirmed)

    def cancel_step(self) -> None:
        with self.lock:
            self._step -= 1

    def depend_on(self, unconfirmed: UnconfirmedStep | None) -> None:
        """Make the records that follow belong to this update, and go if it was skipped."""
        self._unconfirmed = unconfirmed

    def open_line(self, unconfirmed: UnconfirmedStep | None) -> None:
        """Gather the scalars that plugins log into one line, which `close_line` writes."""
        self._unconfirmed, self._line_is_open = unconfirmed, True

    def close_line(self) -> None:
        with self.lock:
            self._line_is_open, self._unconfirmed = False, None
            self._write_shared()

    def logged_with(self, step: int) -> dict[str, float]:
        """Return the scalars that plugins logged as this step ended, if it is the latest."""
        lines = (line for line in self._step_lines if line.step == step)
        return {name: value for line in lines for name, value in line.values.items()}

    def drain(self, wait: bool = False) -> None:
        with self.lock:
            while self._queue and (wait or self._queue[0].ready()):
                head = self._queue.popleft()
                if isinstance(head, UnconfirmedStep):
                    self._settle(head)
                elif head.unconfirmed is None or not head.unconfirmed.skipped:
                    self._write(head.build, head.step, head.time, head.update, head.source)
            self._write_shared()

    def _settle(self, unconfirmed: UnconfirmedStep) -> None:
        if unconfirmed.settle():
            self._step -= 1
            for entry in self._queue:
                if isinstance(entry, _Entry) and entry.at_current_step:
                    entry.step -= 1
        unconfirmed.on_settled(unconfirmed.skipped)

    def _write(self, build: Build, step: int, when: float, update: bool, source: str) -> None:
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
            self._faults.report("the disk", error)
        except Exception as error:
            self._faults.report(source, error)

    def _write_shared(self) -> None:
        if self._shared is not None:
            record, self._shared = self._shared, None
            if self._step_lines and self._step_lines[0].step != record.step:
                self._step_lines.clear()
            self._step_lines.append(record)
            self._append(record)

    def _append(self, record: Record) -> None:
        if self.writer is not None:
            try:
                self.writer.append(record)
            except OSError as error:
                self._faults.report("the disk", error)
