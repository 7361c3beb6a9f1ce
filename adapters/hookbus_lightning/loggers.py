"""The part of a Lightning logger that is the same in both namespaces, and its `experiment`."""

import multiprocessing.context
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, SupportsIndex

from hookbus_lightning import calls
from hookbus_lightning.listener import Listener
from hookbus_lightning.namespace import in_namespace


class Forwarding:
    """Hands each call to a listener. With an empty name and version, it moves no checkpoint."""

    listener: Listener
    name = version = ""

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self.listener.hear(self, "log_metrics", (metrics, step), {})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.listener.hear(self, "log_hyperparams", (params, *args), kwargs)

    @property
    def experiment(self) -> "Experiment":
        """Takes the calls of TensorBoard's `SummaryWriter`."""
        return Experiment(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("log_") and name != "watch":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return lambda *args, **kwargs: self.listener.hear(self, name, args, kwargs)


class Experiment:
    """Accepts anything, since code that was written for another tracker must not end training."""

    def __init__(self, logger: Any, path: str = "") -> None:
        self._logger, self._path = logger, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "log_dir":
            return self._logger.log_dir
        return Experiment(self._logger, f"{self._path}.{name}".lstrip("."))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        method = "log_metrics" if self._path == "log" else self._path
        if method not in ("flush", "close"):
            self._logger.listener.hear(self._logger, method, args, kwargs)
        if method == "add_figure" and kwargs.get("close", all(args[3:4])):
            _close(kwargs.get("figure", args[1:2] and args[1]))

    def __getitem__(self, key: object) -> Any:
        return Experiment(self._logger, f"{self._path}[{key!r}]")

    def __setitem__(self, key: object, value: object) -> None:
        self[key](value)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _close(figures: Any) -> None:
    """Close figures as TensorBoard does, whose callers count on it."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for figure in figures if isinstance(figures, list) else [figures]:
            if isinstance(figure, pyplot.Figure):
                pyplot.close(figure)


class StandIn(Forwarding):
    """Is the logger of a wrapped trainer that has none, so that `self.logger` works."""

    namespace: str
    save_dir = log_dir = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, (self.namespace,), vars(self)


def _stand_in(namespace: str) -> Any:
    return in_namespace(StandIn, namespace, "loggers.Logger")


class _OnlyInThisRun(list[Any]):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return list, ([each for each in self if spawning or not isinstance(each, StandIn)],)


def add_stand_in(cleanup: ExitStack, trainer: Any, namespace: str, listener: Listener) -> None:
    logger = _stand_in(namespace)
    logger.listener = listener
    logger.save_dir = logger.log_dir = trainer.default_root_dir
    trainer.loggers = _OnlyInThisRun([logger])
    cleanup.callback(_remove, trainer, logger)


def _remove(trainer: Any, logger: StandIn) -> None:
    trainer.loggers = [each for each in trainer.loggers if each is not logger]


def has_only_stand_in(trainer: Any) -> bool:
    return len(trainer.loggers) == 1 and isinstance(trainer.loggers[0], StandIn)


def tap(listener: Listener, trainer: Any, experiments: bool) -> None:
    """Hear the trainer's other loggers. Asking for an experiment too early would start it."""
    listener.untap()
    for logger in trainer.loggers:
        if not isinstance(logger, Forwarding):
            listener.tap(logger, calls.LOGGER)
            if experiments and hasattr(
                experiment := getattr(logger, "experiment", None), "__dict__"
            ):
                listener.tap(experiment, calls.EXPERIMENT)
