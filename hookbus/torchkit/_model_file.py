"""Pickles a torch module so that it loads away from the project that trained it."""

import functools
import importlib.metadata
import io
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """Also pickles the modules that refuse to be: scripted, traced and parametrized ones."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            archive = io.BytesIO()
            torch.jit.save(value, archive)
            return torch.jit.load, (io.BytesIO(archive.getvalue()),)
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            # Its class is made on the fly, and so goes into the file.
            return object.__new__, (type(value),), torch.nn.Module.__getstate__(value)
        return super().reducer_override(value)


def save_pickled(value: Any, path: Path) -> None:
    """Do as `torch.save` does, also with local classes and with modules that refuse it."""
    pickler = types.SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle")
    sys.modules["torch"].save(value, path, pickle_module=pickler)


@contextmanager
def own_code_by_value(model: Any) -> Iterator[None]:
    """Put the user's own classes, and their packages' helpers, into whatever is pickled."""
    packages = {name for name in packages_of(model) if not _is_library(sys.modules[name])}
    own = [sys.modules[name] for name in packages - cloudpickle.list_registry_pickle_by_value()]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def packages_of(model: Any) -> set[str]:
    """Return the top-level packages that the classes of a model's layers come from."""
    classes = {cls for layer in model.modules() for cls in type(layer).__mro__}
    names = {cls.__module__.partition(".")[0] for cls in classes}
    return names.intersection(sys.modules) - {"__main__", "builtins"}


def _is_library(package: types.ModuleType) -> bool:
    """Say whether an installer put a package where it is, as against the user's own source."""
    places = list(getattr(package, "__path__", ())) or [getattr(package, "__file__", None)]
    if places[0] is None:
        return False
    place = Path(places[0])
    if {"site-packages", "dist-packages"} & set(place.parts):
        return True
    return place.is_relative_to(sysconfig.get_path("stdlib")) or place.name in _installed_in(
        place.parent
    )


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the top-level names that `pip install --target` and its like have put in a folder."""
    found = importlib.metadata.distributions(path=[str(folder)])
    lines = (line for each in found for line in (each.read_text("RECORD") or "").splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}


def requirements_of(packages: set[str]) -> dict[str, str]:
    """Return the version of each distribution that provides one of these packages."""
    versions, providers = {}, functools.cache(importlib.metadata.packages_distributions)
    for package in sorted(packages - sys.stdlib_module_names):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            if package in sys.modules and _is_library(sys.modules[package]):
                names = providers().get(package, ())
                versions.update({name: importlib.metadata.version(name) for name in names})
    return versions
