"""The life of one run in the training process."""

import enum
import os
import secrets
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from hookbus import records
from hookbus._delivery.routes import Route
from hookbus._delivery.supervisor import Supervisor
from hookbus._discovery.registration import PluginHooks
from hookbus._journal import lines as journal
from hookbus._journal.liveness import Claim
from hookbus._session import lifetime
from hookbus._session.couriers import Couriers
from hookbus._session.entries import Entry
from hookbus._session.faults import Faults
from hookbus._session.history import History, read_history
from hookbus._session.metric_names import MetricNames
from hookbus._session.plugin_states import PluginStates
from hookbus._session.recorder import Recorder
from hookbus._text.messages import announce, logger, valid_text
from hookbus.errors import RunError
from hookbus.records import RunStatus
from hookbus.sinkkit import new_params
from hookbus.torchkit import is_lead


class State(enum.Enum):
    NEW = enum.auto()
    """Nothing is on disk yet."""
    OPEN = enum.auto()
    """The journal has begun. Delivery waits until the rank is known for sure."""
    RUNNING = enum.auto()
    SHARED = enum.auto()
    """Running, and a rank that this process launched may write to the journal too."""
    GUEST = enum.auto()
    """This is another process's run, which only a trainer that starts here may add to."""
    CLOSED = enum.auto()


class Detachable(Protocol):
    def detach(self, error: BaseException | None) -> None: ...


@dataclass(frozen=True)
class Settings:
    routes: Sequence[Route] = ()
    plugins: Sequence[object] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    patience: float = 30.0
    silent: bool = False


