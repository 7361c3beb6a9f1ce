"""Adds handlers to an engine for the length of one run."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ignite.handlers import FastaiLRFinder

from hookbus_ignite import private


def is_searching(engine: Any) -> bool:
    """Whether Ignite's own rate finder is attached."""
    return any(isinstance(each, FastaiLRFinder) for each in private.handler_objects(engine))


def listening(engine: Any, handlers: Mapping[Any, Callable[[], None]]) -> ExitStack:
    """Added for one run, so that they come after the user's, such as those of metrics."""
    stack = ExitStack()
    for event, handler in handlers.items():
        stack.enter_context(engine.add_event_handler(event, _Handler(handler)))
    return stack


class _Handler:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __call__(self) -> None:
        self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (tuple,)  # In a copy made in mid-run, it does nothing.
