"""Turns plugin and sink objects into pluggy managers, refusing the mistakes pluggy lets pass."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

from hookbus.errors import SetupError, choices
from hookbus.hookspecs import CLOSING_HOOKS, PROJECT, LifecycleHooks, SinkHooks

Guard = Callable[[Callable[..., Any], str, bool], Callable[..., Any]]


def hook_names(specs: type) -> list[str]:
    return [name for name in vars(specs) if not name.startswith("_")]


def label(plugin: object) -> str:
    return getattr(plugin, "__name__", type(plugin).__name__)


def sink_manager(sink: object) -> pluggy.PluginManager:
    manager = _manager(SinkHooks, [sink])
    if not manager.hook.sink_write.get_hookimpls():
        raise SetupError(f"The sink {label(sink)} needs a sink_write(self, records) method.")
    return manager


class PluginHooks:
    """Has a callable for each lifecycle hook. One that nobody implements costs an empty call."""

    def __init__(self, plugins: Sequence[object], guard: Guard | None = None) -> None:
        opening = _manager(LifecycleHooks, plugins)
        closing = _manager(LifecycleHooks, plugins[::-1])
        for name in hook_names(LifecycleHooks):
            caller = getattr((closing if name in CLOSING_HOOKS else opening).hook, name)
            for impl in caller.get_hookimpls():
                if guard is not None:
                    source = f"{label(impl.plugin)}.{name}"
                    impl.function = guard(impl.function, source, impl.wrapper)
            setattr(self, name, caller if caller.get_hookimpls() else lambda **_: None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., object]: ...


def _manager(specs: type, plugins: Sequence[object]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(specs)
    # pluggy calls the last one registered first.
    for plugin in reversed(plugins):
        _check(manager, plugin, hook_names(specs))
        if manager.is_registered(plugin):
            raise SetupError(f"The same {label(plugin)} object was given twice. Give it once.")
        try:
            manager.register(plugin, name=f"{label(plugin)} at {id(plugin):#x}")
        except pluggy.PluginValidationError as error:
            raise SetupError(str(error)) from None
    return manager


def _check(manager: pluggy.PluginManager, plugin: object, known: list[str]) -> None:
    who = label(plugin)
    if isinstance(plugin, type):
        raise SetupError(f"{who} is a class. Pass an instance: {who}()")
    implemented = 0
    for attribute in dir(plugin):
        options = manager.parse_hookimpl_opts(plugin, attribute)
        if options is None:
            if attribute in known:
                raise SetupError(f"{who}.{attribute} is never called. Add @hookbus.hookimpl to it.")
            continue
        name = options.get("specname") or attribute
        if name not in known and not options.get("optionalhook"):
            raise SetupError(
                f"{who}.{name} is not a hook here. Lifecycle hooks go in plugins=, and sink hooks "
                f"in sinks=. {choices(name, known)}"
            )
        if options.get("hookwrapper"):
            raise SetupError(f"{who}.{name} uses hookwrapper=True. Use wrapper=True.")
        implemented += 1
    if not implemented:
        raise SetupError(
            f"{who} has no method marked with @hookbus.hookimpl. The hooks: {', '.join(known)}."
        )