class Session:
    """Is made without any I/O. Only the process that owns the run delivers and closes it."""

    def __init__(
        self, header: records.Header, folder: Path, settings: Settings, state: State = State.NEW
    ) -> None:
        self.header, self.folder, self.settings, self.state = header, folder, settings, state
        self.faults = Faults(settings.strict, None if settings.silent else self._keep_fault)
        self.hooks = PluginHooks(settings.plugins, None if settings.strict else self.faults.guard)
        self.plugin_states = PluginStates(settings.plugins, self.faults)
        self.recorder = Recorder(self.faults)
        self.names = MetricNames()
        self.history = History()
        self.attachments: weakref.WeakSet[Detachable] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._claim: Claim | None = None
        self._couriers: Couriers | None = None
        self._last_fit: RunStatus = "finished"
        self._delivered = True
        lifetime.created(self)

    # Opening.

    def use(self, deliver: bool = True) -> None:
        """Open the run if this is its first use, and start its couriers if asked."""
        if self.state is State.RUNNING:
            return
        with self._lock:
            self.check_open()
            if self.state is State.NEW:
                self._open()
            if self.state is State.OPEN and deliver:
                self._start(supervised=True)
            elif self.state is State.SHARED:
                self._catch_up()

    def check_open(self) -> None:
        if self.state is State.CLOSED:
            run_id = self.header.run_id
            raise RunError(f"This run is closed. To add to it, use Bus(resume={run_id!r}).")

    def rename(self, name: str) -> None:
        """Name a run that has no name of its own, while no sink has seen it."""
        unseen = self.state in (State.NEW, State.OPEN) and not self.history.is_resumed
        if unseen and self.header.name == self.folder.name and not self._is_anothers():
            header = msgspec.structs.replace(self.header, name=valid_text(name))
            with self.recorder.lock:
                if self.recorder.writer is not None:
                    self.recorder.writer.replace_header(header)
                self.header = header

    def _is_anothers(self) -> bool:
        """Say whether the folder holds a journal that this session is not writing."""
        return self.recorder.writer is None and os.path.exists(self.folder / journal.JOURNAL)

    def _open(self) -> None:
        self.state = State.OPEN
        lifetime.opened(self)
        if is_lead():
            try:
                self._begin_journal()
            except OSError as error:
                if self.faults.strict:
                    raise
                self._move_to_temporary_folder(error)
        elif self._is_anothers():
            self._recall()  # So that this rank resumes at the same step.
        self.log_tags(self.settings.tags)
        self.log_params(self.settings.params)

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
        self.recorder.write_to(writer)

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
        self.history, step = read_history(self.folder)
        self.recorder.move_to(step)

    def _start(self, supervised: bool) -> None:
        """Start the couriers. This runs on the user's thread, where a tracker's own run shows."""
        self.state = State.RUNNING
        if self._claim is None or self.recorder.writer is None:
            return
        if not is_lead():
            # Params were logged before this process knew its rank.
            self._release()
            if not self.history.is_resumed:
                shutil.rmtree(self.folder, ignore_errors=True)
            return
        announce(f"logging run {self.header.name} to {self.folder}")
        supervisor = Supervisor(self.folder, self.settings.patience, self.faults.strict)
        self._couriers = Couriers(supervisor, self.faults)
        self._couriers.start(self.settings.routes, self.flush)
        if supervised:
            self._couriers.keep_watch(self._claim, self.recorder)

    # Other processes.

    def share(self) -> None:
        """Open the run, so that ranks that this process launches can write to it."""
        self.use()
        if self.state is State.RUNNING:
            self.state = State.SHARED

    def _catch_up(self) -> None:
        if self.recorder.writer is not None and self.recorder.writer.notice_growth():
            self._recall()

    def forked(self) -> None:
        """Forget the parent's locks, file and couriers, without touching them."""
        step, self.recorder = self.recorder.step, Recorder(self.faults)
        self.recorder.move_to(step)
        self._lock, self._claim, self._couriers = threading.RLock(), None, None
        if self.state is not State.CLOSED:
            self.state = State.GUEST

    def enter_training(self) -> None:
        """Do as `use` does, for a trainer. In a child process, this is what allows writing."""
        if self.state is State.GUEST and self.recorder.writer is None:
            if not self._is_anothers():
                # The parent never used the bus, so this process has a run of its own.
                named = self.header.name, self.header.project
                self.header, self.folder = new_run(self.folder.parent, *named)
                self.state, self.history = State.NEW, History()
            elif is_lead():
                self._join()
        self.use()

    def _join(self) -> None:
        try:
            self._recall()
            self.recorder.write_to(journal.Writer(self.folder))
        except OSError as error:
            self.faults.report("the disk", error)

    # Logging.

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        entry = Entry(values)
        self.use()
        recorder = self.recorder
        recorder.submit(lambda s, t: entry.records(s, t, recorder.writer), entry.waits, step)

    def log_params(self, values: Mapping[str, Any]) -> None:
        with self.recorder.lock:
            if fresh := new_params(self.history.params, values):
                self.history.add_params(fresh)
                self.recorder.add(records.Params(fresh, step=self.recorder.step, time=time.time()))

    def log_tags(self, values: Mapping[str, str]) -> None:
        if values:
            self.recorder.add(records.Tags(dict(values), step=self.recorder.step, time=time.time()))

    def log_files(
        self,
        write: Callable[[Path], object],
        describe: Callable[[Path, int, float], records.Record],
    ) -> None:
        """Have `write` fill a new folder of the run, then journal the record that describes it."""
        self.use()
        if (writer := self.recorder.writer) is None:
            return
        relative = writer.new_file()
        try:
            (self.folder / relative).mkdir()
            write(self.folder / relative)
        except BaseException as error:
            shutil.rmtree(self.folder / relative, ignore_errors=True)
            if not isinstance(error, OSError):
                raise
            self.faults.report("copying files into the run", error)
        else:
            self.recorder.submit(lambda step, when: [describe(relative, step, when)])

    def _keep_fault(self, source: str, message: str) -> None:
        self.recorder.add(records.Fault(source, message, step=self.recorder.step, time=time.time()))

    # Closing.

    def fit_ended(self, error: BaseException | None) -> None:
        self._last_fit = lifetime.fit_status(error)

    def flush(self) -> bool:
        if self.state is State.CLOSED:
            return self._delivered
        self.recorder.drain(wait=True)
        return self._couriers is None or self._couriers.flush()

    def close(self, error: BaseException | None, status: RunStatus | None = None) -> bool:
        """End the run, by default with the status of its last fit, and wait for delivery."""
        with self._lock:
            if self.state in (State.CLOSED, State.GUEST):
                return self._delivered
            self.use(deliver=False)
            if self.state is State.OPEN:
                self._start(supervised=False)  # Python 3.12.1 can start no thread at exit.
            lifetime.closed(self)
            try:
                for attachment in list(self.attachments):
                    attachment.detach(error)
            finally:
                self._end(status or lifetime.run_status(error, self._last_fit))
            return self._delivered

    def _end(self, status: RunStatus) -> None:
        self.state = State.CLOSED
        if self._couriers is not None:
            self._couriers.stop_watching()
        try:
            self.recorder.drain(wait=True)
            self.recorder.add(records.Status(status, step=self.recorder.step, time=time.time()))
        finally:
            if self.recorder.writer is not None and (lost := self.recorder.writer.unwritten):
                logger.warning(f"{lost:,} records could not be written to {self.folder}.")
            self._release()
        if self._couriers is not None:
            name, run_id = self.header.name, self.header.run_id
            outcome = f"run {name} {status}. See it with: hookbus show {run_id}"
            self._delivered = self._couriers.finish(outcome)

    def _release(self) -> None:
        with self.recorder.lock:
            self.recorder.write_to(None)
            if self._claim is not None:
                self._claim.release()
            self._claim = None


def session_of(bus: Any) -> Session:
    """Return the session behind a `Bus`, which shows users only its documented members."""
    session: Session = bus._session  # noqa: SLF001
    return session


def new_run(root: Path, name: str | None, project: str | None) -> tuple[records.Header, Path]:
    run_id, now = secrets.token_hex(6), time.time()  # `secrets` leaves the seeded RNGs alone.
    folder = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{run_id}"
    header = records.Header(journal.FORMAT, run_id, name or folder, project, step=0, time=now)
    return header, root / folder
