"""The object that users hold, and the one-line form in which a trainer carries its own."""

from __future__ import annotations

import inspect
import multiprocessing.context
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from hookbus import records
from hookbus._delivery.routes import Route, stored_route
from hookbus._discovery import entry_points
from hookbus._journal.cursors import cursor_stores
from hookbus._journal.finding import find_run, runs_root
from hookbus._journal.lines import read_header
from hookbus._session import entries
from hookbus._session.session import Session, Settings, State, new_run
from hookbus._text.messages import valid_text
from hookbus._text.params import flatten
from hookbus.adapterkit import Adapter, adapter_of, close_when_abandoned
from hookbus.adapterkit._attachment import attach
from hookbus.errors import SetupError, check_options, expect, expect_text
from hookbus.plugins.metrics import Metrics
from hookbus.plugins.schedule import Schedule
from hookbus.records import RunStatus

Trainer = TypeVar("Trainer")


class Bus:
    """Logs one run. It opens on first use, and closes on `with` exit, `close()` or process exit.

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
        routes = [Route(wanted) for wanted in entry_points.with_environment("sink", sinks or ())]
        if resume is None:
            header, folder = new_run(
                runs_root(), name and valid_text(name), project and valid_text(project)
            )
        else:
            folder = find_run(resume)
            header = read_header(folder)
            if sinks is None:
                addresses = [store.address() for store in cursor_stores(folder)]
                routes += [stored_route(address, {}) for address in addresses if address.named]
        chosen = [
            entry_points.build("plugin", plugin, {}) if isinstance(plugin, str) else plugin
            for plugin in entry_points.with_environment("plugin", plugins)
        ]
        settings = Settings(
            routes,
            [Metrics(), *([Schedule()] if schedule else []), *chosen],
            entries.checked_tags(tags),
            {} if config is None else flatten(config),
            strict,
            close_timeout,
        )
        self._session = Session(header, folder, settings)

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._opened().folder

    @property
    def id(self) -> str:
        return self._session.header.run_id

    @property
    def step(self) -> int:
        """Optimizer updates so far."""
        return self._opened().recorder.step

    @property
    def closed(self) -> bool:
        return self._session.state is State.CLOSED

    def _opened(self) -> Session:
        if not self.closed:
            self._session.use(deliver=False)
        return self._session

    def wrap(
        self, trainer: Trainer, *, adapter: type[Adapter] | str | None = None, **options: Any
    ) -> Trainer:
        """Log this trainer's fits, and return it. A second wrap replaces the first.

        `adapter` is a class or a `module:Class` to use in place of the installed ones.
        """
        self._session.check_open()
        cls = adapter_class(trainer, adapter)
        check_options(f"wrapping a {type(trainer).__name__}", cls, options, trainer)
        attach(cls(trainer, **options), self, options)
        return trainer

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers and media, at the current step unless one is given."""
        self._session.log(values, None if step is None else entries.checked_step(step))

    def log_params(self, params: object) -> None:
        """Log a dict, dataclass, argparse namespace, OmegaConf config or pydantic model."""
        flat = flatten(params)
        self._session.use(deliver=False)
        self._session.log_params(flat)

    def log_tags(self, tags: Sequence[str] | Mapping[str, Any]) -> None:
        """Log labels, or a dict of names and values."""
        if values := entries.checked_tags(tags):
            self._session.use(deliver=False)
            self._session.log_tags(values)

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
        labels, own = entries.checked_labels("aliases", aliases), valid_text(source.name)
        name, type = valid_text(name or own), valid_text(type)
        self._session.log_files(
            lambda folder: entries.copy_into_run(source, folder / own, self._session.folder),
            lambda folder, s, t: records.Artifact(name, folder / own, type, labels, step=s, time=t),
        )

    def flush(self) -> bool:
        """Wait until every sink has everything. False if one made no progress for too long."""
        if not self.closed:
            self._session.use()
        return self._session.flush()

    def close(self, status: RunStatus | None = None) -> bool:
        """End the run and wait for delivery. The default status is that of the last fit."""
        valid = status in (None, "finished", "failed", "killed")
        expect("status", status, valid, '"finished", "failed" or "killed"')
        return self._session.close(None, status)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._session.close(error)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed or multiprocessing.context.get_spawning_popen() is None:
            return silent_bus, ()  # A saved model must not reach back into the run.
        import cloudpickle

        session = self._session
        session.share()
        plugins = cloudpickle.dumps(session.settings.plugins)
        return _guest_bus, (session.header, session.folder, session.settings.strict, plugins)

    def __repr__(self) -> str:
        return f"<hookbus.Bus {self._session.header.name!r} at {self._session.folder}>"


def _bus_around(session: Session) -> Bus:
    bus = Bus.__new__(Bus)
    vars(bus)["_session"] = session
    return bus


def silent_bus(plugins: Sequence[object] = ()) -> Bus:
    """Return a bus that calls these plugins, raises their errors and writes nothing."""
    settings = Settings(plugins=plugins, strict=True, silent=True)
    return _bus_around(Session(*new_run(Path(), None, None), settings, State.RUNNING))


def _guest_bus(header: records.Header, folder: Path, strict: bool, plugins: bytes) -> Bus:
    settings = Settings(plugins=pickle.loads(plugins), strict=strict)
    return _bus_around(Session(header, folder, settings, State.GUEST))


def adapter_class(trainer: object, chosen: type[Adapter] | str | None) -> type[Adapter]:
    """Return the `chosen` adapter class, or else the installed one that accepts this trainer."""
    if chosen is None:
        found: type[Adapter] = entry_points.adapter_for(trainer)
        return found
    found = entry_points.load("adapter", chosen) if isinstance(chosen, str) else chosen
    valid = isinstance(found, type) and issubclass(found, Adapter)
    expect("adapter", chosen, valid, 'a subclass of hookbus.Adapter, or its "module:Class"')
    if not found.accepts(trainer):
        raise SetupError(f"{found.__name__}.accepts refuses this {type(trainer).__name__}.")
    return found


def wrap(trainer: Trainer, **options: Any) -> Trainer:
    """Log a trainer, and return the same object. Takes the options of `Bus` and `Bus.wrap`.

    The run closes at process exit, or at a later `wrap` if its trainer is gone or wrapped anew.
    """
    cls = adapter_class(trainer, options.pop("adapter", None))
    names = list(inspect.signature(Bus).parameters)
    for_bus = {name: options.pop(name) for name in names if name in options}
    check_options("wrap", cls, options, trainer, also_known=[*names, "adapter"])
    bus = Bus(**for_bus)
    bus.wrap(trainer, adapter=cls, **options)
    close_when_abandoned(bus)
    return trainer


def bus_of(trainer: object) -> Bus:
    """Return the bus that a trainer is wrapped with."""
    if (loop := adapter_of(trainer)) is None:
        raise SetupError(
            f"This {type(trainer).__name__} is not wrapped, or its run is closed. "
            "Call hookbus.wrap(trainer) first."
        )
    return loop.bus
