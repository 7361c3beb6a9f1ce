"""Turns what an adapter reports into the canonical hooks, closing whatever is left open."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hookbus._session.entries import checked_tags
from hookbus._session.metric_names import Source
from hookbus._session.session import Session
from hookbus.adapterkit._evaluation import Evaluation
from hookbus.adapterkit._fit import Fit
from hookbus.adapterkit._guard import guarded
from hookbus.adapterkit._reports import Naming, Reports
from hookbus.adapterkit._resuming import Resumer
from hookbus.adapterkit._steps import LOSS
from hookbus.adapterkit._stopping import Next
from hookbus.adapterkit._values import Sorter, describe
from hookbus.errors import FitFailed, FitRetried
from hookbus.loop import Phase, Values
from hookbus.torchkit import as_number
from hookbus.torchkit._exchange import Exchange
from hookbus.torchkit._stop_agreement import Request

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter

_unfinished: set[Events] = set()
"""Keeps a dropped trainer until its bus has ended its fit."""


@dataclass(slots=True)
class _Batch:
    data: Any
    loader: str | None = None
    implicit: bool = False
    """Started for an update that came between batches, and ended with it."""


class Events:
    """Owns the state of one trainer's loop. docs/adapters.md says when to call what.

    No method raises, unless the bus is strict. Any `*_end` does nothing if its scope is not open.
    """

    def __init__(self, loop: Adapter, session: Session) -> None:
        self.phase: Phase = "train"
        self.in_epoch = self.evaluating = False
        self.fit_number = self.epoch = 0
        self._loop, self._session, self._hooks = loop, session, session.hooks
        self._reports, self._resumer = Reports(loop, session), Resumer(loop, session)
        self._numbers = Sorter(loop.class_names, self._notice, media=False)
        self._results = Sorter(loop.class_names, self._notice, media=True)
        self._fit: Fit | None = None
        self._last_loss: Any = None
        self._evaluation = Evaluation()
        self._batch: _Batch | None = None
        self._interrupted: _Batch | None = None
        """The training batch that the evaluation came in the middle of."""

    @property
    def in_fit(self) -> bool:
        return self._fit is not None

    @property
    def in_batch(self) -> bool:
        return self._batch is not None

    @property
    def in_update(self) -> bool:
        return self._fit is not None and self._fit.in_update

    @property
    def updated(self) -> bool:
        """Whether the open training batch has made an update."""
        return self._fit is not None and self._fit.steps.applied

    @property
    def stopped(self) -> bool:
        """Whether `stops_before` has said yes in this fit."""
        return self._fit is not None and self._fit.stopper.stopped

    @property
    def has_plugin_state(self) -> bool:
        """Whether any plugin has a state, which should be up to date when it is saved."""
        return bool(self._session.plugin_states)

    @property
    def steps_begun(self) -> int:
        return self._fit.steps.begun if self._fit else 0

    @property
    def loss(self) -> Any:
        return self._fit.loss if self._fit else self._last_loss

    @property
    def grad_scale(self) -> Any:
        return self._fit.grad_scale if self._fit else 1.0

    @property
    def exchange(self) -> Exchange | None:
        return self._fit.exchange if self._fit else None

    @property
    def updating_optimizers(self) -> Sequence[Any]:
        return self._fit.optimizers if self._fit else self._loop.optimizers

    def fault(self, where: str, error: Exception) -> None:
        self._loop.fault(where, error)

    def _notice(self, message: str) -> None:
        self._loop.notice(type(self._loop).__name__, message)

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
        self._session.enter_training()
        start = self._resumer.begin(position, steps, saved)
        fit = self._fit = Fit(self._loop, self._session, start, position)
        self.fit_number, self.epoch = fit.number, start.first_epoch
        _unfinished.add(self)
        fit.watch(self)
        self._hooks.fit_start(loop=self._loop)

    @guarded
    def fit_end(self, error: BaseException | None = None) -> None:
        self.evaluation_end()
        if (fit := self._fit) is None:
            if error is not None:  # It failed while setting up.
                self._session.fit_ended(error)
            return
        try:
            self.epoch_end()
            self._session.recorder.drain(wait=True)
            error = error or _failure(fit.stopper.finish())
            if error is None:
                fit.check()
            self._resumer.keep_states()
            self._hooks.fit_end(loop=self._loop, error=error)
        finally:
            self._fit, self._last_loss = None, fit.loss
            _unfinished.discard(self)
            self._leave(fit, error)

    def _leave(self, fit: Fit, error: BaseException | None) -> None:
        fit.close()
        request = fit.stopper.finish()
        if not isinstance(error, FitRetried):
            self._session.fit_ended(error or _failure(request))
        if request is not None:
            self._session.log_tags(checked_tags({"stop_reason": request.reason}))
        self._resumer.end(None if isinstance(error, FitRetried) else self._loop.position())

    @guarded
    def fit_retried(self) -> None:
        """End a fit that the framework has given up, and may be about to start again."""
        if (fit := self._fit) is not None:
            self.fit_end(FitRetried("The trainer gave this attempt up."))
            if self._loop.step == fit.start.step:
                self._session.history.forget_fit(fit.start.first_epoch)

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
        if self._fit is not None:
            self._fit.stop_watching()
        try:
            yield
        finally:
            if self._fit is not None:
                self._fit.watch(self)

    @guarded
    def state_dict(self) -> dict[str, Any]:
        """Return plain data and tensors to keep in the framework's checkpoint, for `fit_start`."""
        return self._resumer.state_dict()

    def stop(self, reason: str | None, failed: bool) -> None:
        """Ask for the fit to stop. Any thread may call this. Outside a fit, it does nothing."""
        if (fit := self._fit) is not None:
            fit.stopper.ask(Request(str(reason or "loop.stop() was called"), bool(failed)))

    @guarded
    def stops_before(self, what: Next) -> bool:
        """Say whether the fit must end here, and not go on to a batch, epoch or evaluation.

        Ask at the same places on every rank, and act on the answer, since other ranks count on it.
        """
        return self._fit is not None and self._fit.stopper.stops_before(what)

    # Epochs and evaluations.

    @guarded
    def epoch_start(self, index: int) -> None:
        """Start an epoch. `index` counts this fit's epochs from 0."""
        self.epoch_end()
        if (fit := self._fit) is not None:
            self.in_epoch, self.epoch = True, fit.start.first_epoch + index
            self._session.history.begin_epoch(self.epoch)
            fit.stopper.epoch_started()
            self._hooks.epoch_start(loop=self._loop)

    @guarded
    def epoch_end(self) -> None:
        self.evaluation_end()
        self.batch_end()
        was_open, self.in_epoch = self.in_epoch, False
        self._reports.release()
        if was_open:
            self._hooks.epoch_end(loop=self._loop)
            self._resumer.keep_states()

    @guarded
    def evaluation_start(self, phase: Phase = "val", data: Any = None) -> None:
        """Start an evaluation. `data` is its loader, which may know the size of each batch."""
        self.evaluation_end()
        self._interrupted, self._batch = self._batch, None
        self.phase, self.evaluating, self._evaluation = phase, True, Evaluation(data)
        self._session.enter_training()
        self._hooks.evaluation_start(loop=self._loop)

    @guarded
    def evaluation_end(self, complete: bool = False) -> None:
        """End an evaluation. A `complete` one reports the means of what its batches recorded."""
        if not self.evaluating:
            return
        try:
            self.batch_end()
            for loader in self._evaluation.loaders if complete else ():
                self.report({}, loader)
            self._hooks.evaluation_end(loop=self._loop)
        finally:
            self.phase, self.evaluating, self._evaluation = "train", False, Evaluation()
            self._batch, self._interrupted = self._interrupted, None
        if self.in_fit:
            self._resumer.keep_states()
        else:
            self._session.recorder.drain(wait=True)

    @guarded
    def report(self, metrics: Values, loader: str | None = None) -> None:
        """Log the results of an evaluation or a training epoch, in place of batch means."""
        found = self._results.sort(metrics)
        if self.evaluating:
            self.batch_end()
            means, clear = self._evaluation.take(loader)
            if not clear and means.keys() - found.keys():
                self._notice(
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

    def _add_report(self, found: Values, naming: Naming | None, step: int | None) -> None:
        self._session.enter_training()
        hold = self.in_batch and self.in_fit and not self.evaluating and step is None
        self._reports.add(found, naming, step, hold)

    @guarded
    def supplement(self, choose: Callable[[Mapping[str, float]], Values]) -> None:
        """Log what `choose` returns, given the scalars that the latest step has logged already."""
        self._session.enter_training()
        self._reports.supplement(choose)

    # Batches.

    @guarded
    def batch_start(self, batch: Any, loader: str | None = None) -> None:
        if self._batch is not None:
            self.batch_end()
        self._batch = _Batch(batch, loader)
        if self._fit is not None and not self.evaluating:
            self._fit.start_batch()
        self._hooks.batch_start(loop=self._loop, batch=batch)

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
                self._notice(f"the loss is left out, because it is {describe(loss)}, not a number.")
            else:
                numbers["loss" if self.evaluating else LOSS] = number
        if self.evaluating:
            self._evaluation.record(numbers, batch_size)
        elif self._batch is None and LOSS not in numbers:  # They come just after their batch.
            self._reports.add(numbers, ("train", "step", None), self._loop.step, hold=False)
        elif self._fit is not None:
            self._fit.steps.record(numbers)

    @guarded
    def batch_end(self, output: Any = None) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        if self.evaluating:
            with self._loop.guarding("batch_end"):
                self._evaluation.end_batch(batch.data, batch.loader)
        elif self._fit is not None and self._fit.end_batch(output) and self._reports.held:
            self._reports.release()
        self._hooks.batch_end(loop=self._loop, batch=batch.data, output=output)

    # Updates. These are called for you with any optimizer that has `param_groups` and `step`.

    @guarded
    def clipping(self, gradients: Sequence[Any]) -> None:
        """Say that these gradients are about to be clipped."""
        if self._fit is not None and self.in_batch and not self.evaluating:
            self._fit.clip(gradients)

    @guarded
    def update_start(self, optimizer: Any, overflow: Any = None, grad_scale: Any = 1.0) -> None:
        """Say that an optimizer is about to update. `overflow` is a flag still on its GPU."""
        if self._fit is None or self.evaluating:
            return  # Adapting at test time is not a training step.
        if self._batch is None:
            self.batch_start(None)
            self._batch = _Batch(None, implicit=True)
        self._fit.start_update(optimizer, overflow, grad_scale)

    @guarded
    def update_end(self, optimizer: Any, rates: Sequence[Any] | None = None) -> None:
        """Say that it has updated. `rates` are for an optimizer that chooses its own."""
        if self._fit is not None and self._fit.in_update:
            self._fit.end_update(optimizer, rates)
            if self._batch is not None and self._batch.implicit:
                self.batch_end()

    @guarded
    def update_skipped(self) -> None:
        """Say that this batch's gradients, and those accumulated before it, are thrown away."""
        if self._fit is not None and not self.evaluating:
            self._fit.steps.skip()

    @guarded
    def discard_window(self) -> None:
        """Say that the gradients of the batches before this one were thrown away."""
        if self._fit is not None:
            self._fit.steps.discard_window()


def _failure(request: Request | None) -> FitFailed | None:
    return FitFailed(request.reason) if request and request.failed else None
