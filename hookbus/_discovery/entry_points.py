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

from hookbus.errors import SetupError, choices

Kind: TypeAlias = Literal["adapter", "sink", "plugin"]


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


def build(kind: Kind, name: str, options: Mapping[str, Any]) -> Any:
    factory = load(kind, name)
    if inspect.ismodule(factory) and not options:
        return factory
    check_options(f"the {kind} {name!r}", factory, options)
    return factory(**options)


def check_options(
    who: str, function: Any, options: Mapping[str, Any], *args: Any, also_known: Sequence[str] = ()
) -> None:
    """Refuse a call that `function` would not accept, naming the option at fault."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        known = list(signature.parameters)[len(args) :]
        unknown = next((option for option in options if option not in known), None)
        if unknown is None:
            raise SetupError(f"Wrong arguments for {who}: {error}.") from None
        raise SetupError(
            f"Unknown option {unknown!r} for {who}. {choices(unknown, [*known, *also_known])}"
        ) from None


def names_in_environment(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]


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
        "`hookbus plugins` says why one does not load."
    )


@functools.lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> Any:
    # Reading every distribution's metadata takes tens of milliseconds.
    return importlib.metadata.entry_points()
