"""The contract between hookbus and one framework."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookbus import torchkit
from hookbus.adapterkit._live_loop import LiveLoop
from hookbus.errors import SetupError
from hookbus.loop import Checkpoints, MakeFeed, Values
from hookbus.torchkit import Snapshot

if TYPE_CHECKING:
    from hookbus.adapterkit._search import RateSearch


class Adapter(LiveLoop, ABC):
    """Maps one framework onto the canonical events, by calling the methods of `self.events`.

    The keyword arguments of a subclass's constructor are the options of `Bus.wrap`. The defaults
    below suit a torch model with torch optimizers.
    """

    framework: str
    loss_advice = 'Return it from the training step, alone or as {"loss": loss}.'
    """Ends the warning about a step whose loss cannot be found."""
    size_advice = "Use a DataLoader with a batch_size, or put the samples on the first axis."
    """Ends the warning about evaluation batches whose size is unclear."""
    export_packages: Collection[str] = ()

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    # What each adapter supplies.

    @classmethod
    @abstractmethod
    def accepts(cls, trainer: object) -> bool:
        """Say whether this is the adapter's kind of trainer."""

    @abstractmethod
    def attach(self, cleanup: ExitStack) -> None:
        """Hook into the trainer, and tell `cleanup` how to come out again."""

    @property
    @abstractmethod
    def model(self) -> Any: ...

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Any]: ...

    # What an adapter may supply. `Loop` describes those that plugins call.

    def position(self) -> int | None:
        """Return the framework's own counter that checkpoints restore, with this batch counted."""
        return None

    def accumulation(self) -> int:
        """Return the batches in one update, as far as the framework tells."""
        return 1

    def class_names(self) -> Sequence[str]:
        """Return the names of the classes, for the elements of a per-class score."""
        return ()

    def describe(self) -> Values:
        return {}

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return torchkit.named_parameters(self.model)

    def named_gradients(self) -> Iterator[tuple[str, Any]]:
        found = ((name, getattr(p, "grad", None)) for name, p in self.named_parameters())
        return ((name, gradient) for name, gradient in found if gradient is not None)

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        return torchkit.hyperparameters(optimizer)

    def schedulers(self) -> Mapping[str, Collection[str]]:
        return torchkit.describe_schedulers(torchkit.any_schedulers(self.optimizers))

    def set_rates(self, rates: Sequence[float]) -> None:
        torchkit.set_rates(self.optimizers, rates)

    def checkpoints(self) -> Checkpoints:
        return Checkpoints()

    def best_weights(self) -> Values | None:
        return None

    def export(self, folder: Path) -> None:
        return None

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.keep(self.model, *self.optimizers, *self.training_state())
        return snapshot

    def training_state(self) -> Sequence[object]:
        """Return what training changes besides the model and optimizers, such as a loss scaler."""
        return ()

    # For `find_lr`, an adapter supplies one of the first two.

    def rate_search(self) -> RateSearch | None:
        """Return a new object that runs one search."""
        return None

    def run_quietly(self, feed: MakeFeed, undo: Snapshot, /, *args: Any, **kwargs: Any) -> None:
        if (search := self.rate_search()) is None:
            raise SetupError(f"find_lr needs {type(self).__name__} to implement run_quietly.")
        search.run(feed, undo, *args, **kwargs)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Attach for one quiet run. Do this after giving `undo` what attaching changes."""
        with ExitStack() as cleanup:
            self.attach(cleanup)
            yield

    # A name that is taken by accident would break logging far from its cause.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            is_method = callable(value) or isinstance(value, classmethod | staticmethod)
            if name in _OWNED or (name in _METHODS and not is_method):
                raise _shadowing(cls, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWNED or (name in _METHODS and not callable(value)):
            raise _shadowing(type(self), name)
        super().__setattr__(name, value)


_OWNED = frozenset(
    {name for name in vars(LiveLoop) if not name.startswith("__") and name != "stop"}
    | {*LiveLoop.__annotations__, "_attachment", "listening"}
)
_METHODS = {"stop", *(name for name, value in vars(Adapter).items() if inspect.isfunction(value))}


def _shadowing(cls: type, name: str) -> SetupError:
    use = "a method that it calls" if name in _METHODS - _OWNED else "its own"
    return SetupError(
        f"{cls.__name__}.{name} hides hookbus.Adapter.{name}, which is {use}. "
        "Give yours another name."
    )
