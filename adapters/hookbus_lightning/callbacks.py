"""The callbacks that hookbus adds to a trainer. `as_callback` gives them their base class."""

from __future__ import annotations

import importlib
import math
import multiprocessing.context
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from hookbus import optimizers
from hookbus_lightning import private
from hookbus_lightning.namespace import as_callback

if TYPE_CHECKING:
    from hookbus_lightning.adapter import LightningAdapter


class Hookbus:
    """Relays the trainer's events."""

    namespace: str
    loop: LightningAdapter
    _patches: ExitStack | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return importlib.import_module(self.namespace).Callback, ()  # A copy logs nothing.
        return as_callback, (Hookbus, self.namespace), {"loop": self.loop}

    def _listen(self, trainer: Any) -> None:
        if self._patches is None:
            self._patches, self._output = ExitStack(), None
            self._seen: dict[str, Any] = {}
            private.after_module_hooks(self._patches, trainer, self._batch_done, self._epoch_done)

    def stop_listening(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.stop_listening()
        self.loop.events.fit_end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.stop_listening()
        self.loop.events.fit_end(exception)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._listen(trainer)
        per_batch = 1 if module.automatic_optimization else max(len(trainer.optimizers), 1)
        self.loop.events.fit_start(trainer.global_step, trainer.global_step // per_batch)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.loop.events.epoch_start(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if not self.loop.events.in_epoch:  # A resume in mid-epoch has no epoch start.
            self.on_train_epoch_start(trainer, module)
        self.loop.events.batch_start(batch)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._output = outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and (batches := trainer.accumulate_grad_batches) > 1:
            loss = loss * batches
        self.loop.events.record(loss)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._listen(trainer)
            self.loop.events.evaluation_start("test" if trainer.testing else "val")

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, index: int, dataloader_idx: int | None = None
    ) -> None:
        if self.loop.evaluating:
            self.loop.events.batch_start(batch, _name(dataloader_idx))

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._output = outputs

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.loop.events.evaluation_end(complete=True)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def _batch_done(self) -> None:
        loop, output, self._output = self.loop, self._output, None
        if not loop.events.in_batch:
            return
        logged = private.step_values(loop.trainer, self._seen)
        metrics = {x.name: x.value for x in logged if not (loop.evaluating and x.also_per_epoch)}
        loop.events.record(metrics=metrics)
        loop.events.batch_end(output)
        if loop.stopping:
            loop.trainer.should_stop = True

    def _epoch_done(self) -> None:
        loop = self.loop
        if loop.trainer.sanity_checking or not (loop.evaluating or loop.events.in_epoch):
            return
        by_loader: defaultdict[int | None, dict[str, Any]] = defaultdict(dict)
        for logged in private.epoch_values(loop.trainer):
            by_loader[logged.loader][logged.name] = logged.value
        for loader, metrics in by_loader.items():
            loop.events.report(metrics, _name(loader))
        if not loop.evaluating:
            loop.events.epoch_end()


class HookbusRates:
    """Applies a suggestion after each call of `configure_optimizers`, until the user changes it."""

    namespace: str
    rates: Sequence[float]
    searched: Sequence[float]

    def __reduce__(self) -> tuple[Any, ...]:
        return as_callback, (HookbusRates, self.namespace), vars(self)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        peaks = optimizers.peak_rates(trainer.optimizers)
        untouched = len(peaks) == len(self.rates) and all(
            math.isclose(peak, searched) or math.isclose(max(peaks), max(self.rates))
            for peak, searched in zip(peaks, self.searched, strict=True)
        )
        if untouched and trainer.ckpt_path is None:
            optimizers.rescale(trainer.optimizers, self.rates)


def _name(loader: int | None) -> str | None:
    return None if loader is None else str(loader)
