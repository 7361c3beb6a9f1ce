"""Turns what an adapter reports into the canonical hooks, closing whatever is left open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hookbus._discovery.registration import hook_names
from hookbus._session.history import Marker
from hookbus._session.lifetime import fit_status
from hookbus._session.metric_names import LOSS as LOSS_NAME
from hookbus._session.metric_names import Source
from hookbus.adapterkit._evaluation import Evaluation
from hookbus.adapterkit._guard import guarded
from hookbus.adapterkit._health import Health
from hookbus.adapterkit._reports import Reports
from hookbus.adapterkit._resuming import Start, restored_start
from hookbus.adapterkit._steps import LOSS, Numbers, Steps
from hookbus.adapterkit._updates import UpdateWatcher
from hookbus.adapterkit._values import Sorter, describe
from hookbus.errors import FitRetried
from hookbus.hookspecs import LifecycleHooks
from hookbus.loop import Phase, Values
from hookbus.torchkit import _ranks as distributed
from hookbus.torchkit._tensors import as_number

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter

_unfinished: set[Events] = set()
"""Keeps a dropped trainer until its bus has ended its fit."""


class _Hooks:
    """A hook that nobody implements costs one empty call, not a trip through pluggy."""

    def __init__(self, relay: Any) -> None:
        for name in hook_names(LifecycleHooks):
            caller = getattr(relay, name)
            setattr(self, name, caller if caller.get_hookimpls() else lambda **_: None)


@dataclass(slots=True)
class _Batch:
    data: Any
    loader: str | None = None
    implicit: bool = False
    """Started for an update that came between batches, and ended with it."""


class Events:
    """Owns the state of one trainer's loop.

    No method raises, unless the bus is strict. Any `*_end` does nothing if its scope is not open.
    """

    def __init__(self, loop: Adapter) -> None:
        self.phase: Phase = "train"
        self.in_epoch = self.in_update = self.evaluating = self.stopping = False
        self.fit = self.epoch = 0
        self.loss: Any = None
        self.grad_scale: Any = 1.0
        self.exchange: distributed.Exchange | None = None
        self._loop = loop
        self._hook: Any = _Hooks(loop.bus.hook)
        self._reports = Reports(loop, self._hook)
        self._numbers = Sorter(loop.class_names, self._refuse, media=False)
        self._results = Sorter(loop.class_names, self._refuse, media=True)
        self._steps: Steps | None = None
        self._watcher: UpdateWatcher | None = None
        self._evaluation = Evaluation()
        self._batch: _Batch | None = None
        self._interrupted: _Batch | None = None
        """The training batch that the evaluation came in the middle of."""
        self._start = Start(0, 0)
        self._position: int | None = None
        self._step_names: dict[str, str] = {}
        self._had_loss = self._had_metrics = False

    @property
    def in_fit(self) -> bool:
        return self._steps is not None

    @property
    def in_batch(self) -> bool:
        return self._batch is not None

    @property
    def updated(self) -> bool:
        """Whether the open training batch has made an update."""
        return self._steps is not None and self._steps.applied

    @property
    def steps_begun(self) -> int:
        return self._steps.begun if self._steps else 0

    @property
    def updating_optimizers(self) -> Sequence[Any]:
        return self._watcher.optimizers.current if self._watcher else self._loop.optimizers

    def fault(self, where: str, error: Exception) -> None:
        self._loop.fault(where, error)

    def _refuse(self, message: str) -> None:
        self._loop.notice(type(self._loop).__name__, message)

    def stop(self) -> None:
        self.stopping = True

    # Fits.

    @guarded
    def fit_start(
        self, position: int = 0, steps: int | None = 0, saved: Mapping[str, Any] | None = None
    ) -> None:
        """Start a fit, whose model and optimizers exist.

        Args:
            position: The framework's own counter now. Above 0, a checkpoint has been restored.
            steps: The updates that this stands for, or None if `position` counts batches and the
                batches in an update are unknown.
            saved: What `state_dict` gave when that checkpoint was written.
        """
        self.fit_end()
        loop = self._loop
        session = loop.bus.enter_training()
        recorder = self._recorder = session.recorder
        if saved or (position and position != self._position):
            with loop.guarded("finding a checkpoint's step"):
                self._start = restored_start(session, position, steps, saved)
                recorder.move_to(self._start.step)
        else:
            first_epoch = self._start.first_epoch if position else session.history.epochs
            self._start = Start(recorder.step, first_epoch)
        self.fit, self.epoch = session.history.begin_fit(), self._start.first_epoch
        self.stopping = self._had_loss = self._had_metrics = False
        self._health = Health(self._refuse, lambda: recorder.step)
        marker = Marker(self.fit, self.epoch, position)
        self._steps = Steps(recorder, marker, self._health, self._end_step)
        _unfinished.add(self)
        self._watch()
        if dist := distributed.process_group():
            with loop.guarded("the exchange between ranks"):
                self.exchange = distributed.Exchange(dist, recorder.step, session.faults.report)
        self._hook.fit_start(loop=loop)

    @guarded
    def _watch(self) -> None:
        if "torch" in sys.modules:
            self._watcher = UpdateWatcher(self._loop, self)
            self._watcher.start()

    @guarded
    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.stop()

    @guarded
    def fit_end(self, error: BaseException | None = None) -> None:
        loop, steps = self._loop, self._steps
        self.evaluation_end()
        if steps is None:
            if error is not None:  # It failed while setting up.
                loop.bus.last_fit = fit_status(error)
            return
        with ExitStack() as finish:
            finish.callback(self._leave_fit, error)
            self.epoch_end()
            self._recorder.drain(wait=True)
            if error is None:
                self._check_fit(steps)
            self._hook.fit_end(loop=loop, error=error)

    @guarded
    def _check_fit(self, steps: Steps) -> None:
        self._health.fit_finished(steps.batches)
        watcher = self._watcher
        if watcher and watcher.saw_any and not watcher.saw_declared and self._loop.optimizers:
            self._refuse(
                "the optimizer that was given never stepped. The updates that are logged are "
                "those of another, which does train the model."
            )
        if steps.begun and not (self._had_loss or self._had_metrics):
            self._refuse(
                f"no step had a loss, so there is no {LOSS_NAME}. {self._loop.loss_advice}"
            )

    def _leave_fit(self, error: BaseException | None) -> None:
        exchange, self.exchange, self._steps = self.exchange, None, None
        self._stop_watching()
        _unfinished.discard(self)
        if not isinstance(error, FitRetried):
            self._loop.bus.last_fit = fit_status(error)
        if exchange is not None:
            exchange.close()
        self._position = self._loop.position()

    @guarded
    def fit_retried(self) -> None:
        """End a fit that the framework has given up, and is about to start again."""
        if self.in_fit:
            self.fit_end(FitRetried("The trainer gave this attempt up."))
            self._position = None
            if self._loop.step == self._start.step:
                self._loop.bus.session.history.forget_fit(self._start.first_epoch)

    @contextmanager
    def ending_fit(self) -> Iterator[None]:
        """End the fit with this block, for a framework whose fit says nothing when it fails."""
        try:
            yield
        except BaseException as error:
            self.fit_end(error)
            raise
        self.fit_end()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the updates that are made in this block."""
        self._stop_watching()
        try:
            yield
        finally:
            if self.in_fit:
                self._watch()

    @guarded
    def state_dict(self) -> dict[str, Any]:
        """Return plain data to keep in the framework's checkpoint, for `fit_start` to resume."""
        bus = self._loop.bus
        bus.session.recorder.drain(wait=True)
        return {"run": bus.id, "step": self._loop.step, "first_epoch": self._start.first_epoch}

    # Epochs and evaluations.

    @guarded
    def epoch_start(self, index: int) -> None:
        """Start an epoch. `index` counts this fit's epochs from 0."""
        self.epoch_end()
        self.in_epoch, self.epoch = True, self._start.first_epoch + index
        self._loop.bus.session.history.begin_epoch(self.epoch)
        self._hook.epoch_start(loop=self._loop)

    @guarded
    def epoch_end(self) -> None:
        self.evaluation_end()
        self.batch_end()
        was_open, self.in_epoch = self.in_epoch, False
        self._reports.release()
        if was_open:
            self._hook.epoch_end(loop=self._loop)

    @guarded
    def evaluation_start(self, phase: Phase = "val", data: Any = None) -> None:
        """Start an evaluation. `data` is its loader, which may know the size of each batch."""
        self.evaluation_end()
        self._interrupted, self._batch = self._batch, None
        self.phase, self.evaluating = phase, True
        self._evaluation = Evaluation(data)
        self._loop.bus.enter_training()
        self._hook.evaluation_start(loop=self._loop)

    @guarded
    def evaluation_end(self, complete: bool = False) -> None:
        """End an evaluation. A `complete` one reports the means of what its batches recorded."""
        if not self.evaluating:
            return
        try:
            self.batch_end()
            for loader in self._evaluation.loaders if complete else ():
                self.report({}, loader)
            self._hook.evaluation_end(loop=self._loop)
        finally:
            self.phase, self.evaluating, self._evaluation = "train", False, Evaluation()
            self._batch, self._interrupted = self._interrupted, None
            if not self.in_fit:
                self._loop.bus.session.recorder.drain(wait=True)

    @guarded
    def report(self, metrics: Values, loader: str | None = None) -> None:
        """Log the results of an evaluation or a training epoch, in place of batch means."""
        found = self._results.sort(metrics)
        if self.evaluating:
            self.batch_end()
            means, clear = self._evaluation.take(loader)
            if not clear and means.keys() - found.keys():
                self._refuse(
                    "the size of the evaluation batches is unclear, so their means may be weighted "
                    f"wrongly. {self._loop.size_advice}"
                )
            found = {**means, **found}
        self._add_report(found, (self.phase, "eval" if self.evaluating else "epoch", loader), None)

    @guarded
    def log(
        self,
        values: Values,
        phase: Phase | None = None,
        loader: str | None = None,
        step: int | None = None,
    ) -> None:
        """Log what the framework's own logger is given. Without a phase, the names are kept."""
        source: Source = "eval" if self.evaluating and phase == self.phase == "train" else "logged"
        self._add_report(self._results.sort(values), phase and (phase, source, loader), step)

    def _add_report(
        self, found: Values, named: tuple[Phase, Source, str | None] | None, step: int | None
    ) -> None:
        self._loop.bus.enter_training()
        hold = self.in_batch and self.in_fit and not self.evaluating and step is None
        self._reports.add(found, named, step, hold)

    @guarded
    def supplement(self, choose: Callable[[Mapping[str, float]], Values]) -> None:
        """Log what `choose` returns, given the scalars that the latest step has logged already."""
        self._loop.bus.enter_training()
        self._reports.supplement(choose)

    # Batches.

    @guarded
    def batch_start(self, batch: Any, loader: str | None = None) -> None:
        if self._batch is not None:
            self.batch_end()
        self._batch = _Batch(batch, loader)
        if self._watcher is not None and not self.evaluating:
            self._watcher.batch_started()
        self._hook.batch_start(loop=self._loop, batch=batch)

    @guarded
    def record(
        self,
        loss: Any = None,
        metrics: Mapping[Any, Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Take this batch's loss, neither scaled nor divided, and the user's other numbers."""
        numbers: dict[Any, Any] = self._numbers.sort(metrics) if metrics else {}
        if loss is not None:
            if (number := loss if type(loss) is float else as_number(loss)) is None:
                self._refuse(f"the loss is left out, because it is {describe(loss)}, not a number.")
            else:
                numbers["loss" if self.evaluating else LOSS] = number
        if self.evaluating:
            self._evaluation.record(numbers, batch_size)
        elif self._steps is not None:
            self._steps.record(numbers)

    @guarded
    def batch_end(self, output: Any = None) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        if self.evaluating:
            self._end_evaluation_batch(batch)
        elif self._steps is not None:
            self._end_training_batch(self._steps, output)
        self._hook.batch_end(loop=self._loop, batch=batch.data, output=output)

    @guarded
    def _end_evaluation_batch(self, batch: _Batch) -> None:
        self._evaluation.end_batch(batch.data, batch.loader)

    @guarded
    def _end_training_batch(self, steps: Steps, output: Any) -> None:
        self.in_update, updated = False, steps.applied
        gone = self._watcher.gradients_are_gone if self._watcher else bool
        if not steps.end_batch(self._loop.position(), gone):
            self._health.batch_passed(steps.batches)
        elif self._reports.held:
            self._reports.release()
        if updated and not self._had_loss and output is not None:
            self._had_metrics = True  # Or the step had an output, which is judged at once.
            self._report_missing_loss(output)

    def _report_missing_loss(self, output: Any) -> None:
        if not isinstance(output, Mapping):
            found = describe(output)
        elif output:
            found = f"a dict of {', '.join(map(repr, list(output)[:10]))}"
        else:
            return
        self._had_loss = True  # Or has been told that it has none.
        self._refuse(
            f"the step's output is {found}, with no loss to be recognised, so there is no "
            f"{LOSS_NAME}. {self._loop.loss_advice}"
        )

    def _end_step(self, numbers: Numbers) -> None:
        metrics: dict[Any, Any] = numbers
        loss = self.loss = numbers.pop(LOSS, None)
        names = self._step_names
        values = {names.get(name) or self._step_name(name): v for name, v in metrics.items()}
        if loss is not None:
            values[LOSS_NAME], self._had_loss = loss, True
        elif metrics:
            self._had_metrics = True
        self._hook.step_end(loop=self._loop, values=values, metrics=metrics)

    def _step_name(self, name: str) -> str:
        self._step_names[name] = self._loop.bus.session.names.name("train", "step", name)
        return self._step_names[name]

    # Updates. These are called for you with any optimizer that has `param_groups` and `step`.

    @guarded
    def clipping(self, gradients: Sequence[Any]) -> None:
        """Say that these gradients are about to be clipped."""
        if (steps := self._steps) and self.in_batch and not self.evaluating:
            joins = steps.is_open and len(self.updating_optimizers) > 1
            step = self._loop.step + (not joins)
            self._hook.clip_before(loop=self._loop, gradients=gradients, step=step)

    @guarded
    def update_start(self, optimizer: Any, overflow: Any = None, grad_scale: Any = 1.0) -> None:
        """Say that an optimizer is about to update. `overflow` is a flag still on its GPU."""
        steps = self._steps
        if steps is None or self.evaluating:
            return  # Adapting at test time is not a training step.
        if self._batch is None:
            self.batch_start(None)
            self._batch = _Batch(None, implicit=True)
        if not steps.begun:
            self._correct_start(steps)
        steps.start_update(overflow, alone=len(self.updating_optimizers) == 1)
        self.in_update, self.grad_scale = True, grad_scale
        self._recorder.depend_on(steps.doubt)
        try:
            self._hook.optimizer_before(loop=self._loop, optimizer=optimizer)
        finally:
            self.grad_scale = 1.0
            self._recorder.depend_on(None)

    @guarded
    def _correct_start(self, steps: Steps) -> None:
        if self._start.guessed_from:
            step = self._start.corrected(steps.batches + 1, self.updating_optimizers)
            self._recorder.move_to(step)
        elif self.exchange is not None and not distributed.is_lead():
            self._recorder.move_to(self.exchange.lead_step() or 0)

    @guarded
    def update_end(self, optimizer: Any, rates: Sequence[Any] | None = None) -> None:
        """Say that it has updated. `rates` are for an optimizer that chooses its own."""
        steps = self._steps
        if steps is None or not self.in_update:
            return
        self.in_update = False
        steps.end_update()
        self._recorder.depend_on(steps.doubt)
        try:
            self._hook.optimizer_after(loop=self._loop, optimizer=optimizer, rates=rates)
        finally:
            self._recorder.depend_on(None)
        if self._batch is not None and self._batch.implicit:
            self.batch_end()

    @guarded
    def update_skipped(self) -> None:
        """Say that this batch's gradients, and those accumulated before it, are thrown away."""
        if self._steps is not None and not self.evaluating:
            self._steps.skip()

    @guarded
    def discard_window(self) -> None:
        """Say that the gradients of the batches before this one were thrown away."""
        if self._steps is not None:
            self._steps.discard_window()
