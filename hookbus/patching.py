"""Wraps a method of one object, for the events that a framework does not announce."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class _Patch:
    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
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
        if vars(self.owner).get(self.name) is not self:
            self.around = lambda original, /, *args, **kwargs: original(*args, **kwargs)
        elif self.shadowed is None:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = self.shadowed


def patch(cleanup: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Until `cleanup` closes, `owner.name(*args)` calls `around(original, *args)`."""
    wrapper = vars(owner)[name] = _Patch(owner, name, around)
    cleanup.callback(wrapper.remove)
