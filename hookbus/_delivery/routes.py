"""A sink as the user asked for it, and the ledger that its destination maps to."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookbus._discovery import entry_points as discovery
from hookbus._discovery.registration import label, sink_manager
from hookbus._journal.cursors import Address, Ledger
from hookbus._text.masking import MASK
from hookbus._text.params import flatten, masked
from hookbus.errors import SetupError
from hookbus.hookspecs import Destination
from hookbus.sinkkit._names import digest, fit_name


@dataclass(frozen=True)
class NamedSink:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


def sink(name: str, /, **options: Any) -> NamedSink:
    """A sink by entry-point name or `module:Class`, with options. Its courier is a process."""
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    for option, value in plain.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            raise SetupError(
                f"The option {option!r} of the sink {name!r} is a {type(value).__name__}, which "
                "cannot be sent to its process. Use JSON data, or pass a live sink object."
            ) from None
    named = NamedSink(name, plain)
    Route(named)  # Raises here, at the user's own line.
    return named


class Route:
    """One sink of a bus."""

    def __init__(self, wanted: object) -> None:
        self.named = NamedSink(wanted) if isinstance(wanted, str) else wanted
        if isinstance(self.named, NamedSink):
            self.name, self.options = self.named.name, dict(self.named.options)
            self.sink = discovery.build("sink", self.name, self.options)
            self.in_process = False
        else:
            self.name, self.options, self.sink, self.in_process = label(wanted), {}, wanted, True
        self._hook = sink_manager(self.sink).hook

    def locate(self, flush: Callable[[], object]) -> Address:
        """Fix the destination. Call this on the user's thread."""
        destination = self._hook.sink_locate(flush=flush) or Destination()
        self.options.update(destination.options)
        self.in_process = self.in_process or destination.in_process
        return Address(self.name, masked(self.options), isinstance(self.named, NamedSink))


def ledger_for(run: Path, address: Address, copy: int = 0) -> Ledger:
    """One destination always has one ledger, so a second delivery continues the first."""
    name = fit_name(address.sink, forbidden=r"[^\w-]", limit=60)
    identity = json.dumps([address.options, copy], sort_keys=True)
    return Ledger(run, f"{name}-{digest(identity)}")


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
    route = Route(NamedSink(address.sink, {**usable, **overrides}))
    if len(usable) < len(address.options) and route.locate(lambda: None) != address:
        missing = ", ".join(sorted(set(address.options) - set(usable)))
        raise SetupError(
            f"The {missing} of the sink {address.sink!r} held a credential, which the run "
            "does not keep. Set it in the tracker's environment variable, or with --option."
        )
    return route
