"""The state of one fit: its steps, its optimizers, and the other ranks."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hookbus._session.history import PositionMarker
from hookbus._session.metric_names import LOSS as LOSS_NAME
from hookbus._session.session import Session
from hookbus.adapterkit._guard import guarded
from hookbus.adapterkit._health import Health
from hookbus.adapterkit._resuming import Start
from hookbus.adapterkit._steps import LOSS, Numbers, Steps
from hookbus.adapterkit._stopping import Stopper
from hookbus.adapterkit._updates import UpdateEvents, UpdateWatcher
from hookbus.adapterkit._values import describe
from hookbus.torchkit import is_lead
from hookbus.torchkit._exchange import Exchange, open_exchange

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter


class Fit:
    def __init__(self, loop: Adapter, session: Session, start: Start, position: int) -> None:
        self.number = session.history.begin_fit()
        self.start = start
        self.in_update = False
        self.loss: Any = None
        self.grad_scale: Any = 1.0
        self.watcher: UpdateWatcher | None = None
        self.exchange: Exchange | None = None
        self._loop, self._recorder, self._hooks = loop, session.recorder, session.hooks
        self._names = session.names
        self._step_names: dict[str, str] = {}
        self._loss_is_settled = self._had_output = False
        self._health = Health(self._notice, lambda: session.recorder.step)
        marker = PositionMarker(self.number, start.first_epoch, position)
        self.steps = Steps(session.recorder, marker, self._health, self._end_step)
        with loop.guarding("fit_start"):
            self.exchange = open_exchange(session.recorder.step, session.faults)
        self.stopper = Stopper(self.exchange.stops if self.exchange else None)

    def fault(self, where: str, error: Exception) -> None:
        self._loop.fault(where, error)

    def _notice(self, message: str) -> None:
        self._loop.notice(type(self._loop).__name__, message)

    @property
    def optimizers(self) -> Sequence[Any]:
        return self.watcher.optimizers.current if self.watcher else self._loop.optimizers

    @guarded
    def watch(self, events: UpdateEvents) -> None:
        if "torch" in sys.modules:
            self.watcher = UpdateWatcher(self._loop, events)
            self.watcher.start()

    @guarded
    def stop_watching(self) -> None:
        watcher, self.watcher = self.watcher, None
        if watcher is not None:
            watcher.stop()

    def start_batch(self) -> None:
        self.stopper.batch_started()
        if self.watcher is not None:
            self.watcher.batch_started()

    def clip(self, gradients: Sequence[Any]) -> None:
        joins = self.steps.is_open and len(self.optimizers) > 1
        step = self._recorder.step + (not joins)
        self._hooks.clip_before(loop=self._loop, gradients=gradients, step=step)

    def start_update(self, optimizer: Any, overflow: Any, grad_scale: Any) -> None:
        if not self.steps.begun:
            self._correct_start()
        self.steps.start_update(overflow, alone=len(self.optimizers) == 1)
        self.in_update, self.grad_scale = True, grad_scale
        self._recorder.depend_on(self.steps.unconfirmed)
        try:
            self._hooks.optimizer_before(loop=self._loop, optimizer=optimizer)
        finally:
            self.grad_scale = 1.0
            self._recorder.depend_on(None)

    @guarded
    def _correct_start(self) -> None:
        if self.start.guessed_from:
            self._recorder.move_to(self.start.corrected(self.steps.batches + 1, self.optimizers))
        elif self.exchange is not None and not is_lead():
            self._recorder.move_to(self.exchange.lead_step() or 0)

    def end_update(self, optimizer: Any, rates: Sequence[Any] | None) -> None:
        self.in_update = False
        self.steps.end_update()
        self._recorder.depend_on(self.steps.unconfirmed)
        try:
            self._hooks.optimizer_after(loop=self._loop, optimizer=optimizer, rates=rates)
        finally:
            self._recorder.depend_on(None)

    @guarded
    def end_batch(self, output: Any) -> bool:
        """Return whether the batch ended its window, with an update or without."""
        self.in_update, updated = False, self.steps.applied
        gone = self.watcher.gradients_are_gone if self.watcher else bool
        if not (ended := self.steps.end_batch(self._loop.position(), gone)):
            self._health.batch_passed(self.steps.batches)
        while self._health.unannounced:
            self._hooks.step_skipped(loop=self._loop, loss=self._health.unannounced.popleft())
        if updated and not self._loss_is_settled and output is not None:
            self._judge_output(output)
        return ended

    def _end_step(self, numbers: Numbers) -> None:
        metrics: dict[Any, Any] = numbers
        loss = self.loss = numbers.pop(LOSS, None)
        names = self._step_names
        values = {names.get(name) or self._step_name(name): v for name, v in metrics.items()}
        if loss is not None:
            values[LOSS_NAME], self._loss_is_settled = loss, True
        elif metrics:
            self._had_output = True
        self._hooks.step_end(loop=self._loop, values=values, metrics=metrics)

    def _step_name(self, name: str) -> str:
        self._step_names[name] = self._names.name("train", "step", name)
        return self._step_names[name]

    def _judge_output(self, output: Any) -> None:
        self._had_output = True
        if not isinstance(output, Mapping):
            found = describe(output)
        elif output:
            found = f"a dict of {', '.join(map(repr, list(output)[:10]))}"
        else:
            return
        self._loss_is_settled = True
        self._notice(
            f"the step's output is {found}, with no loss to be recognised, so there is no "
            f"{LOSS_NAME}. {self._loop.loss_advice}"
        )

    @guarded
    def check(self) -> None:
        """Report what looks wrong about a fit that has run to its end."""
        if self.stopper.stopped and not self.steps.begun:
            return
        self._health.fit_finished(self.steps.batches)
        watcher = self.watcher
        if watcher and watcher.saw_any and not watcher.saw_declared and self._loop.optimizers:
            self._notice(
                "the optimizer that was given never stepped. The updates that are logged are "
                "those of another, which does train the model."
            )
        if self.steps.begun and not (self._loss_is_settled or self._had_output):
            self._notice(
                f"no step had a loss, so there is no {LOSS_NAME}. {self._loop.loss_advice}"
            )

    def close(self) -> None:
        self.stop_watching()
        if self.exchange is not None:
            self.exchange.close()
