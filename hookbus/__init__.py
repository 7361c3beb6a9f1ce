"""One stream of training events, from any trainer to any experiment tracker."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hookbus.errors import DeliveryError, HookbusError, Rejected, RunError, SetupError
from hookbus.hookspecs import Connection, Destination, hookimpl

if TYPE_CHECKING:
    from hookbus._delivery.routes import sink
    from hookbus.adapterkit import Adapter
    from hookbus.bus import Bus, bus_of, wrap
    from hookbus.loop import Loop
    from hookbus.lr import LRResult, find_lr
    from hookbus.media import Audio, Histogram, Image, Table, Text
    from hookbus.plugins import (
        ConfigSnapshot,
        EarlyStopping,
        LogModel,
        Predictions,
        Throughput,
        Watch,
    )
    from hookbus.runs import Run, read_run

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "Audio",
    "Bus",
    "ConfigSnapshot",
    "Connection",
    "DeliveryError",
    "Destination",
    "EarlyStopping",
    "Histogram",
    "HookbusError",
    "Image",
    "LRResult",
    "LogModel",
    "Loop",
    "Predictions",
    "Rejected",
    "Run",
    "RunError",
    "SetupError",
    "Table",
    "Text",
    "Throughput",
    "Watch",
    "bus_of",
    "find_lr",
    "hookimpl",
    "read_run",
    "sink",
    "wrap",
]

# Loaded on first use, so that a courier or a command imports only what it needs.
_HOMES = {
    "_delivery.routes": ["sink"],
    "adapterkit": ["Adapter"],
    "bus": ["Bus", "bus_of", "wrap"],
    "loop": ["Loop"],
    "lr": ["LRResult", "find_lr"],
    "media": ["Audio", "Histogram", "Image", "Table", "Text"],
    "plugins": [
        "ConfigSnapshot",
        "EarlyStopping",
        "LogModel",
        "Predictions",
        "Throughput",
        "Watch",
    ],
    "runs": ["Run", "read_run"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"hookbus.{module}"), name)
                return globals()[name]
        if name in ("records", "testing"):
            return importlib.import_module(f"hookbus.{name}")
        raise AttributeError(f"module 'hookbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
