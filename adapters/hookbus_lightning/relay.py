"""Relays the trainer's events. `in_namespace` gives the callback its base class."""

from __future__ import annotations

import importlib
import multiprocessing.context
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from hookbus.adapterkit import Relay, guarded, guarded_around, loss_in
from hookbus_lightning import loggers, private
from hookbus_lightning.gates import Gates
from hookbus_lightning.listener import deaf
from hookbus_lightning.namespace import in_namespace

if TYPE_CHECKING:
    from hookbus_lightning.adapter import LightningAdapter

_STATE = "hookbus"


class Hookbus(Relay):
    namespace: str
    loop: LightningAdapter
    _patches: ExitStack | None = None
    _saved: Mapping[str, Any] | None = None
    _output: Any = None
    _ending: Callable[[], None] | None = None
    """Ends the batch or epoch, once the module and the other callbacks have logged too."""
    _hparams_are_due = False

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return importlib.import_module(self.namespace).Callback, ()  # A copy logs nothing.
        return in_namespace, (Hookbus, self.namespace), {"loop": self.loop}

    @guarded
    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.stop_listening()
        patches = self._patches = ExitStack()
        self._saved = self._ending = None
        self._seen: dict[str, Any] = {}
        self._reported: set[tuple[str, int | None]] = set()
        private.after_module_hooks(patches, trainer, self._batch_done, self._epoch_done)
        private.around_logging(patches, trainer, self._passing_on)
        if stage == "fit":
            private.around_loops(patches, trainer, Gates(self.loop))
        loggers.tap(self.loop.listener, trainer, experiments=True)
        if loggers.has_only_stand_in(trainer):
            # With a logger, Lightning warns of short epochs, and refuses hparams that clash.
            private.around_interval_check(patches, trainer, self._without_loggers)
            self._hparams_are_due = trainer.enable_autolog_hparams
            patches.callback(setattr, trainer, "enable_autolog_hparams", self._hparams_are_due)
            trainer.enable_autolog_hparams = False

    def stop_listening(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    @guarded
    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.loop.events.fit_end()
        self.stop_listening()

    @guarded
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.loop.events.fit_end(exception)
        self.stop_listening()

    @guarded
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.loop.events.has_plugin_state and self._ending is not None:
            self._ending()  # The hooks that are due come first, so that the states are whole.
        checkpoint[_STATE] = self.loop.events.state_dict()

    @guarded
    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(_STATE)

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        position = steps = trainer.global_step  # It counts each optimizer's updates apart.
        if not module.automatic_optimization and len(trainer.optimizers) > 1:
            steps = min(position, private.batches_done(trainer))
        self.loop.events.fit_start(position, steps, self._saved if position else None)
        self._log_hparams(trainer)

    @guarded
    def _log_hparams(self, trainer: Any) -> None:
        due, self._hparams_are_due = self._hparams_are_due, False
        for holder in (trainer.lightning_module, trainer.datamodule) if due else ():
            if private.logs_hparams(holder):
                given = holder.hparams_initial.items()
                self.loop.bus.log_params({k: v for k, v in given if k != "_class_path"})

    @guarded
    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.loop.events.epoch_start(trainer.current_epoch)

    @guarded
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if not self.loop.events.in_epoch:  # A resume in mid-epoch has no epoch start.
            self.on_train_epoch_start(trainer, module)
        self.loop.events.batch_start(batch)

    @guarded
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._output, self._ending, loss = outputs, self._end_batch, loss_in(outputs)
        if loss is not None and (batches := trainer.accumulate_grad_batches) > 1:
            loss = loss * batches
        self.loop.events.record(loss)

    @guarded
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._ending = self._end_epoch

    @guarded
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.loop.events.evaluation_start("test" if trainer.testing else "val")
            self._log_hparams(trainer)

    @guarded
    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, index: int, dataloader_idx: int | None = None
    ) -> None:
        if self.loop.evaluating:
            self.loop.events.batch_start(batch, _name(dataloader_idx))

    @guarded
    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self.loop.evaluating:
            self._output, self._ending = outputs, self._end_batch

    @guarded
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.loop.events.evaluation_end(complete=True)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    @guarded_around
    def _batch_done(self, original: Callable[[], None], /) -> None:
        original()
        if self._ending is not None:
            self._end_batch()
        self._ending = None

    def _end_batch(self) -> None:
        events, output, self._output = self.loop.events, self._output, None
        logged = list(private.step_values(self.loop.trainer, self._seen))
        if events.evaluating and logged:
            own = {f"{each.name}_step": each.value for each in logged}
            events.log(own, events.phase, _name(logged[0].loader))
            logged = [each for each in logged if not each.also_per_epoch]
        events.record(metrics={each.name: each.value for each in logged})
        events.batch_end(output)

    @guarded_around
    def _epoch_done(self, original: Callable[[], None], /) -> None:
        original()
        if self._ending is not None or self.loop.evaluating:
            self._end_epoch()
        self._ending, self._reported = None, set()

    def _end_epoch(self) -> None:
        events = self.loop.events
        by_loader: defaultdict[int | None, dict[str, Any]] = defaultdict(dict)
        for logged in private.epoch_values(self.loop.trainer):
            if (logged.name, logged.loader) not in self._reported:
                by_loader[logged.loader][logged.name] = logged.value
        for loader, metrics in by_loader.items():
            self._reported.update((name, loader) for name in metrics)
            events.report(metrics, _name(loader))
        if not events.evaluating:
            events.epoch_end()

    @guarded_around
    def _passing_on(self, log_metrics: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Keep `self.log`'s values from arriving twice. They are read at every step above."""
        if not loggers.has_only_stand_in(self.loop.trainer):
            with deaf():
                log_metrics(*args, **kwargs)

    @guarded_around
    def _without_loggers(self, setup_data: Callable[[], None], /) -> None:
        trainer = self.loop.trainer
        kept, trainer.loggers = trainer.loggers, []
        try:
            setup_data()
        finally:
            trainer.loggers = kept


def _name(loader: int | None) -> str | None:
    return None if loader is None else str(loader)
