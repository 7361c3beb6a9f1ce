"""The adapter for a fastai learner."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastai.callback.schedule import ParamScheduler
from fastai.callback.tracker import ReduceLROnPlateau
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.optimizer import Optimizer, OptimWrapper, average_grad, l2_reg, sgd_step, weight_decay
from fastcore.xtras import is_listy

from hookbus import Adapter, torchkit
from hookbus.adapterkit import RateSearch
from hookbus.loop import Checkpoints, Values
from hookbus.patching import patch
from hookbus.torchkit import unwrap_model
from hookbus_fastai.callbacks import HookbusEarly, HookbusLate
from hookbus_fastai.calls import LearnerCalls, callbacks_of
from hookbus_fastai.export import export_learner
from hookbus_fastai.search import LearnerSearch

_CANONICAL = {"mom": "momentum", "wd": "weight_decay", "sqr_mom": "beta2"}


class FastaiAdapter(Adapter):
    framework = "fastai"
    export_packages = ("fastai",)

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._calls = LearnerCalls(self)

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Learner)

    def attach(self, cleanup: ExitStack) -> None:
        learn, calls = self.trainer, self._calls
        cleanup.enter_context(learn.added_cbs([HookbusEarly(calls), HookbusLate(calls)]))
        # The first three fire the events of a fit, and none fires an event for an exception.
        for name in ("fit", "validate", "get_preds", "save", "load"):
            patch(cleanup, learn, name, getattr(calls, name))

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
        return self._calls.batches

    def accumulation(self) -> int:
        batch_size = self._batch_size() or 1
        return max(
            (-(-cb.n_acc // batch_size) for cb in callbacks_of(self.trainer, GradientAccumulation)),
            default=1,
        )

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        optimizer = torchkit.inner_optimizers(optimizer)[0]
        if not isinstance(optimizer, Optimizer):
            return torchkit.hyperparameters(optimizer)
        groups = [{_CANONICAL.get(k, k): v for k, v in group.items()} for group in optimizer.hypers]
        steps = optimizer.cbs.items
        if sgd_step in steps and average_grad not in steps:
            # One-cycle schedules a momentum that plain SGD never reads.
            return [{**group, "momentum": 0.0} for group in groups]
        return groups

    def schedulers(self) -> Mapping[str, Collection[str]]:
        found: dict[str, list[str]] = {
            type(cb).__name__: ["lr"] for cb in callbacks_of(self.trainer, ReduceLROnPlateau)
        }
        for callback in callbacks_of(self.trainer, ParamScheduler):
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
        for saver in self._calls.savers:
            if path := saver.last_saved_path:
                keeps_best = not (saver.every_epoch or saver.at_end)
                return Checkpoints(Path(path), Path(path) if keeps_best else None)
        return Checkpoints()

    def export(self, folder: Path) -> None:
        export_learner(self.trainer, folder)

    def training_state(self) -> Sequence[object]:
        return [vars(self.trainer).get("scaler")]

    def set_rates(self, rates: Sequence[float]) -> None:
        self.trainer.opt.set_hyper("lr", list(rates))

    def rate_search(self) -> RateSearch:
        return LearnerSearch(self)

    def _batch_size(self) -> int | None:
        loader = self.trainer.dls.train
        return getattr(loader, "bs", None) or getattr(loader, "batch_size", None)
