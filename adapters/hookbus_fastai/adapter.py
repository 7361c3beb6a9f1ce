from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from fastai.callback.schedule import LRFinder, ParamScheduler
from fastai.callback.tracker import ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner, SkipToEpoch
from fastai.optimizer import Optimizer, OptimWrapper, average_grad, l2_reg, sgd_step, weight_decay
from fastcore.xtras import is_listy

from hookbus import Adapter
from hookbus.adapterkit._guard import guarded_around
from hookbus.adapterkit._loaders import LoaderNames
from hookbus.loop import Checkpoints, MakeFeed, Values
from hookbus.patching import patch
from hookbus.torchkit import _optimizers as optimizers
from hookbus.torchkit._models import unwrap_model
from hookbus.torchkit._snapshot import Snapshot
from hookbus_fastai import quiet
from hookbus_fastai.callbacks import HookbusEarly, HookbusLate
from hookbus_fastai.export import export_learner

_CANONICAL = {"mom": "momentum", "wd": "weight_decay", "sqr_mom": "beta2"}


def skipped_epochs(callback: Any) -> int:
    """The only use of fastai's private API."""
    return int(callback._skip_to)


class FastaiAdapter(Adapter):
    framework = "fastai"
    export_packages = ("fastai",)

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.muted = self.fitting = self.validating_only = False
        self.batches = 0
        self.loader: str | None = None
        self._loaders = LoaderNames()
        self._savers: list[Any] = []

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Learner)

    def attach(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self.trainer.added_cbs([HookbusEarly(self), HookbusLate(self)]))
        # All three fire the events of a fit, and none fires an event for an exception.
        patch(cleanup, self.trainer, "fit", self._fit)
        patch(cleanup, self.trainer, "validate", self._validate)
        patch(cleanup, self.trainer, "get_preds", self._get_preds)

    @guarded_around
    def _fit(self, fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.fitting = True
        try:
            with self.events.ending_fit():
                return fit(*args, **kwargs)
        finally:
            self.fitting = self.muted = False

    @guarded_around
    def _validate(self, validate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.validating_only = True
        try:
            return validate(*args, **kwargs)
        finally:
            self.validating_only = False
            self.events.evaluation_end()

    @guarded_around
    def _get_preds(self, get_preds: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_muted, self.muted = self.muted, True
        try:
            return get_preds(*args, **kwargs)
        finally:
            self.muted = was_muted

    def begin_fit(self) -> None:
        if self._all(LRFinder):
            self.muted = True
            return
        # The callbacks given to one fit are gone by the time that it has ended.
        self._savers = self._all(SaveModelCallback)
        self.batches = sum(map(skipped_epochs, self._all(SkipToEpoch))) * len(
            self.trainer.dls.train
        )
        self.events.fit_start(self.batches, self.batches // self.accumulation())

    def begin_evaluation(self) -> None:
        data, loaders = self.trainer.dl, self.trainer.dls.loaders
        own = loaders[1] if len(loaders) > 1 else ()
        phase, self.loader = self._loaders.identify(data, self.step, training=loaders[0], own=own)
        self.events.evaluation_start(phase)

    def class_names(self) -> Sequence[str]:
        vocab = getattr(self.trainer.dls, "vocab", None)
        if vocab is not None and len(vocab) and is_listy(vocab[-1]):
            vocab = vocab[-1]  # Text has one vocabulary for its tokens, and one for its labels.
        return [] if vocab is None else list(map(str, vocab))

    @property
    def model(self) -> Any:
        return unwrap_model(self.trainer.model)

    @property
    def optimizers(self) -> Sequence[Any]:
        return [self.trainer.opt]

    def position(self) -> int:
        return self.batches

    def accumulation(self) -> int:
        batch_size = self._batch_size() or 1
        return max(
            (-(-cb.n_acc // batch_size) for cb in self._all(GradientAccumulation)), default=1
        )

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        optimizer = optimizers.inner_optimizers(optimizer)[0]
        if not isinstance(optimizer, Optimizer):
            return optimizers.hyperparameters(optimizer)
        groups = [{_CANONICAL.get(k, k): v for k, v in group.items()} for group in optimizer.hypers]
        steps = optimizer.cbs.items
        if sgd_step in steps and average_grad not in steps:
            # One-cycle schedules a momentum that plain SGD never reads.
            return [{**group, "momentum": 0.0} for group in groups]
        return groups

    def schedulers(self) -> Mapping[str, Collection[str]]:
        found: dict[str, list[str]] = {
            type(cb).__name__: ["lr"] for cb in self._all(ReduceLROnPlateau)
        }
        for callback in self._all(ParamScheduler):
            names = (_CANONICAL.get(name, name) for name in callback.scheds)
            found.setdefault(type(callback).__name__, []).extend(names)
        return found

    def describe(self) -> Values:
        learn, optimizer = self.trainer, self.trainer.opt
        if isinstance(optimizer, OptimWrapper):
            name = type(optimizer.opt).__name__
            decoupled = optimizer.opt.defaults.get("decoupled_weight_decay", name == "AdamW")
        else:
            function = getattr(learn.opt_func, "func", learn.opt_func)
            name = getattr(function, "__name__", type(optimizer).__name__)
            decoupled = weight_decay in optimizer.cbs.items and l2_reg not in optimizer.cbs.items
        return {
            "optimizer": name,
            "epochs": learn.n_epoch,
            "batch_size": self._batch_size(),
            "frozen_idx": getattr(optimizer, "frozen_idx", 0),
            "decoupled_weight_decay": decoupled,
            "wd_bn_bias": learn.wd_bn_bias,
            "train_bn": learn.train_bn,
        }

    def checkpoints(self) -> Checkpoints:
        for saver in self._savers:
            if path := saver.last_saved_path:
                keeps_best = not (saver.every_epoch or saver.at_end)
                return Checkpoints(Path(path), Path(path) if keeps_best else None)
        return Checkpoints()

    def export(self, folder: Path) -> None:
        export_learner(self.trainer, folder)

    def training_state(self) -> Sequence[object]:
        return [vars(self.trainer).get("scaler")]

    def peak_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.trainer.opt.hypers]

    def set_rates(self, rates: Sequence[float]) -> None:
        self.trainer.opt.set_hyper("lr", list(rates))

    def apply_rates(self, rates: Sequence[float], searched: Sequence[float]) -> None:
        learn = self.trainer
        if learn.opt is None:
            learn.create_opt()  # It can overwrite `learn.lr`, so it goes first.
        learn.lr = rates[0] if len(set(rates)) == 1 else np.array(rates)
        self.set_rates(rates)

    def run_quietly(
        self, feed: MakeFeed, undo: Snapshot, /, *, wd: float | None = None, cbs: Any = None
    ) -> None:
        quiet.prepare(self.trainer, feed, undo, cbs)
        with self.listening():
            self.trainer.fit(1, wd=wd)

    def _all(self, kind: type) -> list[Any]:
        return [callback for callback in self.trainer.cbs if isinstance(callback, kind)]

    def _batch_size(self) -> int | None:
        loader = self.trainer.dls.train
        return getattr(loader, "bs", None) or getattr(loader, "batch_size", None)
