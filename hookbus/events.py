"""Turns what an adapter reports into the canonical hooks, closing whatever is left open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hookbus import distributed
from hookbus.history import Marker, find_checkpoint
from hookbus.hookspecs import LifecycleHooks
from hookbus.lifetime import fit_status
from hookbus.loop import Phase, Values
from hookbus.means import Means
from hookbus.recorder import Doubt
from hookbus.registration import hook_names
from hookbus.tensors import HostCopy, as_number, batch_size, numbers_in
from hookbus.updates import UpdateWatcher

if TYPE_CHECKING:
    from hookbus.adapter import Adapter

_LOSS = None
"""The loss's key among a batch's numbers. No name of the user's can equal it."""
_LOSS_NAMES = ("loss", "train_loss", "train/loss")
_unfinished: set[Events] = set()
"""Keeps a dropped trainer until its bus has ended its fit."""


class _Hooks:
    """A hook that nobody implements costs one empty call, not a trip through pluggy."""

    def __init__(self, relay: Any) -> None:
        for name in hook_names(LifecycleHooks):
            caller = getattr(relay, name)
            setattr(self, name, caller if caller.get_hookimpls() else lambda **_: None)


class Events:
    """Any `*_end` may be called when its scope is not open, and then does nothing."""

    def __init__(self, loop: Adapter) -> None:
        self._loop = loop
        self._hook: Any = _Hooks(loop.bus.hook)
        self.in_fit = self.in_epoch = self.in_batch = False
        self.updates = 0
        """Updates begun in this fit. Unlike the step, the same on all ranks at all times."""
        self.exchange: distributed.Exchange | None = None
        self._watcher: UpdateWatcher | None = None
        self._first_epoch = 0
        self._position: int | None = None
        self._batches = 0
        self._batch: Any = None
        self._numbers: dict[str | None, Any] = {}
        self._window = Means()
        self._evaluation: defaultdict[str | None, Means] = defaultdict(Means)
        self._loader: str | None = None
        self._begun = self._applied = self._skipped = self._implicit_batch = False
        self._doubt: Doubt | None = None

    def fit_start(self, position: int = 0, steps: int = 0) -> None:
        """`position` is the framework's counter now, and `steps` its idea of the updates made."""
        self.fit_end()
        loop = self._loop
        session = loop.bus.enter_training()
        self._recorder, history = session.recorder, session.history
        if not position:
            self._first_epoch = history.epochs
        elif position != self._position:
            with loop.guarded("finding a checkpoint's step"):
                self._restore(position, steps)
        loop.fit = history.fits = history.fits + 1
        loop.phase, loop.stopping, loop.epoch = "train", False, self._first_epoch
        self._marker = Marker(loop.fit, self._first_epoch, position)
        self.in_fit, self.updates, self._batches = True, 0, 0
        _unfinished.add(self)
        self._watch()
        if dist := distributed.process_group():
            with loop.guarded("the exchange between ranks"):
                self.exchange = distributed.Exchange(dist, self._recorder.step, session.fault)
        self._hook.fit_start(loop=loop)

    def _restore(self, position: int, steps: int) -> None:
        recorder = self._recorder
        found = find_checkpoint(recorder.writer.folder, position) if recorder.writer else None
        recorder.step, self._first_epoch = found or (max(steps, recorder.step), 0)

    def _watch(self) -> None:
        if self._watcher is not None:
            self._watcher.remove()
        hookable = [o for o in self._loop.optimizers if hasattr(o, "register_step_pre_hook")]
        self._watcher = UpdateWatcher(self, hookable) if hookable else None

    def fit_end(self, error: BaseException | None = None) -> None:
        loop = self._loop
        self.evaluation_end()
        if not self.in_fit:
            if error is not None:  # It failed while setting up.
                loop.bus.last_fit = fit_status(error)
            return
        try:
            self.epoch_end()
            self._recorder.drain(wait=True)
            self._hook.fit_end(loop=loop, error=error)
            if error is None and self._batches > 64 * loop.accumulation() and not self.updates:
                problem = RuntimeError("it never stepped. Is it the one that trains the model?")
                loop.bus.session.fault("watching the optimizer", problem)
        finally:
            self.in_fit, self._position = False, loop.position()
            loop.bus.last_fit = fit_status(error)
            _unfinished.discard(self)
            self._window.take()
            if self._watcher is not None:
                self._watcher.remove()
            if self.exchange is not None:
                self.exchange.close()
            self._watcher = self.exchange = None

    @contextmanager
    def ending_fit(self) -> Iterator[None]:
        """For a framework whose fit call says nothing when it fails."""
        try:
            yield
        except BaseException as error:
            self.fit_end(error)
            raise
        self.fit_end()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._watcher is not None:
            self._watcher.remove()
        try:
            yield
        finally:
            if self.in_fit:
                self._watch()

    def epoch_start(self, index: int) -> None:
        """`index` counts this fit's epochs from 0."""
        self.epoch_end()
        loop = self._loop
        loop.epoch = self._first_epoch + index
        loop.bus.session.history.epochs = loop.epoch + 1
        if self._watcher is not None and self._watcher.optimizers != list(loop.optimizers):
            self._watch()
        self.in_epoch = True
        self._hook.epoch_start(loop=loop)

    def epoch_end(self) -> None:
        self.evaluation_end()
        self.batch_end()
        if self.in_epoch:
            self.in_epoch = False
            self._hook.epoch_end(loop=self._loop)

    def evaluation_start(self, phase: Phase = "val") -> None:
        self.evaluation_end()
        self.batch_end()
        loop = self._loop
        loop.bus.enter_training()
        loop.phase, loop.evaluating = phase, True
        self._hook.evaluation_start(loop=loop)

    def report(self, metrics: Values, loader: str | None = None) -> None:
        """The results of an evaluation or a training epoch. They replace batch means by name."""
        self.batch_end()
        numbers = {**self._evaluation.pop(loader, Means()).take(), **numbers_in(metrics)}
        if numbers:
            self._hook.metrics_reported(loop=self._loop, metrics=numbers, loader=loader)

    def evaluation_end(self, complete: bool = False) -> None:
        """A `complete` evaluation reports the means of what its batches recorded."""
        loop = self._loop
        if loop.evaluating:
            try:
                self.batch_end()
                for loader in list(self._evaluation) if complete else ():
                    self.report({}, loader)
                self._hook.evaluation_end(loop=loop)
            finally:
                self._evaluation.clear()
                loop.phase, loop.evaluating = "train", False
                if not self.in_fit:
                    loop.bus.session.recorder.drain(wait=True)

    def batch_start(self, batch: Any, loader: str | None = None) -> None:
        if self.in_batch:
            self.batch_end()
        self.in_batch, self._batch, self._loader = True, batch, loader
        if self._watcher is not None:
            self._watcher.batch_started()
        self._hook.batch_start(loop=self._loop, batch=batch)

    def record(self, loss: Any = None, metrics: Mapping[Any, Any] | None = None) -> None:
        """This batch's loss, neither scaled nor divided, and the user's numbers."""
        if loss is not None and (number := as_number(loss)) is not None:
            self._numbers["loss" if self._loop.evaluating else _LOSS] = number
        if metrics:
            self._numbers.update(numbers_in(metrics))

    def batch_end(self, output: Any = None) -> None:
        if not self.in_batch:
            return
        batch, numbers = self._batch, self._numbers
        self.in_batch, self._batch, self._numbers = False, None, {}
        if not self._loop.evaluating:
            self._end_training_batch(numbers)
        elif numbers:
            self._evaluation[self._loader].add(numbers, batch_size(batch) or 1)
        self._hook.batch_end(loop=self._loop, batch=batch, output=output)

    def _end_training_batch(self, numbers: dict[str | None, Any]) -> None:
        begun, applied, skipped, doubt = self._begun, self._applied, self._skipped, self._doubt
        self._begun = self._applied = self._skipped = False
        self._doubt = None
        self._batches += 1
        if _LOSS not in numbers:
            for name in _LOSS_NAMES:
                if name in numbers:
                    numbers[_LOSS] = numbers.pop(name)
                    break
        try:
            if applied:
                self._end_step(numbers, doubt)
            elif begun and doubt is None:
                self._recorder.step -= 1  # The optimizer raised.
            elif skipped or (self._watcher and self._watcher.batch_ended_without_update()):
                self._window.take()
            else:
                self._window.add(numbers)
        finally:
            if doubt is not None:
                doubt.complete = True

    def _end_step(self, numbers: dict[str | None, Any], doubt: Doubt | None) -> None:
        loop, recorder = self._loop, self._recorder
        if self._window:
            self._window.add(numbers)
            numbers = self._window.take()
        loop.loss = numbers.pop(_LOSS, None)
        marker, position = self._marker, loop.position() or self._batches
        recorder.doubt, recorder.in_step_end = doubt, True
        try:
            if not (recorder.idle and marker.keeps_pace(position)):
                recorder.submit(lambda step, time: marker.advance(position, step, time))
            self._hook.step_end(loop=loop, metrics=numbers)
        finally:
            recorder.end_step()

    def update_start(self, optimizer: Any, overflow: Any = None, grad_scale: Any = 1.0) -> None:
        """Called for you with a torch optimizer. `overflow` is a flag that is still on its GPU."""
        loop, recorder = self._loop, self._recorder
        if loop.evaluating:
            return  # Adapting at test time is not a training step.
        if not self.in_batch:
            self.batch_start(None)
            self._implicit_batch = True
        if not self._begun:
            if self.exchange is not None and not self.updates and not distributed.is_lead():
                with loop.guarded("the exchange between ranks"):
                    recorder.step = self.exchange.lead_step() or 0
            self._begun, self.updates = True, self.updates + 1
            with recorder.lock:
                recorder.step += 1
            if overflow is not None:
                self._doubt = Doubt()
                recorder.suspect(self._doubt)
        if self._doubt is not None and overflow is not None:
            self._doubt.overflows.append(HostCopy(overflow))
        elif self._doubt is not None:
            self._doubt.certain = True
        loop.grad_scale, recorder.doubt = grad_scale, self._doubt
        try:
            self._hook.optimizer_before(loop=loop, optimizer=optimizer)
        finally:
            loop.grad_scale, recorder.doubt = 1.0, None

    def update_end(self, optimizer: Any) -> None:
        if not self._begun:
            return
        self._applied, self._recorder.doubt = True, self._doubt
        try:
            self._hook.optimizer_after(loop=self._loop, optimizer=optimizer)
        finally:
            self._recorder.doubt = None
        if self._implicit_batch:
            self._implicit_batch = False
            self.batch_end()

    def update_skipped(self) -> None:
        """This batch's gradients, and those accumulated before it, are thrown away."""
        self._skipped = True

    def discard_window(self) -> None:
        """The gradients of the batches before this one were thrown away."""
        self._window.take()
