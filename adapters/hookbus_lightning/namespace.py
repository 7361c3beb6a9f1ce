"""Lightning ships twice, and its two namespaces do not accept each other's objects."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def namespace_of(trainer: object) -> ModuleType | None:
    modules = (sys.modules[name] for name in _NAMESPACES if name in sys.modules)
    return next((module for module in modules if isinstance(trainer, module.Trainer)), None)


def as_callback(mixin: type, namespace: str) -> Any:
    """An uninitialised `mixin` that is a Callback of this namespace."""
    cls = _callback_class(mixin, namespace)
    return cls.__new__(cls)


@functools.cache
def _callback_class(mixin: type, namespace: str) -> Any:
    base = importlib.import_module(namespace).Callback
    return type(mixin.__name__, (mixin, base), {"namespace": namespace})
