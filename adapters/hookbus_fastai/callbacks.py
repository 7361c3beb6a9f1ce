"""The two callbacks that relay a learner's events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastai.callback.core import Callback, CancelFitException
from fastai.learner import Recorder

from hookbus.loaders import same_data

if TYPE_CHECKING:
    from hookbus_fastai.adapter import FastaiAdapter


class _Relay(Callback):
    def __init__(self, loop: FastaiAdapter) -> None:
        self.hookbus_loop = loop

    def __call__(self, event_name: str) -> None:
        # The base class would rewrite errors, and look each missing name up on the learner.
        handler = getattr(type(self), event_name, None)
        if handler is not None and not self.hookbus_loop.muted:
            handler(self, self.hookbus_loop, self.hookbus_loop.events, self.learn)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Callback, (), {"learn": self.learn}  # An exported learner loads without hookbus.


class HookbusEarly(_Relay):
    """After the recorder, and before the callbacks that can cancel a fit."""

    order = Recorder.order + 5

    def after_loss(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if learn.training and len(learn.yb):
            events.record(learn.loss)

    def after_cancel_step(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        events.update_skipped()
        loop.stepping = False

    def after_step(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if loop.stepping:
            loop.stepping = False
            events.update_end(learn.opt)

    def after_batch(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        truths = learn.yb[0] if len(learn.yb) else None
        events.batch_end({"predictions": vars(learn).get("pred"), "ground_truths": truths})
        if loop.stopping:
            raise CancelFitException

    def after_train(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        recorder = vars(learn).get("recorder")
        if recorder is not None and recorder.train_metrics and not recorder.cancel_train:
            events.report(_newest(recorder, [metric.name for metric in learn.metrics]))

    def after_validate(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        recorder = vars(learn).get("recorder")
        if loop.evaluating and recorder and recorder.valid_metrics and not recorder.cancel_valid:
            names = ["loss", *(metric.name for metric in learn.metrics)]
            events.report(_newest(recorder, names), loop.loader)
        events.evaluation_end()

    def after_epoch(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if not loop.validating_only:
            events.epoch_end()


class HookbusLate(_Relay):
    """After the callbacks that set rates, clip gradients or skip a step."""

    order = 1000

    def before_fit(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if loop.fitting and not loop.validating_only:
            loop.begin_fit()

    def before_train(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if events.in_fit:
            events.epoch_start(learn.epoch)

    def before_validate(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        on_training_data = same_data(learn.dl, learn.dls.train)
        if len(learn.dls.loaders) > 1 and same_data(learn.dl, learn.dls.valid):
            on_training_data, loop.loader = False, None
        else:
            loop.loader = None if on_training_data else loop.name_loader(learn.dl)
        events.evaluation_start("train" if on_training_data else "val")

    def before_batch(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if events.in_fit or loop.evaluating:
            loop.batches += not loop.evaluating
            events.batch_start((*learn.xb, *learn.yb))

    def before_step(self, loop: FastaiAdapter, events: Any, learn: Any) -> None:
        if events.in_fit:
            loop.stepping = True
            events.update_start(learn.opt)


def _newest(recorder: Any, names: list[str]) -> dict[str, Any]:
    """The recorder has just appended these. Its own `metric_names` do not line up in `validate`."""
    newest = list(recorder.log)[len(recorder.log) - len(names) :]
    values: dict[str, Any] = {}
    for index, (name, value) in enumerate(zip(names, newest, strict=False)):
        repeats = names[:index].count(name)  # Two partials of one function have one name.
        values[f"{name}_{repeats + 1}" if repeats else name] = value
    return values
