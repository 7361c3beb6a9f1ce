"""Finds adapters, sinks and plugins by entry point, and loads only those that are asked for."""

import functools
import importlib.metadata
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint
from typing import Any, Literal, TypeAlias

from hookbus.errors import SetupError, check_options, choices, expect

Kind: TypeAlias = Literal["adapter", "sink", "plugin", "rig"]


def installed(kind: Kind) -> list[EntryPoint]:
    return list(_entry_points(tuple(sys.path)).select(group=f"hookbus.{kind}s"))


def owner(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an unknown distribution"


def load(kind: Kind, name: str) -> Any:
    """The object behind an entry-point name, or behind `module:Class`."""
    if ":" in name:
        entry = EntryPoint(name, name, f"hookbus.{kind}s")
    else:
        entries = installed(kind)
        matches = {entry.value: entry for entry in entries if entry.name == name}
        if not matches:
            raise SetupError(f"Unknown {kind} {name!r}. {choices(name, (e.name for e in entries))}")
        if len(matches) > 1:
            owners = " and ".join(f"{owner(e)} ({e.value!r})" for e in matches.values())
            raise SetupError(
                f"The {kind} name {name!r} is claimed by {owners}. "
                "Use the module:Class form in place of the name."
            )
        (entry,) = matches.values()
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"The {kind} {name!r} cannot be loaded: {type(error).__name__}: {error}"
        ) from error


def build(kind: Kind, name: str, options: Mapping[str, Any], also_known: Sequence[str] = ()) -> Any:
    factory = load(kind, name)
    if inspect.ismodule(factory) and not options:
        return factory
    check_options(f"the {kind} {name!r}", factory, options, also_known=also_known)
    return factory(**options)


def with_environment(kind: Kind, given: Sequence[object]) -> list[object]:
    """Return what was given, and whatever else `HOOKBUS_SINKS` or `HOOKBUS_PLUGINS` names."""
    listed = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    expect(f"{kind}s", given, listed, f'a list, such as {kind}s=["name"]')
    named = {item if isinstance(item, str) else getattr(item, "name", None) for item in given}
    classes = {type(item) for item in given}
    names = os.environ.get(f"HOOKBUS_{kind.upper()}S", "").split(",")
    extra = dict.fromkeys(filter(None, map(str.strip, names)))
    return [*given, *(n for n in extra if n not in named and load(kind, n) not in classes)]


def adapter_for(trainer: object) -> Any:
    """The adapter class that accepts this trainer."""
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    names = sorted({entry.name for entry in installed("adapter")})
    # An adapter is named after its framework's package, so that the others stay unimported.
    for name in sorted(names, key=lambda name: name not in packages):
        if name in packages:
            adapter = load("adapter", name)
        elif name not in sys.modules and name.isidentifier() and importlib.util.find_spec(name):
            continue
        else:
            try:
                adapter = load("adapter", name)
            except SetupError:
                if sum(entry.name == name for entry in installed("adapter")) > 1:
                    raise
                continue
        if adapter.accepts(trainer):
            return adapter
    cls = trainer if isinstance(trainer, type) else type(trainer)
    raise SetupError(
        f"No adapter accepts {cls.__module__}.{cls.__qualname__}. Pass the object that runs the "
        "training: a fastai Learner, a Lightning or transformers Trainer, an Ignite Engine, or "
        f"hookbus_torch.TorchLoop(model, optimizer). Installed adapters: {', '.join(names)}. "
        "`hookbus plugins` says why one does not load, and adapter= takes one of your own."
    )


@functools.lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> Any:
    # Reading every distribution's metadata takes tens of milliseconds.
    return importlib.metadata.entry_points()
