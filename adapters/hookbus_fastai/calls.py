"""Follows the calls that are made on a learner, which its events do not tell apart."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import SkipToEpoch

from hookbus.adapterkit import Adapter, LoaderNames, Relay, guarded_around
from hookbus.torchkit import is_lead
from hookbus_fastai import private

_STATE_SUFFIX = ".hookbus"


def callbacks_of(learn: Any, kind: type) -> list[Any]:
    return [callback for callback in learn.cbs if isinstance(callback, kind)]


class LearnerCalls(Relay):
    def __init__(self, loop: Adapter) -> None:
        super().__init__(loop)
        self.muted = self.validating_only = self._fitting = False
        self.batches = 0
        self.loader: str | None = None
        self.savers: list[Any] = []
        self._loaders = LoaderNames()
        self._loaded: Path | None = None

    @guarded_around
    def fit(self, fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._fitting = True
        try:
            with self.loop.events.ending_fit():
                return fit(*args, **kwargs)
        finally:
            self._fitting = self.muted = False

    @guarded_around
    def validate(self, validate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.validating_only = True
        try:
            return validate(*args, **kwargs)
        finally:
            self.validating_only = False
            self.loop.events.evaluation_end()

    @guarded_around
    def get_preds(self, get_preds: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_muted, self.muted = self.muted, True
        try:
            return get_preds(*args, **kwargs)
        finally:
            self.muted = was_muted

    @guarded_around
    def save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keep the plugins' states beside the checkpoint, whose own file has no room for them."""
        path, events = save(*args, **kwargs), self.loop.events
        if isinstance(path, Path) and events.has_plugin_state and not self.muted and is_lead():
            state = {**events.state_dict(), "position": self.batches}
            torch.save(state, path.with_suffix(_STATE_SUFFIX))
        return path

    @guarded_around
    def load(self, load: Callable[..., Any], /, file: Any, *args: Any, **kwargs: Any) -> Any:
        learn = load(file, *args, **kwargs)
        folder = self.loop.trainer.path / self.loop.trainer.model_dir
        self._loaded = folder / f"{file}{_STATE_SUFFIX}" if isinstance(file, str | Path) else None
        return learn

    def begin_fit(self) -> None:
        learn = self.loop.trainer
        if not self._fitting or self.validating_only:
            return
        if callbacks_of(learn, LRFinder):
            self.muted = True
            return
        # The callbacks given to one fit are gone by the time that it has ended.
        self.savers = callbacks_of(learn, SaveModelCallback)
        skipped = sum(map(private.skipped_epochs, callbacks_of(learn, SkipToEpoch)))
        self.batches = skipped * len(learn.dls.train)
        steps = self.batches // self.loop.accumulation()
        self.loop.events.fit_start(self.batches, steps, self._saved_state())

    def _saved_state(self) -> Mapping[str, Any] | None:
        path, self._loaded = self._loaded, None
        with self.loop.guarding("load"):
            if self.batches and path is not None and path.exists():
                saved: Mapping[str, Any] = torch.load(path, "cpu", weights_only=True)
                return saved if saved["position"] == self.batches else None
        return None

    def begin_batch(self) -> None:
        loop, learn = self.loop, self.loop.trainer
        if loop.evaluating or (loop.in_fit and learn.training):
            self.batches += not loop.evaluating
            loop.events.batch_start((*learn.xb, *learn.yb))

    def begin_evaluation(self) -> None:
        loop = self.loop
        data, loaders = loop.trainer.dl, loop.trainer.dls.loaders
        own = loaders[1] if len(loaders) > 1 else ()
        phase, self.loader = self._loaders.identify(data, loop.step, training=loaders[0], own=own)
        loop.events.evaluation_start(phase)
