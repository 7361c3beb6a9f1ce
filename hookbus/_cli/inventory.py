"""What `hookbus plugins` lists."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint

from hookbus._discovery import entry_points as discovery
from hookbus._discovery.registration import PluginHooks, sink_manager
from hookbus.errors import SetupError


@dataclass(frozen=True)
class Installed:
    kind: str
    name: str
    target: str
    distribution: str
    problem: str | None


def inventory() -> Iterator[Installed]:
    kinds: tuple[discovery.Kind, ...] = ("adapter", "sink", "plugin")
    for kind in kinds:
        entries = sorted(discovery.installed(kind), key=lambda entry: entry.name)
        for entry in entries:
            rivals = [e for e in entries if e.name == entry.name and e.value != entry.value]
            problem = _problem(kind, entry)
            if rivals and problem is None:
                problem = f"{discovery.owner(rivals[0])} has this name too. Use {entry.value}"
            yield Installed(kind, entry.name, entry.value, discovery.owner(entry), problem)


def _problem(kind: discovery.Kind, entry: EntryPoint) -> str | None:
    try:
        loaded = entry.load()
        if kind == "adapter":
            return None
        if not inspect.ismodule(loaded):
            try:
                inspect.signature(loaded).bind()
            except TypeError:
                return None  # It needs options, so loading is all that can be tried.
            loaded = loaded()
        _ = sink_manager(loaded) if kind == "sink" else PluginHooks([loaded])
    except SetupError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None
