"""Lightning ships twice, and its two namespaces do not accept each other's objects."""

import functools
import importlib
import operator
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def namespace_of(trainer: object) -> ModuleType | None:
    modules = (sys.modules[name] for name in _NAMESPACES if name in sys.modules)
    return next((module for module in modules if isinstance(trainer, module.Trainer)), None)


def installed_namespaces() -> list[ModuleType]:
    found = []
    for name in _NAMESPACES:
        with suppress(ImportError):
            found.append(importlib.import_module(name))
    return found


def in_namespace(mixin: type, namespace: str, base: str = "Callback") -> Any:
    """Return an uninitialised `mixin` that is also this namespace's `base`."""
    cls = _combined(mixin, namespace, base)
    return cls.__new__(cls)


@functools.cache
def _combined(mixin: type, namespace: str, base: str) -> Any:
    parent = operator.attrgetter(base)(importlib.import_module(namespace))
    return type(parent)(mixin.__name__, (mixin, parent), {"namespace": namespace})
