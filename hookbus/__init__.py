"""One stream of training events, from any trainer to any experiment tracker."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hookbus.errors import DeliveryError, HookbusError, Rejected, RunError, SetupError
from hookbus.hookspecs import Connection, Destination, hookimpl

if TYPE_CHECKING:
    from hookbus._delivery.routes import sink
    from hookbus._journal.runs import Run, read_run
    from hookbus.adapterkit._adapter import Adapter
    from hookbus.bus import Bus
    from hookbus.loop import Loop
    from hookbus.lr.finder import find_lr
    from hookbus.lr.result import LRResult
    from hookbus.media import Audio, Histogram, Image, Table, Text
    from hookbus.plugins.config_snapshot import ConfigSnapshot
    from hookbus.plugins.log_model import LogModel
    from hookbus.plugins.predictions import Predictions
    from hookbus.plugins.throughput import Throughput
    from hookbus.plugins.watch import Watch
    from hookbus.wrapping import bus_of, wrap

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "Audio",
    "Bus",
    "ConfigSnapshot",
    "Connection",
    "DeliveryError",
    "Destination",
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
    "adapterkit._adapter": ["Adapter"],
    "bus": ["Bus"],
    "_delivery.routes": ["sink"],
    "loop": ["Loop"],
    "lr.finder": ["find_lr"],
    "lr.result": ["LRResult"],
    "media": ["Audio", "Histogram", "Image", "Table", "Text"],
    "plugins.config_snapshot": ["ConfigSnapshot"],
    "plugins.log_model": ["LogModel"],
    "plugins.predictions": ["Predictions"],
    "plugins.throughput": ["Throughput"],
    "plugins.watch": ["Watch"],
    "_journal.runs": ["Run", "read_run"],
    "wrapping": ["bus_of", "wrap"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"hookbus.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'hookbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
