"""Every use of W&B's private API."""

from collections.abc import Callable
from typing import Any


def before_finish(run: Any, call: Callable[[], object]) -> None:
    """Run `call` when anyone finishes the run, while it still takes data."""
    from wandb.sdk.wandb_run import TeardownHook, TeardownStage

    def hook() -> None:
        call()

    run._teardown_hooks.insert(0, TeardownHook(hook, TeardownStage.EARLY))


def is_finished(run: Any) -> bool:
    return bool(run._is_finished)
