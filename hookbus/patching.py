"""Wraps methods, for the events that a framework does not announce."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

__all__ = ["Around", "patch", "patch_everywhere"]

Around: TypeAlias = Callable[..., Any]
"""Is called as `around(original, *args, **kwargs)`."""


def _pass_through(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _Patch:
    def __init__(self, owner: object, name: str, around: Around) -> None:
        self.original = getattr(owner, name)
        functools.update_wrapper(self, self.original, updated=())
        self.owner, self.name, self.around = owner, name, around
        self.shadowed = vars(owner).get(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or deep copy gets the plain method, and so loads without hookbus.
        if self.shadowed is not None:
            return functools.partial, (self.shadowed,)
        return functools.partial, (getattr(type(self.owner), self.name), self.owner)

    def remove(self) -> None:
        self.around = _pass_through  # Someone else may have wrapped this in turn.
        if vars(self.owner).get(self.name) is not self:
            return
        if self.shadowed is None:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = self.shadowed


def patch(cleanup: ExitStack, owner: object, name: str, around: Around) -> None:
    """Until `cleanup` closes, `owner.name(*args)` calls `around(original, *args)`."""
    wrapper = vars(owner)[name] = _Patch(owner, name, around)
    cleanup.callback(wrapper.remove)


def patch_everywhere(cleanup: ExitStack, owner: object, name: str, around: Around) -> None:
    """Patch a function of a class or module, for the whole process. A method is given `self`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    def remove() -> None:
        nonlocal around
        around = _pass_through
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    cleanup.callback(remove)
