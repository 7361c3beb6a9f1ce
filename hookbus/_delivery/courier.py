"""Reads a journal from its cursor and calls one sink, until the run has ended."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from hookbus import records
from hookbus._delivery.crashes import describe, keeping_crash
from hookbus._delivery.selection import Selector
from hookbus._discovery.registration import sink_manager
from hookbus._journal import lines as journal
from hookbus._journal.cursors import CursorStore, Progress
from hookbus._journal.liveness import is_live
from hookbus._text.masking import mask, secrets_in
from hookbus.errors import Rejected
from hookbus.records import Record, RunStatus

_POLL_SECONDS = 0.5
_LONGEST_BACKOFF = 10.0
_FIRST_BATCH_BYTES = 2**14
_LARGEST_BATCH_BYTES = 2**20
_SLOWEST_UPLOAD = 250_000
"""Bytes a second. A transfer that is slower than this counts as stalled."""
_NOT_SENT = (records.Header, records.Fault, records.Mark)
T = TypeVar("T")


class _Stopped(BaseException):
    pass


class Courier:
    def __init__(
        self,
        store: CursorStore,
        sink: object,
        *,
        isolated: bool,
        follow: bool = True,
        credentials: Sequence[str] = (),
    ) -> None:
        self.progress = Progress()
        self._store = store
        self._hook = sink_manager(sink).hook
        self._selector = Selector(store.address().selection)
        self._isolated = isolated
        self._follow = follow
        self._credentials = [*credentials, *secrets_in()]
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._saving = threading.Lock()
        self._batch_bytes = _FIRST_BATCH_BYTES
        self._buffered_bytes = 0
        self._status: RunStatus | None = None

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Give up at the next chance. The cursor keeps the place."""
        self._stopping.set()
        self._woken.set()

    def run(self) -> None:
        lock = filelock.FileLock(self._store.lock_path, timeout=_POLL_SECONDS)
        with keeping_crash(self._store, self._credentials), suppress(_Stopped):
            while not lock.is_locked:
                self._check_stop()
                with suppress(filelock.Timeout):
                    lock.acquire()
            try:
                self._deliver()
            finally:
                lock.release()

    def _deliver(self) -> None:
        run = self._store.run
        progress = self.progress = self._store.progress()
        if progress.closed and progress.cursor >= journal.size(run):
            return
        self._open()
        while True:
            # Asked before reading, so that nothing can be written between the two.
            live = is_live(run)
            end = journal.size(run)
            self._catch_up(end)
            if not live or not self._follow:
                break
            self._woken.wait(_POLL_SECONDS)
            self._woken.clear()
            self._check_stop()
        status = self._status or last_status(run)
        if status == "running" and not live:
            status = "killed"
        if status != "running":  # A killed run has no last record to close the windows.
            windows = dict(progress.windows)
            self._write_all(self._selector.flush(windows))
            progress.windows = windows
        self._allow(self._buffered_bytes)
        self._retry(lambda: self._hook.sink_close(status=status))
        progress.rewind_to = None
        if status != "running":
            progress.cursor, progress.closed = max(progress.cursor, end), True
        self._save()

    def _open(self) -> None:
        progress = self.progress
        if progress.rewind_to is not None:
            progress.cursor, progress.windows = progress.rewind_to, progress.rewind_windows
        progress.closed, progress.error = False, None
        header = journal.read_header(self._store.run)
        opened = threading.Event()
        with suppress(RuntimeError):  # Python 3.12.1 can start no thread at exit.
            threading.Thread(target=self._beat_while_busy, args=(opened,), daemon=True).start()
        try:
            connection = self._retry(
                lambda: self._hook.sink_open(
                    run=header, state=progress.state, isolated=self._isolated
                )
            )
        finally:
            opened.set()
        if connection is not None:
            progress.location = connection.location and mask(connection.location)
            progress.rewind_to = progress.cursor if connection.buffered else None
            progress.rewind_windows = progress.windows if connection.buffered else {}
        self._save()

    def _beat_while_busy(self, opened: threading.Event) -> None:
        # Importing a tracker can outlast a waiter's patience. It uses the CPU; a hang does not.
        used = time.process_time()
        while not opened.wait(_POLL_SECONDS) and self.progress.error is None:
            used, before = time.process_time(), used
            if used - before > 0.02:
                self.progress.beats += 1
                self._save()

    def _catch_up(self, end: int) -> None:
        for batch, cursor in self._batches(end):
            windows = dict(self.progress.windows)  # They move on with the cursor, and not before.
            size = self._write_all(self._selector.apply(batch, windows)) if batch else 0
            if self.progress.rewind_to is not None:
                self._buffered_bytes += size + cursor - self.progress.cursor
            with self._saving:
                self.progress.cursor, self.progress.windows = cursor, windows
            self.progress.allowance = 0.0
            self._save()

    def _write_all(self, batches: list[list[Record]]) -> int:
        """Return the size of their files."""
        size = sum(_bytes_of_files(record) for batch in batches for record in batch)
        self._allow(size)
        started = time.monotonic()
        for batch in batches:
            self._write(batch)
        self._resize(time.monotonic() - started)
        return size

    def _batches(self, end: int) -> Iterator[tuple[list[Record], int]]:
        """Runs of one kind, each with the cursor that follows it."""
        batch: list[Record] = []
        cursor = self.progress.cursor
        for record, after in journal.read(self._store.run, cursor):
            if isinstance(record, Record) and not isinstance(record, _NOT_SENT):
                if batch and not self._belongs(record, batch[0]):
                    yield batch, cursor
                    batch = []
                batch.append(record)
                if isinstance(record, records.Status):
                    self._status = record.status
            cursor = after
            if cursor >= end:
                break
        if cursor > self.progress.cursor:
            yield batch, cursor

    def _belongs(self, record: Record, first: Record) -> bool:
        # Anything else goes alone, so that a retry cannot repeat a neighbour's upload.
        return (
            type(record) is type(first)
            and isinstance(record, records.Scalars | records.Histogram)
            and record.id - first.id < self._batch_bytes
        )

    def _resize(self, seconds: float) -> None:
        """Large batches are cheaper, but the cursor should move every second or two."""
        if seconds < 0.5:
            self._batch_bytes = min(self._batch_bytes * 2, _LARGEST_BATCH_BYTES)
        elif seconds > 2:
            self._batch_bytes = max(self._batch_bytes // 2, 256)

    def _write(self, batch: list[Record]) -> None:
        try:
            self._retry(lambda: self._hook.sink_write(records=tuple(batch)), final=Rejected)
        except Rejected as error:
            if len(batch) > 1:
                self._write(batch[: len(batch) // 2])
                self._write(batch[len(batch) // 2 :])
                return
            reason = describe(error, self._credentials)
            self.progress.rejected += 1
            self.progress.first_rejection = self.progress.first_rejection or reason
            with suppress(OSError):
                self._store.set_aside(batch[0], reason)

    def _retry(self, call: Callable[[], T], final: Any = ()) -> T:
        import tenacity  # Here, to keep it out of the trainer's start-up.

        def attempt() -> T:
            self._check_stop()
            return call()

        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: (
                    isinstance(error, Exception | SystemExit) and not isinstance(error, final)
                )
            ),
            wait=tenacity.wait_exponential(multiplier=0.1, max=_LONGEST_BACKOFF),
            before_sleep=lambda state: self._note_failure(state.outcome),
            sleep=self._back_off,
        )(attempt)
        self.progress.error = None
        return result

    def _note_failure(self, outcome: Any) -> None:
        progress = self.progress
        progress.error, progress.allowance = describe(outcome.exception(), self._credentials), 0.0
        progress.first_error = progress.first_error or progress.error
        self._save()

    def _back_off(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def _allow(self, size: int) -> None:
        if size > _SLOWEST_UPLOAD:
            self.progress.allowance = size / _SLOWEST_UPLOAD
            self._save()

    def _check_stop(self) -> None:
        if self._stopping.is_set():
            raise _Stopped

    def _save(self) -> None:
        # On a full disk, delivery goes on from the cursor in memory.
        with self._saving, suppress(OSError):
            self._store.save_progress(self.progress)


def last_status(run: Path) -> RunStatus:
    """The status that the journal ends with. A closing status is always its last line."""
    status: RunStatus = "running"
    for record, _ in journal.read(run, max(journal.size(run) - 1024, 0)):
        if isinstance(record, Record):
            status = record.status if isinstance(record, records.Status) else "running"
    return status


def _bytes_of_files(record: Record) -> int:
    path: Path | None = getattr(record, "path", None)
    if path is None:
        return 0
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


class StallClock:
    """Tells when a delivery has gone too long without progress."""

    _LONGEST_START = 180.0

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._seen: tuple[int, int] | None = None
        self._beats = 0
        self._advanced = self._stirred = time.monotonic()

    def expired(self, progress: Progress) -> bool:
        now = time.monotonic()
        if (progress.cursor, progress.rejected) != self._seen:
            self._seen = (progress.cursor, progress.rejected)
            self._advanced = self._stirred = now
        if progress.beats != self._beats and now - self._advanced < self._LONGEST_START:
            self._beats, self._stirred = progress.beats, now
        return now - self._stirred > self._patience + progress.allowance
