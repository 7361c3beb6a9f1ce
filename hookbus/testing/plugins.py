"""Runs a plugin on every installed trainer."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from hookbus._discovery import entry_points
from hookbus._session.faults import Faults
from hookbus._session.plugin_states import PluginStates
from hookbus.runs import Run, read_run
from hookbus.testing.task import Task, bus_in


def installed_trainers() -> list[str]:
    """Return the name of each trainer that has a rig, and whose package is installed."""
    names = {entry.name for entry in entry_points.installed("rig")}
    return sorted(name for name in names if importlib.util.find_spec(name))


def train_with(
    trainer: str, plugins: Sequence[object], folder: Path, task: Task | None = None
) -> Run:
    """Train the task on one of the `installed_trainers`, with a strict bus, and return the run."""
    rig = entry_points.load("rig", trainer)(task or Task(), folder)
    with bus_in(folder, plugins=plugins) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()
    return read_run(bus.path)


class PluginSuite(ABC):
    """Subclass this as `TestMyPlugin`. A test that takes `trainer` runs once for each of them."""

    changes_training: ClassVar[bool] = False
    """True for a plugin that stops the fit, sets rates or changes the weights."""

    @abstractmethod
    def make_plugin(self) -> Any: ...

    @abstractmethod
    def check(self, run: Run) -> None:
        """Assert what the plugin should have done in a fit of 2 epochs and 16 steps."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "trainer" in metafunc.fixturenames:
            metafunc.parametrize("trainer", installed_trainers())

    def test_it_works_and_has_no_other_effect(self, trainer: str, tmp_path: Path) -> None:
        train_with(trainer, [], tmp_path, plain := Task())
        run = train_with(trainer, [self.make_plugin()], tmp_path, task := Task())
        assert run.faults == []
        assert self.changes_training or task.weights() == plain.weights(), "training has changed"
        self.check(run)

    def test_its_state_can_be_saved_and_restored(self, tmp_path: Path) -> None:
        used, fresh = self.make_plugin(), self.make_plugin()
        train_with("torch", [used], tmp_path)
        first, second = (PluginStates([each], Faults(True, None)) for each in (used, fresh))
        second.restore(first.collect())
        assert repr(second.collect()) == repr(first.collect())
