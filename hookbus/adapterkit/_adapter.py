"""The base of every adapter: all of `Loop` that does not depend on the framework."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookbus._session.entries import Entry
from hookbus.adapterkit._events import Events
from hookbus.errors import SetupError
from hookbus.loop import Checkpoints, MakeFeed, Phase, Values
from hookbus.torchkit import _optimizers as optimizers
from hookbus.torchkit._snapshot import Snapshot
from hookbus.torchkit._tensors import HostCopy, is_tensor

if TYPE_CHECKING:
    from hookbus.bus import Bus

# The trainer owns its adapter, and a bus must not keep a dropped trainer's model in memory.
_attached: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()


def attached_to(trainer: object) -> Adapter | None:
    return _attached.get(id(trainer))


class Relay:
    """A base for the objects whose guarded methods a trainer calls on an adapter's behalf."""

    def __init__(self, loop: Adapter) -> None:
        self.loop = loop

    def fault(self, where: str, error: Exception) -> None:
        self.loop.fault(where, error)


class Adapter(ABC):
    """Maps one framework onto the canonical events, by calling the methods of `self.events`.

    The keyword arguments of a subclass's constructor are the options of `Bus.wrap`.
    """

    framework: str
    loss_advice = 'Return it from the training step, alone or as {"loss": loss}.'
    """Ends the warning about a step whose loss cannot be found."""
    size_advice = "Use a DataLoader with a batch_size, or put the samples on the first axis."
    """Ends the warning about evaluation batches whose size is unclear."""
    export_packages: Collection[str] = ()
    bus: Bus
    options: Mapping[str, Any]

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    # What each adapter supplies.

    @classmethod
    @abstractmethod
    def accepts(cls, trainer: object) -> bool: ...

    @abstractmethod
    def attach(self, cleanup: ExitStack) -> None:
        """Hook into the trainer, and tell `cleanup` how to come out again."""

    @property
    @abstractmethod
    def model(self) -> Any: ...

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Any]: ...

    # What an adapter may supply.

    def position(self) -> int | None:
        """The framework's own counter that checkpoints restore, with this batch counted."""
        return None

    def accumulation(self) -> int:
        """Batches in one update, as far as the framework tells."""
        return 1

    def planned_updates(self, epoch_length: int | None) -> int | None:
        """The length of the real fit, if the trainer knows it."""
        return None

    def describe(self) -> Values:
        return {}

    def class_names(self) -> Sequence[str]:
        """The names of the classes, for the elements of a per-class score."""
        return ()

    def checkpoints(self) -> Checkpoints:
        return Checkpoints()

    def best_weights(self) -> Values | None:
        return None

    def export(self, folder: Path) -> None:
        return None

    def run_quietly(self, feed: MakeFeed, undo: Snapshot, /, *args: Any, **kwargs: Any) -> None:
        raise SetupError(f"find_lr needs {type(self).__name__} to implement run_quietly.")

    def training_state(self) -> Sequence[object]:
        """What training changes besides the model and optimizers, such as a loss scaler."""
        return ()

    # Right for torch optimizers.

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        return optimizers.hyperparameters(optimizer)

    def schedulers(self) -> Mapping[str, Collection[str]]:
        return optimizers.describe_schedulers(optimizers.any_schedulers(self.optimizers))

    def peak_rates(self) -> list[float]:
        """The rate that each group was configured with, wherever its schedule is now."""
        return optimizers.peak_rates(self.optimizers)

    def set_rates(self, rates: Sequence[float]) -> None:
        optimizers.set_rates(self.optimizers, rates)

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        """Make later fits peak at `rates`. `searched` is what the search found configured."""
        optimizers.rescale(self.optimizers, rates)

    # The same for all.

    @functools.cached_property
    def events(self) -> Events:
        return Events(self)

    @property
    def step(self) -> int:
        return self.bus.session.recorder.step

    @property
    def phase(self) -> Phase:
        return self.events.phase

    @property
    def evaluating(self) -> bool:
        return self.events.evaluating

    @property
    def epoch(self) -> int:
        return self.events.epoch

    @property
    def fit(self) -> int:
        return self.events.fit

    @property
    def loss(self) -> Any:
        return self.events.loss

    @property
    def grad_scale(self) -> Any:
        return self.events.grad_scale

    @property
    def updating_optimizers(self) -> Sequence[Any]:
        return self.events.updating_optimizers

    @property
    def stopping(self) -> bool:
        """Set by `stop`. The adapter ends the fit when it sees this after a batch."""
        return self.events.stopping

    def stop(self) -> None:
        self.events.stop()

    def fault(self, where: str, error: Exception) -> None:
        """Report an exception in this adapter. Training goes on, unless the bus is strict."""
        self.bus.session.faults.report(f"{type(self).__name__}.{where.lstrip('_')}", error)

    def notice(self, source: str, message: str) -> None:
        self.bus.session.faults.notice(source, message)

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.keep(self.model, *self.optimizers, *self.training_state())
        return snapshot

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Attach for one quiet run. Do this after giving `undo` what attaching changes."""
        with ExitStack() as cleanup:
            self.attach(cleanup)
            yield

    def connect(self, bus: Bus, options: Mapping[str, Any]) -> None:
        self.bus, self.options, self._cleanup = bus, options, ExitStack()
        self.attach(self._cleanup)
        bus.loops.add(self)
        _attached[id(self.trainer)] = self

    def disconnect(self, error: BaseException | None = None) -> None:
        self.bus.loops.discard(self)
        _attached.pop(id(self.trainer), None)
        with self._cleanup:
            self.events.fit_end(error if self.events.in_fit else None)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Come out of the trainer for a while, without ending anything."""
        self._cleanup.close()
        try:
            with self.events.paused():
                yield
        finally:
            self.connect(self.bus, self.options)

    @contextmanager
    def guarded(self, source: str) -> Iterator[None]:
        """Treat an exception in this block as a fault in logging, which training goes past."""
        try:
            yield
        except Exception as error:
            self.bus.session.faults.report(source, error)

    def log_later(self, values: Values, finish: Callable[[dict[str, Any], int], Values]) -> None:
        recorder = self.bus.session.recorder
        if recorder.writer is None:
            return
        arrived, copies = dict(values), {}
        for name, value in arrived.items():
            if type(value) is not float and is_tensor(value):
                copies[name] = HostCopy(value)

        def build(step: int, time: float) -> Any:
            for name, copy in copies.items():
                arrived[name] = copy.result()
            return Entry(finish(arrived, step)).records(step, time, recorder.writer)

        recorder.submit(build, [*copies.values()], from_plugin=True)

    def log_gathered(
        self, topic: str, values: Values, finish: Callable[[list[dict[str, Any]], int], Values]
    ) -> None:
        if (exchange := self.events.exchange) is None:
            return self.log_later(values, lambda own, step: finish([own], step))
        gathered = exchange.gather(topic, self.events.steps_begun, values)
        recorder = self.bus.session.recorder

        def build(step: int, time: float) -> Any:
            return Entry(finish(gathered.result(), step)).records(step, time, recorder.writer)

        if recorder.writer is not None:
            recorder.submit(build, [gathered], from_plugin=True)

    def __getstate__(self) -> dict[str, Any]:
        # For ranks that are spawned with a pickle of the trainer.
        return {k: v for k, v in vars(self).items() if k not in ("events", "_cleanup")}
