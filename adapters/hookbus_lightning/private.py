"""Every use of Lightning's private API.

Its public metric dicts do not say which values are new, and a logger gets only every 50th step.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from hookbus.patching import Around, patch


class Logged(NamedTuple):
    name: str
    loader: int | None
    value: Any
    also_per_epoch: bool = False


def after_module_hooks(cleanup: ExitStack, trainer: Any, batch: Around, epoch: Around) -> None:
    """Wrap what runs once the module, whose hooks follow those of callbacks, has logged too."""
    patch(cleanup, trainer._logger_connector, "on_batch_end", batch)
    patch(cleanup, trainer._logger_connector, "on_epoch_end", epoch)


def around_logging(cleanup: ExitStack, trainer: Any, around: Around) -> None:
    """Wrap the call that hands the values of `self.log` to the loggers."""
    patch(cleanup, trainer._logger_connector, "log_metrics", around)


def around_interval_check(cleanup: ExitStack, trainer: Any, around: Around) -> None:
    """Wrap the call that warns if an epoch is shorter than `log_every_n_steps`."""
    patch(cleanup, trainer.fit_loop, "setup_data", around)


def around_loops(cleanup: ExitStack, trainer: Any, gates: Any) -> None:
    """Wrap what starts an epoch, a batch and a validation, and what ends an epoch.

    Each loop ends at a StopIteration. Unlike `should_stop`, that does not wait for `min_epochs`.
    """
    patch(cleanup, trainer.fit_loop, "on_advance_start", gates.start_epoch)
    patch(cleanup, trainer.fit_loop, "on_advance_end", gates.end_epoch)
    patch(cleanup, trainer.fit_loop.epoch_loop, "advance", gates.run_batch)
    patch(cleanup, trainer.fit_loop.epoch_loop, "_should_check_val_fx", gates.validates_now)


def batches_that_stepped(trainer: Any) -> int:
    """Return the step that Lightning gives its loggers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def step_values(trainer: Any, seen: dict[str, Any]) -> Iterator[Logged]:
    """What `self.log` has been given since `seen` was last updated."""
    for key, metric in trainer._results.items():
        meta, value = metric.meta, metric._forward_cache
        if meta.on_step and meta.logger and value is not None and value is not seen.get(key):
            seen[key] = value
            yield Logged(meta.name, meta.dataloader_idx, value, meta.on_epoch)


def epoch_values(trainer: Any) -> Iterator[Logged]:
    """Only values that Lightning has already reduced, since reducing can be a collective."""
    for metric in trainer._results.values():
        meta = metric.meta
        if meta.on_epoch and meta.logger and not metric.has_reset and metric._computed is not None:
            yield Logged(meta.name, meta.dataloader_idx, metric._computed)


def last_saved(checkpointer: Any) -> str:
    return str(checkpointer._last_checkpoint_saved)


def starts_own_processes(trainer: Any) -> bool:
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def injects_sampler(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def share_launcher(source: Any, target: Any) -> None:
    """Ranks that were started for one trainer are then not started again for the other."""
    target._launcher = source._launcher


def logs_hparams(holder: Any) -> bool:
    """Return False for None, and after `save_hyperparameters(logger=False)`."""
    return holder is not None and bool(holder._log_hyperparams)
