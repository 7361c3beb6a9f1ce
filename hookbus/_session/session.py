"""The life of one run in the training process: its folder, writer, couriers and faults."""

import os
import secrets
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hookbus import records
from hookbus._delivery.routes import Route, ledger_for
from hookbus._delivery.supervisor import Fleet
from hookbus._journal import lines as journal
from hookbus._journal.liveness import Claim
from hookbus._session.faults import Faults
from hookbus._session.history import History, read_history
from hookbus._session.metric_names import MetricNames
from hookbus._session.recorder import Recorder
from hookbus._text.messages import announce, logger
from hookbus.records import RunStatus
from hookbus.sinkkit._names import unclaimed, valid_text
from hookbus.torchkit import _ranks as distributed

_SUPERVISE_EVERY = 0.5


class Session:
    """Made without any I/O. Only the process that owns the run delivers and closes it."""

    def __init__(
        self,
        header: records.Header,
        folder: Path,
        routes: Sequence[Route] = (),
        *,
        strict: bool = False,
        patience: float = 30.0,
        silent: bool = False,
    ) -> None:
        self.header = header
        self.folder = folder
        self.strict = strict
        self.faults = Faults(strict, None if silent else self._keep_fault)
        self.recorder = Recorder(self.faults)
        self.names = MetricNames()
        self.history = History()
        self.opened = False
        self.started = False
        self.closed = False
        self.guest = False
        """This is another process's run, which only a trainer started here may add to."""
        self.lent = False
        """A guest may have written since this process last did."""
        self._routes = routes
        self._patience = patience
        self._claim: Claim | None = None
        self._fleet: Fleet | None = None
        self._closing = threading.Event()
        self._supervisor: threading.Thread | None = None
        self._resumed = False

    def open(self) -> None:
        """Begin the journal. Delivery waits for `start`, when the rank is known for sure."""
        self.opened = True
        if self.guest or not distributed.is_lead():
            return
        self._resumed = os.path.exists(self.folder / journal.JOURNAL)
        try:
            self._begin_journal()
        except OSError as error:
            if self.strict:
                raise
            self._move_to_temporary_folder(error)

    def _begin_journal(self) -> None:
        if not self.folder.parent.is_dir():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            (self.folder.parent / ".gitignore").write_text("*\n")
        self.folder.mkdir(exist_ok=True)
        self._claim = Claim(self.folder)
        writer = journal.Writer(self.folder)
        if writer.size:
            self._recall()
        else:
            writer.append(self.header)
        writer.append(records.Status("running", step=self.recorder.step, time=time.time()))
        self.recorder.writer = writer

    def _move_to_temporary_folder(self, cause: OSError) -> None:
        wanted = self.folder
        self._release()
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="hookbus-"), wanted.name)
            self._begin_journal()
            outcome = f"The run is kept in {self.folder} instead"
        except OSError:
            outcome = "Nothing is being logged"
        self.faults.report("the disk", OSError(f"cannot write {wanted} ({cause}). {outcome}"))

    def _recall(self) -> None:
        self.history = read_history(self.folder)
        self.recorder.move_to(self.history.step)

    def start(self, supervised: bool = True) -> None:
        """Start the couriers. Call this on the user's thread, where a tracker's own run shows."""
        self.started = True
        if self.recorder.writer is None or self.guest:
            return
        if not distributed.is_lead():
            # Params were logged before this process knew its rank.
            self._release()
            if not self._resumed:
                shutil.rmtree(self.folder, ignore_errors=True)
            return
        announce(f"logging run {self.header.name} to {self.folder}")
        self._fleet = Fleet(self.folder, patience=self._patience, strict=self.strict)
        copies: Counter[str] = Counter()
        for route in self._routes:
            try:
                self._dispatch(self._fleet, route, copies)
            except Exception as error:
                self.faults.report(f"the sink {route.name}", error)
        if supervised:
            self._supervisor = threading.Thread(target=self._supervise, name="hookbus", daemon=True)
            self._supervisor.start()

    def _dispatch(self, fleet: Fleet, route: Route, copies: Counter[str]) -> None:
        address = route.locate(self.flush)
        first = ledger_for(self.folder, address)
        if copies[first.key] and address.named:
            return  # One destination, named twice, still gets each record once.
        ledger = ledger_for(self.folder, address, copies[first.key])
        copies[first.key] += 1
        ledger.save_address(address)
        if route.in_process:
            fleet.add_thread(ledger, route, isolated=False, follow=True)
        else:
            fleet.add_process(ledger, route)

    def _supervise(self) -> None:
        while not self._closing.wait(_SUPERVISE_EVERY):
            with suppress(Exception):  # Strict mode raises on the user's thread, not here.
                assert self._claim is not None and self._fleet is not None
                self._claim.beat()
                if not self.strict:
                    self.recorder.drain()
                self._fleet.supervise()

    def join_as_guest(self) -> None:
        """Write to the run of the process that launched this rank."""
        if self.recorder.writer is None and distributed.is_lead():
            try:
                self._recall()
                self.recorder.writer = journal.Writer(self.folder)
            except OSError as error:
                self.faults.report("the disk", error)

    def become_guest(self) -> None:
        """Forget the parent's locks, file and couriers, without touching them."""
        step, self.recorder = self.recorder.step, Recorder(self.faults)
        self.recorder.move_to(step)
        self.guest = True
        self._claim = self._fleet = self._supervisor = None

    def catch_up(self) -> None:
        writer = self.recorder.writer
        if writer is not None and (size := journal.size(self.folder)) != writer.size:
            writer.size = size
            self._recall()

    def log_params(self, values: Mapping[str, Any]) -> None:
        with self.recorder.lock:
            if fresh := unclaimed(self.history.params, values):
                self.history.params.update(fresh)
                self.recorder.add(records.Params(fresh, step=self.recorder.step, time=time.time()))

    def rename(self, name: str) -> None:
        """Name a run that has no name of its own, while no sink has seen it."""
        if self.started or self.guest or self._resumed or self.header.name != self.folder.name:
            return
        header = msgspec.structs.replace(self.header, name=valid_text(name))
        with self.recorder.lock:
            if self.recorder.writer is not None:
                self.recorder.writer.replace_header(header)
            self.header = header

    def _keep_fault(self, source: str, message: str) -> None:
        self.recorder.add(records.Fault(source, message, step=self.recorder.step, time=time.time()))

    def flush(self) -> bool:
        if self.closed:
            return True
        self.recorder.drain(wait=True)
        return self._fleet is None or self._fleet.flush()

    def close(self, status: RunStatus) -> bool:
        self.closed = True
        self._closing.set()
        if self._supervisor is not None:
            self._supervisor.join()
        try:
            self.recorder.drain(wait=True)
            if not self.guest:
                self.recorder.add(records.Status(status, step=self.recorder.step, time=time.time()))
        finally:
            if self.recorder.writer is not None and (lost := self.recorder.writer.unwritten):
                logger.warning(f"{lost:,} records could not be written to {self.folder}.")
            self._release()
        if self._fleet is None:
            return True
        delivered = self._fleet.finish()
        announce(f"run {self.header.name} {status}. See it with: hookbus show {self.header.run_id}")
        self._fleet.announce_locations()
        return delivered

    def _release(self) -> None:
        with self.recorder.lock:
            if self.recorder.writer is not None:
                self.recorder.writer.close()
            if self._claim is not None:
                self._claim.release()
            self.recorder.writer = self._claim = None


def new_run(root: Path, name: str | None, project: str | None) -> tuple[records.Header, Path]:
    run_id, now = secrets.token_hex(6), time.time()  # `secrets` leaves the seeded RNGs alone.
    folder = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{run_id}"
    header = records.Header(journal.FORMAT, run_id, name or folder, project, step=0, time=now)
    return header, root / folder
