"""Every use of Aim's private API. `Run.track` cannot take a time, nor say what it replaces."""

from typing import Any

from aim.storage.context import Context


def track(run: Any, value: Any, name: str | None, step: int, time: float, context: Any) -> None:
    run._tracker._track(value, time, name, step, context=context)


def last_step(run: Any, name: str, context: Any) -> int:
    """-1 for a sequence that does not exist."""
    info = run._tracker.sequence_infos.get((Context(context).idx, name))
    return int(info.count) - 1 if info is not None and info.initialized else -1


def stored(run: Any, name: str, context: Any, step: int) -> tuple[Any, float] | None:
    """The value at a step and its time."""
    info = run._tracker.sequence_infos[Context(context).idx, name]
    try:
        return info.val_view[info.step_hash_fn(step)], info.time_view[info.step_hash_fn(step)]
    except KeyError:
        return None
