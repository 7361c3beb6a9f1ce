"""Logs the trained model, and on request each checkpoint."""

import importlib.metadata
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hookbus import records
from hookbus.errors import expect_text
from hookbus.hookspecs import hookimpl
from hookbus.journal import Writer
from hookbus.loop import Loop
from hookbus.snapshot import Snapshot
from hookbus.tensors import is_sharded


class LogModel:
    """At the end of each fit that did not fail, logs the best model or else the final one.

    Args:
        name: The model's name in the tracker.
        registered_name: Also add a version to MLflow's registry under this name.
        checkpoints: Also log each checkpoint that the framework saves.
    """

    def __init__(
        self, name: str = "model", *, registered_name: str | None = None, checkpoints: bool = False
    ) -> None:
        expect_text(name=name, registered_name=registered_name)
        self._name, self._registered_name, self._checkpoints = name, registered_name, checkpoints
        self._logged: set[tuple[Path, int]] = set()

    @hookimpl
    def fit_start(self, loop: Loop) -> None:
        self._logged = set(self._saved(loop))

    @hookimpl
    def batch_start(self, loop: Loop) -> None:
        if self._checkpoints and not loop.evaluating:
            self._log_checkpoints(loop)

    @hookimpl
    def fit_end(self, loop: Loop, error: BaseException | None) -> None:
        if self._checkpoints:
            self._log_checkpoints(loop)
        if error is not None or loop.bus.session.recorder.writer is None:
            return
        if any(map(is_sharded, loop.model.parameters())):
            raise ValueError("A sharded model cannot be saved by one rank. Use checkpoints=True.")
        aliases = ("latest", "best") if loop.checkpoints().best else ("latest",)
        requirements = _requirements(loop)
        loop.bus.log_files(
            lambda writer: _save(loop, writer),
            lambda path, step, time: records.Model(
                self._name, path, requirements, aliases, self._registered_name, step=step, time=time
            ),
        )

    def _saved(self, loop: Loop) -> dict[tuple[Path, int], list[str]]:
        """The aliases of each checkpoint, by its path and the time it was written."""
        found = loop.checkpoints()
        saved: dict[tuple[Path, int], list[str]] = {}
        for alias, path in (("best", found.best), ("latest", found.latest)):
            if path is not None and path.exists():
                saved.setdefault((path, path.stat().st_mtime_ns), []).append(alias)
        return saved

    def _log_checkpoints(self, loop: Loop) -> None:
        saved = self._saved(loop)
        for (path, written), aliases in saved.items():
            if (path, written) not in self._logged:
                name = f"{self._name}-checkpoint"
                loop.bus.log_artifact(path, name, type="checkpoint", aliases=aliases)
        self._logged = set(saved)


def _save(loop: Loop, writer: Writer) -> Path:
    import cloudpickle

    relative, model = writer.new_file(), loop.model
    folder = writer.folder / relative
    folder.mkdir()
    undo = Snapshot()
    try:
        if (weights := loop.best_weights()) is not None:
            undo.keep(model)
            model.load_state_dict(weights)
        else:
            undo.keep_attributes(*model.modules())
        model.eval()
        for module in model.modules():
            # Mixed precision and compilation put wrappers here that belong to this process.
            if hasattr(vars(module).get("forward"), "__wrapped__"):
                del vars(module)["forward"]
                vars(module).pop("_original_forward", None)
        with _own_code_by_value(model):
            sys.modules["torch"].save(model, folder / "model.pth", pickle_module=cloudpickle)
            loop.export(folder)
    finally:
        undo.restore()
    return relative


@contextmanager
def _own_code_by_value(model: Any) -> Iterator[None]:
    """The user's own classes go into the file, so that it loads away from their project."""
    import cloudpickle

    already = cloudpickle.list_registry_pickle_by_value()
    own = [m for m in _modules_of(model) if not _is_installed(m) and m.__name__ not in already]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _modules_of(model: Any) -> list[ModuleType]:
    names = {cls.__module__ for layer in model.modules() for cls in type(layer).__mro__}
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def _is_installed(module: ModuleType) -> bool:
    roots = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    file = getattr(module, "__file__", None)
    return file is None or any(file.startswith(root + os.sep) for root in roots)


def _requirements(loop: Loop) -> dict[str, str]:
    packages = {module.__name__.partition(".")[0] for module in _modules_of(loop.model)}
    packages |= {"cloudpickle", *(["fastai"] if loop.framework == "fastai" else [])}
    versions = {}
    for package in sorted(packages - {"__main__", "builtins"}):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
