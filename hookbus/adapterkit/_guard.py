"""Keeps the exceptions of logging code out of training.

Both decorators go on methods of an object that has `fault(where, error)`, as an adapter has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from hookbus.patching import Around

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter

Method = TypeVar("Method", bound=Callable[..., Any])


class Guarded(Protocol):
    def fault(self, where: str, error: Exception) -> None: ...


def guarded(method: Method) -> Method:
    """Guard a method that the trainer calls. If it raises, that is a fault and it returns None."""

    @functools.wraps(method)
    def guard(self: Guarded, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self.fault(method.__name__, error)
            return None

    return cast(Method, guard)


def guarded_around(method: Callable[..., Any]) -> Around:
    """Guard a method that is given to `patch`, and so has the trainer's own code inside it.

    Wherever the method fails, the original runs once, and its result or exception comes out.
    """

    @functools.wraps(method)
    def guard(self: Guarded, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        results: list[Any] = []
        errors: list[BaseException] = []

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                results.append(original(*args, **kwargs))
            except BaseException as error:
                errors.append(error)
                raise
            return results[0]

        try:
            try:
                return method(self, call, *args, **kwargs)
            except Exception as error:
                if errors and error is errors[0]:
                    raise
                self.fault(method.__name__, error)
            if errors:
                raise errors[0]
            return results[0] if results else original(*args, **kwargs)
        finally:
            errors.clear()  # A cycle through its traceback would hold a failed batch's memory.

    return guard


class Relay:
    """Is a base for the objects whose guarded methods a trainer calls on an adapter's behalf."""

    def __init__(self, loop: Adapter) -> None:
        self.loop = loop

    def fault(self, where: str, error: Exception) -> None:
        self.loop.fault(where, error)
