"""Every use of Ignite's private API."""

import inspect
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine
from ignite.engine.engine import _EngineTerminateException


def process_function(engine: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = engine._process_function
    return function


def termination() -> Exception:
    """Return what an engine raises to leave its handlers after `terminate`."""
    return _EngineTerminateException()


def handler_objects(engine: Any) -> list[Any]:
    """Each handler, or the object that it is a method of."""
    handlers = (
        inspect.unwrap(h[0], stop=_is_object) for hs in engine._event_handlers.values() for h in hs
    )
    return [getattr(handler, "__self__", handler) for handler in handlers]


def _is_object(handler: Any) -> bool:
    return not inspect.isfunction(handler)


def start_afresh(engine: Any) -> None:
    """Drop the handlers and counters of this very object, which its step may refer to."""
    fresh: Any = Engine(process_function(engine))
    fresh._allowed_events = list(engine._allowed_events)
    for name, value in vars(engine.state).items():
        vars(fresh.state).setdefault(name, value)
    vars(engine).update(vars(fresh))
