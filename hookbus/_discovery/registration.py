"""Turns plugin and sink objects into pluggy managers, refusing the mistakes pluggy lets pass."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import pluggy

from hookbus._session.faults import Faults
from hookbus.errors import SetupError, choices
from hookbus.hookspecs import PROJECT, LifecycleHooks, SinkHooks


def hook_names(specs: type) -> list[str]:
    return [name for name in vars(specs) if not name.startswith("_")]


def label(plugin: object) -> str:
    return getattr(plugin, "__name__", type(plugin).__name__)


def sink_manager(sink: object) -> pluggy.PluginManager:
    manager = _manager(SinkHooks, [sink])
    if not manager.hook.sink_write.get_hookimpls():
        raise SetupError(f"The sink {label(sink)} needs a sink_write(self, records) method.")
    return manager


def plugin_manager(plugins: Sequence[object], faults: Faults) -> pluggy.PluginManager:
    """Register plugins so that one's exception is a fault, and the others still run."""
    manager = _manager(LifecycleHooks, plugins)
    if not faults.strict:
        for name in hook_names(LifecycleHooks):
            for impl in getattr(manager.hook, name).get_hookimpls():
                guard = _guard_wrapper if impl.wrapper else _guard
                impl.function = guard(impl.function, f"{label(impl.plugin)}.{name}", faults)
    return manager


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
        if name not in known:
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


def _guard(function: Callable[..., Any], source: str, faults: Faults) -> Callable[..., Any]:
    def guard(*args: Any, **kwargs: Any) -> None:
        faults.running = source
        try:
            function(*args, **kwargs)
        except Exception as error:
            faults.report(source, error)
        finally:
            faults.running = None

    return guard


def _guard_wrapper(function: Callable[..., Any], source: str, faults: Faults) -> Callable[..., Any]:
    def guard(*args: Any, **kwargs: Any) -> Generator[None, Any, Any]:
        try:
            wrapper = function(*args, **kwargs)
            next(wrapper)
        except Exception as error:
            faults.report(source, error)
            return (yield)
        result = yield
        try:
            wrapper.send(result)
        except StopIteration:
            pass
        except Exception as error:
            faults.report(source, error)
        return result

    return guard
