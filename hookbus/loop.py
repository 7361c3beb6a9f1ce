"""What a plugin sees of a trainer, whichever framework it comes from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from hookbus.bus import Bus
    from hookbus.records import Record
    from hookbus.torchkit._snapshot import Snapshot

__all__ = ["Checkpoints", "Loop", "MakeFeed", "Phase", "Values"]

Phase: TypeAlias = Literal["train", "val", "test"]
Values: TypeAlias = Mapping[str, Any]
MakeFeed: TypeAlias = Callable[[Iterable[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Checkpoints:
    """The files that the framework's own checkpointer has written."""

    latest: Path | None = None
    best: Path | None = None


class Loop(Protocol):
    """The argument of every lifecycle hook. `hookbus.Adapter` implements most of it."""

    framework: str
    bus: Bus
    export_packages: Collection[str]
    """The packages that are needed to load what `export` adds."""

    @property
    def in_fit(self) -> bool:
        """False in an evaluation that comes outside any fit."""

    @property
    def phase(self) -> Phase: ...

    @property
    def evaluating(self) -> bool:
        """True in any evaluation, also one on the training data."""

    @property
    def epoch(self) -> int:
        """From 0, rising across the fits of a run."""

    @property
    def fit(self) -> int:
        """From 1."""

    @property
    def loss(self) -> Any:
        """The latest step's loss: a float, a tensor that is still on its GPU, or None."""

    @property
    def grad_scale(self) -> Any:
        """What gradients are multiplied by in `optimizer_before`. 1.0, but for fused optimizers."""

    @property
    def step(self) -> int: ...

    @property
    def model(self) -> Any:
        """The live model, without its distributed or compiled wrapper."""

    @property
    def optimizers(self) -> Sequence[Any]:
        """The optimizers as the trainer holds them."""

    @property
    def updating_optimizers(self) -> Sequence[Any]:
        """Those that the hooks are given: without their wrappers, and with any that came later."""

    @property
    def is_writer(self) -> bool:
        """Whether this process writes the run. What other ranks log is dropped."""

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Yield the live parameters, as the framework's own arrays, without wrapper prefixes."""

    def named_gradients(self) -> Iterator[tuple[str, Any]]:
        """Yield the gradients that exist now, under their parameters' names."""

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        """Return each group's settings now, with the names `lr`, `momentum` and `weight_decay`."""

    def schedulers(self) -> Mapping[str, Collection[str]]:
        """Return the name of each known scheduler, and the hyperparameters that it drives."""

    def describe(self) -> Values:
        """Return facts about the fit, such as `epochs` and `batch_size`."""

    def log_later(self, values: Values, finish: Callable[[dict[str, Any], int], Values]) -> None:
        """Log `finish(values, step)` once the tensors in `values` are NumPy arrays on the host."""

    def log_gathered(
        self, topic: str, values: Values, finish: Callable[[list[dict[str, Any]], int], Values]
    ) -> None:
        """Do as `log_later` with each rank's values. Call it at most once a step for a topic."""

    def log_files(
        self, write: Callable[[Path], object], describe: Callable[[Path, int, float], Record]
    ) -> None:
        """Have `write` fill a new folder of the run, then log `describe(folder, step, time)`."""

    def lead_value(self, topic: str, value: float) -> float | None:
        """Return what rank zero gives in the same call, so that all ranks decide alike.

        Other ranks wait for it, so do not call this in every step. They get None after a minute.
        """

    def notice(self, source: str, message: str) -> None:
        """Warn once, and keep the warning in the run."""

    def checkpoints(self) -> Checkpoints: ...

    def best_weights(self) -> Values | None:
        """Return what the best checkpoint changes in the model's state dict, if anything."""

    def export(self, folder: Path) -> None:
        """Add whatever else the framework needs for prediction to a saved model."""

    def set_rates(self, rates: Sequence[float]) -> None:
        """Set a rate for each parameter group, optimizer after optimizer."""

    def stop(self, reason: str | None = None, failed: bool = False) -> None:
        """End the fit before its next batch or evaluation, on every rank, and keep the reason."""

    def snapshot(self) -> Snapshot:
        """Copy the training state to the host. Its `restore()` brings that state back."""

    def run_quietly(self, feed: MakeFeed, undo: Snapshot, /, *args: Any, **kwargs: Any) -> None:
        """Train on `feed(loader)` until stopped, with no user callback, scheduler or evaluation.

        Whatever this changes besides the random state must first be given to `undo`.
        """
