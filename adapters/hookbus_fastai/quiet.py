"""Sets a learner up to train with only the callbacks that shape its updates."""

from typing import Any

from fastai.callback.core import Callback, CancelValidException
from fastcore.foundation import L

from hookbus._text.messages import logger
from hookbus.loop import MakeFeed
from hookbus.torchkit._snapshot import Snapshot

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


def prepare(learn: Any, feed: MakeFeed, undo: Snapshot, extra: Any) -> None:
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
            logger.warning(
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
