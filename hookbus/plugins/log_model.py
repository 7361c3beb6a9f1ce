"""Logs the trained model, and on request each checkpoint."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hookbus import records, torchkit
from hookbus.errors import expect_text
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.torchkit import Snapshot, is_sharded, is_tensor

_WEIGHTS = "weights.pth"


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
        if error is not None or not loop.is_writer:
            return
        if any(is_sharded(parameter) for _, parameter in loop.named_parameters()):
            raise ValueError("A sharded model cannot be saved by one rank. Use checkpoints=True.")
        with _ready_to_save(loop) as is_best:
            aliases = ("latest", "best") if is_best else ("latest",)
            try:
                self._log_whole(loop, aliases)
            except Exception as error:  # Any attribute of any layer may refuse to be pickled.
                name = f"{self._name}-weights"
                loop.log_files(
                    lambda folder: sys.modules["torch"].save(
                        loop.model.state_dict(), folder / _WEIGHTS
                    ),
                    lambda path, step, time: records.Artifact(
                        name, path / _WEIGHTS, "model-weights", aliases, step=step, time=time
                    ),
                )
                loop.notice(
                    "LogModel",
                    f"the model cannot be saved whole, so its weights are logged as {name!r}. "
                    f"{type(error).__name__}: {error}",
                )

    def _log_whole(self, loop: Loop, aliases: tuple[str, ...]) -> None:
        packages = torchkit.packages_of(loop.model) | {"cloudpickle", *loop.export_packages}
        versions = torchkit.requirements_of(packages)
        loop.log_files(
            lambda folder: _save_whole(loop, folder),
            lambda path, step, time: records.Model(
                self._name, path, versions, aliases, self._registered_name, step=step, time=time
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


@contextmanager
def _ready_to_save(loop: Loop) -> Iterator[bool]:
    """Put the best weights into the live model for a while. Yields whether it has them."""
    model, undo = loop.model, Snapshot()
    undo.keep_attributes(*model.modules())
    with ExitStack() as restore:
        restore.callback(undo.restore)
        is_best = _load_best(loop, restore)
        model.eval()
        for module in model.modules():
            torchkit.remove_forward_wrappers(module)
        yield is_best


def _load_best(loop: Loop, restore: ExitStack) -> bool:
    model, best = loop.model, loop.checkpoints().best
    if best is None:
        return False
    try:
        best.stat()
        if weights := loop.best_weights():
            live = model.state_dict()
            if strangers := weights.keys() - live.keys():
                raise ValueError(f"the model has no {min(strangers)}")
            final = {
                name: value.to("cpu", copy=True) if is_tensor(value) else value
                for name, value in live.items()
                if name in weights
            }
            with ExitStack() as on_error:
                on_error.callback(model.load_state_dict, final, strict=False)
                model.load_state_dict(weights, strict=False)
                restore.push(on_error.pop_all())
    except Exception as error:
        loop.notice(
            "LogModel",
            f"the best checkpoint {best} cannot be loaded, so the final model is logged. "
            f"{type(error).__name__}: {error}",
        )
        return False
    return True


def _save_whole(loop: Loop, folder: Path) -> None:
    with torchkit.own_code_by_value(loop.model):
        torchkit.save_pickled(loop.model, folder / "model.pth")
        try:
            loop.export(folder)
        except Exception as error:
            for extra in set(folder.iterdir()) - {folder / "model.pth"}:
                extra.unlink()
            loop.notice(
                "LogModel",
                f"the model is logged without what {loop.framework} adds for prediction. "
                f"{type(error).__name__}: {error}",
            )
