"""A sink as the user asked for it, and the store that its destination maps to."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookbus._delivery.selection import OPTIONS, checked_selection
from hookbus._discovery import entry_points as discovery
from hookbus._discovery.registration import label, sink_manager
from hookbus._journal.cursors import Address, CursorStore, Selection
from hookbus._text.masking import MASK
from hookbus._text.params import flatten, masked
from hookbus.errors import SetupError, choices
from hookbus.hookspecs import Destination
from hookbus.sinkkit._names import digest, sanitize_name


@dataclass(frozen=True)
class ChosenSink:
    """Holds what `hookbus.sink` was given."""

    name: Any
    """An entry point's name, `module:Class`, or a live object."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    selection: Selection = field(default_factory=Selection)


def sink(name: object, /, **options: Any) -> ChosenSink:
    """Choose a sink by entry-point name or `module:Class`, with options. Its courier is a process.

    Any sink, also a live object, takes these options, unless it has its own of the same name:

    Args:
        include: Globs for the metrics and media that it gets. The default is all.
        exclude: Globs for those, and the artifacts and models, that it does not get.
        rename: New names by old ones.
        every: Send the mean of each this many steps. Evaluation results are all sent.
    """
    factory = discovery.load("sink", name) if isinstance(name, str) else None
    own = inspect.signature(factory).parameters if callable(factory) else {}
    general = [option for option in OPTIONS if option in options and option not in own]
    selection = checked_selection(**{option: options.pop(option) for option in general})
    for option in options if factory is None else ():
        raise SetupError(f"Unknown option {option!r} for a live sink. {choices(option, OPTIONS)}")
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    for option, value in plain.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            raise SetupError(
                f"The option {option!r} of the sink {name!r} is a {type(value).__name__}, which "
                "cannot be sent to its process. Use JSON data, or pass a live sink object."
            ) from None
    chosen = ChosenSink(name, plain, selection)
    Route(chosen)  # Raises here, at the user's own line.
    return chosen


class Route:
    """Holds one sink of a bus."""

    def __init__(self, wanted: object) -> None:
        chosen = wanted if isinstance(wanted, ChosenSink) else ChosenSink(wanted)
        self.options, self._selection = dict(chosen.options), chosen.selection
        self._is_named = isinstance(chosen.name, str)
        self.in_process = not self._is_named
        if self._is_named:
            self.name = chosen.name
            self.sink = discovery.build("sink", self.name, self.options, also_known=OPTIONS)
            _check_importable(self.name)
        else:
            self.name, self.sink = label(chosen.name), chosen.name
        self._hook = sink_manager(self.sink).hook

    def locate(self, flush: Callable[[], object]) -> Address:
        """Fix the destination. Call this on the user's thread."""
        destination = self._hook.sink_locate(flush=flush) or Destination()
        self.options.update(destination.options)
        self.in_process = self.in_process or destination.in_process
        return Address(self.name, masked(self.options), self._is_named, self._selection)


def _check_importable(name: str) -> None:
    """Refuse a `module:Class` that only this process has, as in a script or a notebook."""
    module, colon, _ = name.partition(":")
    top = module.partition(".")[0]
    # Not importlib's own find_spec, which is content with what this process has loaded.
    specs = (each.find_spec(top, None) for each in sys.meta_path if hasattr(each, "find_spec"))
    if colon and (top == "__main__" or not any(specs)):
        raise SetupError(
            f"The sink {name!r} would run in a process of its own, which cannot import {top!r}. "
            "Move it into a module on the Python path, or pass a live sink object."
        )


def store_for(run: Path, address: Address, copy: int = 0) -> CursorStore:
    """One destination always has one store, so a second delivery continues the first."""
    name = sanitize_name(address.sink, forbidden=r"[^\w-]", limit=60)
    identity = json.dumps([address.options, copy], sort_keys=True)
    return CursorStore(run, f"{name}-{digest(identity)}")


def stored_route(address: Address, overrides: Mapping[str, Any]) -> Route:
    """Rebuild the sink of an earlier delivery. A run's folder can name only installed sinks."""
    if not address.named or ":" in address.sink:
        raise SetupError(
            f"The sink {address.sink!r} is not an entry-point name, and a run's folder cannot "
            "choose code to run. Name the sink yourself, with --to."
        )
    usable = {
        name: value
        for name, value in address.options.items()
        if not any(MASK in str(part) for part in flatten({name: value}).values())
    }
    chosen = sink(address.sink, **{**usable, **overrides})
    route = Route(ChosenSink(chosen.name, chosen.options, address.selection))
    if len(usable) < len(address.options) and route.locate(lambda: None) != address:
        missing = ", ".join(sorted(set(address.options) - set(usable)))
        raise SetupError(
            f"The {missing} of the sink {address.sink!r} held a credential, which the run "
            "does not keep. Set it in the tracker's environment variable, or with --option."
        )
    return route
