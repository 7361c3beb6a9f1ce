"""Searches for a rate with only the callbacks that shape a learner's updates."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastai.callback.core import Callback, CancelValidException
from fastcore.foundation import L

from hookbus.adapterkit import Adapter, RateSearch
from hookbus.loop import MakeFeed
from hookbus.torchkit import Snapshot

# By name, because importing them all would load most of fastai.
_SHAPING = frozenset(
    """
    TrainEvalCallback CastToTensor MixedPrecision NonNativeMixedPrecision ModelToHalf
    ChannelsLast GradientAccumulation GradientClip BnFreeze MixHandler ModelResetter RNNCallback
    RNNRegularizer DistributedTrainer ParallelTrainer GANTrainer FixedGANSwitcher
    AdaptiveGANSwitcher GANDiscriminativeLR
    """.split()
)
_SHAPING_EVENTS = ("before_batch", "after_pred", "after_loss", "after_backward", "before_step")


class _Feeder(Callback):
    order = 900

    def __init__(self, feed: MakeFeed) -> None:
        self.make_feed = feed

    def before_train(self) -> None:
        self.learn.dl = self.make_feed(self.learn.dl)

    def before_validate(self) -> None:
        raise CancelValidException


class LearnerSearch(RateSearch):
    def run(
        self, feed: MakeFeed, undo: Snapshot, /, *, wd: float | None = None, cbs: Any = None
    ) -> None:
        _prepare(self.loop.trainer, feed, undo, cbs)
        with self.listening():
            self.loop.trainer.fit(1, wd=wd)

    def peak_rates(self, running: Adapter) -> list[float]:
        return [float(group["lr"]) for group in running.trainer.opt.hypers]

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        learn = self.loop.trainer
        if learn.opt is None:
            learn.create_opt()  # It can overwrite `learn.lr`, so it goes first.
        learn.lr = rates[0] if len(set(rates)) == 1 else np.array(rates)
        self.loop.set_rates(rates)


def _prepare(learn: Any, feed: MakeFeed, undo: Snapshot, extra: Any) -> None:
    extra = [callback() if isinstance(callback, type) else callback for callback in L(extra)]
    kept = [callback for callback in learn.cbs if callback in extra or _shapes_updates(callback)]
    undo.keep(learn.model, learn.opt, learn.dls)
    if hasattr(learn.loss_func, "__dict__"):
        undo.keep(learn.loss_func)
    undo.keep_attributes(learn, *kept, *extra)
    for loader in learn.dls.loaders:
        undo.keep_data(loader)
    for callback in learn.cbs:
        own = not type(callback).__module__.startswith("fastai.")
        if (
            own
            and callback not in kept
            and any(hasattr(type(callback), e) for e in _SHAPING_EVENTS)
        ):
            logging.getLogger("hookbus").warning(
                f"find_lr runs without {type(callback).__name__}. If it changes the batch, the "
                "loss or the gradients, pass it in cbs=."
            )
    learn.cbs = L(kept)
    learn.add_cbs([*(callback for callback in extra if callback not in kept), _Feeder(feed)])


def _shapes_updates(callback: Any) -> bool:
    return any(
        cls.__name__ in _SHAPING and cls.__module__.startswith("fastai.")
        for cls in type(callback).__mro__
    )
