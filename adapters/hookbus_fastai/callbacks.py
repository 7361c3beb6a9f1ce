"""The two callbacks that relay a learner's events."""

from typing import Any, Literal

from fastai.callback.core import Callback, CancelFitException
from fastai.learner import Recorder

from hookbus.adapterkit import guarded
from hookbus_fastai.calls import LearnerCalls

_SMOOTH_LOSS = "loss_smooth"


class _Relay(Callback):
    """A handler that returns True cancels the fit."""

    def __init__(self, calls: LearnerCalls) -> None:
        self.hookbus_calls, self.hookbus_loop = calls, calls.loop

    def __call__(self, event_name: str) -> None:
        # The base class would rewrite errors, and look each missing name up on the learner.
        handler = getattr(type(self), event_name, None)
        if handler is not None and not self.hookbus_calls.muted and handler(self):
            raise CancelFitException

    def fault(self, where: str, error: Exception) -> None:
        self.hookbus_loop.fault(where, error)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Callback, (), {"learn": self.learn}  # An exported learner loads without hookbus.


class HookbusEarly(_Relay):
    """After the recorder, and before the callbacks that can cancel a fit."""

    order = Recorder.order + 5
    smooth_loss_is_logged = False

    @guarded
    def after_loss(self) -> None:
        if self.learn.training and len(self.learn.yb):
            self.hookbus_loop.events.record(self.learn.loss)

    @guarded
    def after_cancel_step(self) -> None:
        self.hookbus_loop.events.update_skipped()

    @guarded
    def after_batch(self) -> bool:
        events, learn = self.hookbus_loop.events, self.learn
        if events.updated and not events.evaluating:
            events.record(metrics={_SMOOTH_LOSS: vars(learn).get("smooth_loss")})
        self.smooth_loss_is_logged = events.updated
        truths = learn.yb[0] if len(learn.yb) else None
        events.batch_end({"predictions": vars(learn).get("pred"), "ground_truths": truths})
        return not events.evaluating and events.stops_before("evaluation")

    @guarded
    def after_train(self) -> None:
        recorder = vars(self.learn).get("recorder")
        if recorder is not None and not recorder.cancel_train:
            metrics = self.learn.metrics if recorder.train_metrics else []
            found = _newest(recorder, [_SMOOTH_LOSS, *(metric.name for metric in metrics)])
            if self.smooth_loss_is_logged:
                del found[_SMOOTH_LOSS]
            self.hookbus_loop.events.report(found)

    @guarded
    def after_validate(self) -> None:
        loop, recorder = self.hookbus_loop, vars(self.learn).get("recorder")
        if loop.evaluating and recorder and recorder.valid_metrics and not recorder.cancel_valid:
            names = ["loss", *(metric.name for metric in self.learn.metrics)]
            loop.events.report(_newest(recorder, names), self.hookbus_calls.loader)
        loop.events.evaluation_end()

    @guarded
    def after_epoch(self) -> None:
        if not self.hookbus_calls.validating_only:
            self.hookbus_loop.events.epoch_end()


class HookbusLate(_Relay):
    """After the callbacks that change the batch or the optimizer."""

    order = 1000

    @guarded
    def before_fit(self) -> bool:
        self.hookbus_calls.begin_fit()
        return self._stops_before("epoch")

    @guarded
    def before_train(self) -> bool:
        self.hookbus_loop.events.epoch_start(self.learn.epoch)
        return self._stops_before("batch")

    @guarded
    def before_validate(self) -> bool:
        if not (stops := self._stops_before("evaluation")):
            self.hookbus_calls.begin_evaluation()
        return stops

    @guarded
    def before_batch(self) -> None:
        self.hookbus_calls.begin_batch()

    @guarded
    def after_batch(self) -> bool:
        return not self.hookbus_loop.evaluating and self._stops_before("evaluation")

    @guarded
    def after_epoch(self) -> bool:
        return self._stops_before("epoch")  # Only now, so that the epoch's checkpoint is saved.

    def _stops_before(self, what: Literal["batch", "epoch", "evaluation"]) -> bool:
        in_call_of_its_own = self.hookbus_calls.validating_only
        return not in_call_of_its_own and self.hookbus_loop.events.stops_before(what)


def _newest(recorder: Any, names: list[str]) -> dict[str, Any]:
    """The recorder has just appended these. Its own `metric_names` do not line up in `validate`."""
    newest = list(recorder.log)[len(recorder.log) - len(names) :]
    values: dict[str, Any] = {}
    for index, (name, value) in enumerate(zip(names, newest, strict=False)):
        repeats = names[:index].count(name)  # Two partials of one function have one name.
        values[f"{name}_{repeats + 1}" if repeats else name] = value
    return values
