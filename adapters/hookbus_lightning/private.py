"""Every use of Lightning's private API.

Its public metric dicts do not say which values are new, and a logger gets only every 50th step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from hookbus.patching import patch


class Logged(NamedTuple):
    name: str
    loader: int | None
    value: Any
    also_per_epoch: bool = False


def after_module_hooks(
    cleanup: ExitStack, trainer: Any, batch: Callable[[], None], epoch: Callable[[], None]
) -> None:
    """Call these once the module, whose hooks follow those of callbacks, has logged too."""
    for name, then in (("on_batch_end", batch), ("on_epoch_end", epoch)):
        patch(cleanup, trainer._logger_connector, name, _Then(then))


class _Then:
    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def __call__(self, original: Callable[[], None]) -> None:
        original()
        self._then()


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


def logs_hparams(module: Any) -> bool:
    """False after `save_hyperparameters(logger=False)`."""
    return bool(module._log_hyperparams)
