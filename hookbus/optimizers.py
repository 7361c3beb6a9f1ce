"""Reads and sets the rates of torch optimizers and their schedulers."""

import gc
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hookbus.errors import expect
from hookbus.tensors import is_tensor

_SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr")
_NOT_SETTINGS = frozenset(
    {"params", "param_names", "betas", "max_momentum", "base_momentum", *_SCHEDULE_KEYS}
)


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer that really steps, inside the wrappers of Accelerate, Fabric and Lightning."""
    while type(optimizer).__name__.startswith(("Accelerated", "Fabric", "Lightning")) and (
        inner := getattr(optimizer, "optimizer", None)
    ):
        optimizer = inner
    return optimizer


def checked_optimizers(given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    found = [unwrap_optimizer(optimizer) for optimizer in listed]
    valid = bool(found) and all(hasattr(each, "register_step_pre_hook") for each in found)
    expect("optimizer", given, valid, "a torch optimizer or a list of them, as in optimizer=opt")
    return found


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    groups = []
    for group in optimizer.param_groups:
        settings = group.copy()
        for name in _NOT_SETTINGS.intersection(group):
            del settings[name]
        for index, beta in enumerate(group.get("betas", ()), 1):
            name = "momentum" if index == 1 and "momentum" not in group else f"beta{index}"
            settings[name] = beta
        groups.append(settings)
    return groups


def find_schedulers(optimizers: Sequence[Any]) -> list[Any]:
    """An optimizer has no link to its schedulers, so they are found by what refers to it."""
    scheduled = [o for o in optimizers if any("initial_lr" in group for group in o.param_groups)]
    if not scheduled:
        return []
    base = sys.modules["torch"].optim.lr_scheduler.LRScheduler
    return [
        candidate
        for candidate in gc.get_objects()
        if base in type(candidate).__mro__
        and any(unwrap_optimizer(getattr(candidate, "optimizer", None)) is o for o in scheduled)
    ]


def describe_schedulers(schedulers: Iterable[Any]) -> dict[str, Collection[str]]:
    return {
        type(each).__name__: ("lr", "momentum")
        if getattr(each, "cycle_momentum", False)
        else ("lr",)
        for each in schedulers
    }


def peak_rates(optimizers: Sequence[Any]) -> list[float]:
    return [rate for o in optimizers for rate in _peaks(o, find_schedulers([o]))]


def set_rates(optimizers: Sequence[Any], rates: Sequence[float]) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group, rate in zip(groups, rates, strict=True):
        if is_tensor(group["lr"]):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def rescale(optimizers: Sequence[Any], rates: Sequence[float]) -> None:
    """Move each group's whole schedule so that it peaks at its rate.

    Most schedulers recompute the rate from a copy of their own, so all copies must move.
    """
    remaining = iter(rates)
    for optimizer in optimizers:
        schedulers = find_schedulers([optimizer])
        peaks = _peaks(optimizer, schedulers)
        for index, (group, peak) in enumerate(zip(optimizer.param_groups, peaks, strict=True)):
            rate = next(remaining)
            for key in group.keys() & {"lr", *_SCHEDULE_KEYS}:
                group[key] = _moved(group[key], peak, rate)
            for scheduler in schedulers:
                for name in vars(scheduler).keys() & {"base_lrs", "max_lrs", "_last_lr"}:
                    values = list(getattr(scheduler, name))
                    values[index] = _moved(values[index], peak, rate)
                    setattr(scheduler, name, values)


def _moved(value: Any, peak: float, rate: float) -> Any:
    return value / peak * rate if peak else value + rate


def _peaks(optimizer: Any, schedulers: Sequence[Any]) -> list[float]:
    for scheduler in schedulers:
        if hasattr(scheduler, "max_lrs"):
            return [float(rate) for rate in scheduler.max_lrs]
    # Without a scheduler, these keys are left over from one, and say nothing about the rate.
    keys = ("max_lr", "initial_lr", "lr") if schedulers else ("lr",)
    return [float(next(g[key] for key in keys if key in g)) for g in optimizer.param_groups]
