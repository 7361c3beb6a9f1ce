"""The object that users hold: one run, its sinks and its plugins."""

from __future__ import annotations

import multiprocessing.context
import os
import pickle
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from hookbus import records
from hookbus._delivery.routes import Route, stored_route
from hookbus._discovery import entry_points as discovery
from hookbus._discovery.registration import plugin_manager
from hookbus._journal import lines as journal
from hookbus._journal.cursors import ledgers
from hookbus._journal.runs import find_run, runs_root
from hookbus._session import entries, lifetime
from hookbus._session.session import Session, new_run
from hookbus._text.params import flatten
from hookbus.adapterkit._adapter import Adapter, attached_to
from hookbus.errors import RunError, expect, expect_text
from hookbus.plugins.metrics import Metrics
from hookbus.plugins.schedule import Schedule
from hookbus.records import RunStatus
from hookbus.sinkkit._names import valid_text

Trainer = TypeVar("Trainer")


class Bus:
    """One run. It opens on first use, and closes on `with` exit, `close()` or process exit.

    Args:
        sinks: Names, `hookbus.sink(name, **options)` values, or live objects.
        plugins: Names or objects. They run in this order, after metrics and schedule logging.
        project: The tracker's project or experiment. None leaves the choice to the tracker.
        name: The run's name.
        tags: Labels, or a dict of names and values.
        config: Logged as `log_params` does.
        resume: The path, id prefix or name of a run to continue, or "latest".
        schedule: False turns schedule logging off.
        strict: Raise the faults of sinks and plugins, where the default reports them.
        close_timeout: Seconds without progress after which `flush` and `close` stop waiting.
    """

    def __init__(
        self,
        sinks: Sequence[object] | None = None,
        plugins: Sequence[object] = (),
        *,
        project: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | Mapping[str, Any] = (),
        config: object = None,
        resume: str | os.PathLike[str] | None = None,
        schedule: bool = True,
        strict: bool = False,
        close_timeout: float = 30.0,
    ) -> None:
        expect_text(project=project, name=name)
        valid = isinstance(close_timeout, int | float) and close_timeout > 0
        expect("close_timeout", close_timeout, valid, "a positive number of seconds")
        routes = [Route(wanted) for wanted in _with_environment("sinks", sinks or ())]
        if resume is None:
            header, folder = new_run(
                runs_root(), name and valid_text(name), project and valid_text(project)
            )
        else:
            folder = find_run(resume)
            header = journal.read_header(folder)
            if sinks is None:
                addresses = [ledger.address() for ledger in ledgers(folder)]
                routes += [stored_route(address, {}) for address in addresses if address.named]
        chosen = [
            discovery.build("plugin", plugin, {}) if isinstance(plugin, str) else plugin
            for plugin in _with_environment("plugins", plugins)
        ]
        session = Session(header, folder, routes, strict=strict, patience=close_timeout)
        self._assemble(session, [Metrics(), *([Schedule()] if schedule else []), *chosen])
        self._tags = entries.checked_tags(tags)
        self._config = {} if config is None else flatten(config)

    def _assemble(self, session: Session, plugins: list[object]) -> None:
        self.session = session
        self.hook = plugin_manager(plugins, session.faults).hook
        self.loops: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self.last_fit: RunStatus = "finished"
        self._plugins = plugins
        self._tags, self._config = {}, {}
        self._lock = threading.RLock()
        self._delivered = True
        lifetime.created(self)

    @classmethod
    def silent(cls, plugins: Sequence[object] = ()) -> Self:
        """A bus that calls these plugins, raises their errors and writes nothing."""
        bus = cls.__new__(cls)
        session = Session(*new_run(Path(), None, None), strict=True, silent=True)
        session.opened = session.started = True
        bus._assemble(session, list(plugins))
        return bus

    @property
    def path(self) -> Path:
        """The run's folder."""
        return (self.session if self.closed else self.use(start=False)).folder

    @property
    def id(self) -> str:
        return self.session.header.run_id

    @property
    def step(self) -> int:
        """Optimizer updates so far."""
        return (self.session if self.closed else self.use(start=False)).recorder.step

    @property
    def closed(self) -> bool:
        return self.session.closed

    def wrap(self, trainer: Trainer, **options: Any) -> Trainer:
        """Log this trainer's fits, and return it. A second wrap replaces the first."""
        self._check_open()
        cls = discovery.adapter_for(trainer)
        discovery.check_options(f"wrapping a {type(trainer).__name__}", cls, options, trainer)
        loop: Adapter = cls(trainer, **options)
        if (earlier := attached_to(trainer)) is not None:
            earlier.disconnect()
        loop.connect(self, options)
        return trainer

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers and media, at the current step unless one is given."""
        entry = entries.Entry(values)
        at = None if step is None else entries.checked_step(step)
        recorder = self.use().recorder
        recorder.submit(lambda s, t: entry.records(s, t, recorder.writer), entry.waits, at)

    def log_params(self, params: object) -> None:
        """Log a dict, dataclass, argparse namespace, OmegaConf config or pydantic model."""
        flat = flatten(params)
        self.use(start=False).log_params(flat)

    def log_tags(self, tags: Sequence[str] | Mapping[str, Any]) -> None:
        if values := entries.checked_tags(tags):
            recorder = self.use(start=False).recorder
            recorder.add(records.Tags(values, step=recorder.step, time=time.time()))

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        type: str = "file",
        aliases: Sequence[str] = (),
    ) -> None:
        """Log a file or a folder, as it is at this moment."""
        source = Path(os.path.abspath(path))
        if not (source.is_file() or source.is_dir()):
            raise FileNotFoundError(f"log_artifact needs a file or a folder, and {source} is none.")
        expect_text(name=name, type=type)
        labels = entries.checked_labels("aliases", aliases)
        name, type = valid_text(name or source.name), valid_text(type)
        self.log_files(
            lambda writer: entries.copy_into_run(source, writer),
            lambda copy, s, t: records.Artifact(name, copy, type, labels, step=s, time=t),
        )

    def log_files(
        self,
        write: Callable[[journal.Writer], Path],
        describe: Callable[[Path, int, float], records.Record],
    ) -> None:
        """Write files into the run now, then journal the record that describes them."""
        session = self.use()
        if (writer := session.recorder.writer) is not None:
            try:
                path = write(writer)
            except (OSError, shutil.Error) as error:
                session.faults.report("copying files into the run", error)
            else:
                session.recorder.submit(lambda step, when: [describe(path, step, when)])

    def flush(self) -> bool:
        """Wait until every sink has everything. False if one made no progress for too long."""
        return self._delivered if self.closed else self.use().flush()

    def close(self, status: RunStatus | None = None) -> bool:
        """End the run and wait for delivery. The default status is that of the last fit."""
        valid = status in (None, "finished", "failed", "killed")
        expect("status", status, valid, '"finished", "failed" or "killed"')
        return self._close(None, status)

    def close_after(self, error: BaseException | None) -> None:
        self._close(error, None)

    def _close(self, error: BaseException | None, status: RunStatus | None) -> bool:
        with self._lock:
            if self.closed or self.session.guest:
                return self._delivered
            if not self.use(start=False).started:
                self.session.start(supervised=False)  # Python 3.12.1 can start no thread at exit.
            lifetime.closed(self)
            try:
                for loop in list(self.loops):
                    loop.disconnect(error)
            finally:
                self._delivered = self.session.close(
                    status or lifetime.run_status(error, self.last_fit)
                )
            return self._delivered

    def use(self, start: bool = True) -> Session:
        """The session, opened if this is its first use."""
        session = self.session
        if not session.started or session.closed or session.lent:
            with self._lock:
                self._check_open()
                if not session.opened:
                    self._open()
                if start and not session.started:
                    session.start()
                if session.lent and not session.guest:
                    session.catch_up()
        return session

    def _open(self) -> None:
        session = self.session
        session.open()
        if not session.guest:
            lifetime.opened(self)
        if self._tags:
            tags = records.Tags(self._tags, step=session.recorder.step, time=time.time())
            session.recorder.add(tags)
        session.log_params(self._config)

    def _check_open(self) -> None:
        if self.closed:
            raise RunError(f"This run is closed. To add to it, use Bus(resume={self.id!r}).")

    def lend(self) -> None:
        """Open the run, so that ranks launched from this process can write to it."""
        self.use().lent = True

    def enter_training(self) -> Session:
        """As `use`, for a trainer. In a child process, this is what allows writing."""
        session = self.session
        if session.guest and os.path.exists(session.folder / journal.JOURNAL):
            session.join_as_guest()
        elif session.guest:
            # The parent never used the bus, so this process has a run of its own.
            header = session.header
            session.header, session.folder = new_run(
                session.folder.parent, header.name, header.project
            )
            session.guest = session.opened = session.started = False
        return self.use()

    def forked(self) -> None:
        self._lock = threading.RLock()
        self.session.become_guest()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close_after(error)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed or multiprocessing.context.get_spawning_popen() is None:
            return Bus.silent, ()  # A saved model must not reach back into the run.
        import cloudpickle

        self.lend()
        session = self.session
        plugins = cloudpickle.dumps(self._plugins)
        return _guest, (session.header, session.folder, session.strict, plugins)

    def __repr__(self) -> str:
        return f"<hookbus.Bus {self.session.header.name!r} at {self.session.folder}>"


def _guest(header: records.Header, folder: Path, strict: bool, plugins: bytes) -> Bus:
    bus, session = Bus.__new__(Bus), Session(header, folder, strict=strict)
    session.guest = session.opened = session.started = True
    bus._assemble(session, pickle.loads(plugins))
    return bus


def _with_environment(option: str, given: Sequence[object]) -> list[object]:
    """What was given, and whatever else `HOOKBUS_SINKS` or `HOOKBUS_PLUGINS` names."""
    listed = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    expect(option, given, listed, f'a list, such as {option}=["name"]')
    kind: discovery.Kind = "sink" if option == "sinks" else "plugin"
    named = {item if isinstance(item, str) else getattr(item, "name", None) for item in given}
    classes = {type(item) for item in given}
    extra = dict.fromkeys(discovery.names_in_environment(f"HOOKBUS_{option.upper()}"))
    return [
        *given,
        *(n for n in extra if n not in named and discovery.load(kind, n) not in classes),
    ]
