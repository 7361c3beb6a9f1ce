"""`HookbusLogger`, for a trainer that is set up from a config or by another library."""

import functools
import multiprocessing.context
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import hookbus
from hookbus.adapterkit import adapter_of, close_when_abandoned, guarded
from hookbus.errors import expect, require
from hookbus.patching import patch_everywhere
from hookbus_lightning.adapter import LightningAdapter
from hookbus_lightning.listener import Listener
from hookbus_lightning.loggers import Forwarding
from hookbus_lightning.namespace import installed_namespaces

_NAMESPACES = installed_namespaces()
if not _NAMESPACES:
    require("lightning", extra="lightning")

if TYPE_CHECKING:
    _Logger = object
else:
    # A logger of both namespaces, since LightningCLI checks the class against its own.
    _Logger = type("_Logger", tuple(each.loggers.Logger for each in _NAMESPACES), {})


class HookbusLogger(Forwarding, _Logger):
    """Logs the whole stream of each trainer that it is given to, as one run.

    Args:
        sinks: As for `hookbus.Bus`. A dict has a sink's `name` and its options.
        plugins: As for `hookbus.Bus`, and so are the others.
        save_dir: Where checkpoints go by default, in a folder named after the run's id. The
            default is `lightning_logs` in the trainer's `default_root_dir`.
    """

    def __init__(
        self,
        sinks: Sequence[Any] | None = None,
        plugins: Sequence[Any] = (),
        *,
        project: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | Mapping[str, Any] = (),
        config: Any = None,
        resume: str | None = None,
        schedule: bool = True,
        strict: bool = False,
        close_timeout: float = 30.0,
        save_dir: str | None = None,
    ) -> None:
        if isinstance(sinks, Sequence) and not isinstance(sinks, str):
            sinks = [_sink(**each) if isinstance(each, Mapping) else each for each in sinks]
        self._options: dict[str, Any] = {
            "sinks": sinks,
            "plugins": plugins,
            "project": project,
            "name": name,
            "tags": tags,
            "config": config,
            "resume": resume,
            "schedule": schedule,
            "strict": strict,
            "close_timeout": close_timeout,
        }
        self.bus = hookbus.Bus(**self._options)
        self.listener = Listener(self.bus)
        self._root = save_dir
        self._is_used = False
        close_when_abandoned(self.bus, self)
        _watch_trainers()

    @property
    def save_dir(self) -> str:
        """A folder for this run alone, as LightningCLI needs for its config file."""
        return os.path.join(self._root or "lightning_logs", self.bus.id)

    log_dir = save_dir

    def fault(self, where: str, error: Exception) -> None:
        self.listener.fault(where, error)

    @guarded
    def connect(self, trainer: Any) -> None:
        """Wrap a trainer that has this logger. Each of its fits and evaluations does so first."""
        self._is_used = True
        self._root = self._root or os.path.join(trainer.default_root_dir, "lightning_logs")
        if (loop := adapter_of(trainer)) is None:
            self.bus.wrap(trainer)
        elif isinstance(loop, LightningAdapter) and loop.bus is not self.bus:
            self.listener = loop.listener
            self.listener.notice("the trainer is wrapped already, so that run takes everything.")
        if trainer.is_global_zero and "://" not in self.save_dir:
            os.makedirs(self.save_dir, exist_ok=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            return object.__new__, (type(self),), {**vars(self), "_options": {}}
        if self._is_used:
            return _NAMESPACES[0].loggers.logger.DummyLogger, ()  # A saved trainer logs nothing.
        return functools.partial(type(self), **self._options, save_dir=self._root), ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_trainers()


def _sink(name: str | None = None, **options: Any) -> object:
    expect("A sink's name", name, isinstance(name, str), 'given, as in {"name": "mlflow"}')
    return hookbus.sink(str(name), **options)


@functools.cache
def _watch_trainers() -> None:
    """Have trainers introduce themselves. Lightning never tells a logger whose it is."""
    for namespace in _NAMESPACES:
        for name in ("fit", "validate", "test", "predict"):
            patch_everywhere(ExitStack(), namespace.Trainer, name, _connecting)


def _connecting(run: Callable[..., Any], /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    for logger in trainer.loggers:
        if isinstance(logger, HookbusLogger):
            logger.connect(trainer)
    return run(trainer, *args, **kwargs)
