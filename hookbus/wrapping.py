"""The one-line form, in which the trainer carries its own bus."""

import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from hookbus._discovery import entry_points as discovery
from hookbus.adapterkit._adapter import attached_to
from hookbus.bus import Bus
from hookbus.errors import SetupError, choices

Trainer = TypeVar("Trainer")

_one_line_buses: dict[Bus, Callable[[], object]] = {}
"""Each with a weak reference to whatever else, besides a trainer, may still use it."""


def wrap(trainer: Trainer, **options: Any) -> Trainer:
    """Log a trainer, and return the same object. Takes the options of `Bus` and `Bus.wrap`.

    The run closes at process exit, or at a later `wrap` if its trainer is gone or wrapped anew.
    """
    for_bus = inspect.signature(Bus).parameters
    for_adapter = inspect.signature(discovery.adapter_for(trainer)).parameters
    for option in options.keys() - for_bus.keys() - for_adapter.keys():
        known = [*for_bus, *list(for_adapter)[1:]]
        raise SetupError(f"Unknown option {option!r} for wrap. {choices(option, known)}")
    bus = Bus(**{name: value for name, value in options.items() if name in for_bus})
    bus.wrap(trainer, **{name: value for name, value in options.items() if name not in for_bus})
    close_when_abandoned(bus)
    return trainer


def close_when_abandoned(bus: Bus, owner: object = None) -> None:
    """Have a later run close this one, once its trainers and its `owner` are gone."""
    _close_abandoned()
    _one_line_buses[bus] = (lambda: None) if owner is None else weakref.ref(owner)


def bus_of(trainer: object) -> Bus:
    """The bus that a trainer is wrapped with."""
    if (loop := attached_to(trainer)) is None:
        raise SetupError(
            f"This {type(trainer).__name__} is not wrapped, or its run is closed. "
            "Call hookbus.wrap(trainer) first."
        )
    return loop.bus


def _close_abandoned() -> None:
    """Otherwise a sweep in one process would keep every trial's couriers until its end."""
    if any(bus.session.opened and (bus.loops or owner()) for bus, owner in _one_line_buses.items()):
        gc.collect()  # A trainer and its callbacks refer to each other.
    for bus in [bus for bus, owner in _one_line_buses.items() if not (bus.loops or owner())]:
        del _one_line_buses[bus]
        if bus.session.opened:
            bus.close()
