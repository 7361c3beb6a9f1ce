"""Reads and sets the rates of torch optimizers and their schedulers."""

import gc
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hookbus.errors import SetupError, expect
from hookbus.torchkit._own_rates import ignores_its_rate
from hookbus.torchkit._private import SCHEDULER_RATES
from hookbus.torchkit._tensors import is_tensor

_SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr")
_NOT_SETTINGS = frozenset(
    {"params", "param_names", "betas", "max_momentum", "base_momentum", *_SCHEDULE_KEYS}
)


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer behind any proxies, which have no state of their own."""
    while is_optimizer(inner := getattr(optimizer, "optimizer", None)) and inner is not optimizer:
        if getattr(optimizer, "state", None) is not getattr(inner, "state", optimizer):
            break
        optimizer = inner
    return optimizer


def is_optimizer(value: object) -> bool:
    return (
        not isinstance(value, type)
        and hasattr(value, "param_groups")
        and callable(getattr(value, "step", None))
    )


def inner_optimizers(optimizer: Any, outer: tuple[Any, ...] = ()) -> list[Any]:
    """Return the optimizers that do the updating inside a wrapper such as Lookahead or SAM."""
    held: list[Any] = []
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if name not in ("state", "param_groups"):
            parts = list(value.values()) if isinstance(value, dict) else value
            held += parts if isinstance(parts, list | tuple) else [value]
    outer = (*outer, optimizer)
    inner = {id(o): o for o in held if is_optimizer(o) and not any(o is each for each in outer)}
    found = [leaf for each in inner.values() for leaf in inner_optimizers(each, outer)]
    if len(found) == 1 and hasattr(optimizer, "consolidate_state_dict"):
        return [optimizer]  # ZeRO's inner optimizer has only this rank's share.
    return found or [optimizer]


def checked_optimizers(given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    found = [unwrap_optimizer(optimizer) for optimizer in listed]
    valid = bool(found) and all(is_optimizer(o) for each in found for o in inner_optimizers(each))
    expect("optimizer", given, valid, "a torch optimizer or a list of them, as in optimizer=opt")
    return found


def counted_updates(optimizers: Sequence[Any]) -> int:
    """Return the most updates that any of these has counted, as Adam does, or else 0."""
    states = (state for o in optimizers for state in getattr(o, "state", {}).values())
    counts = (s["step"] for s in states if isinstance(s, dict) and "step" in s)
    return max(map(int, counts), default=0)


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    """Return each group's settings, with Adam's first beta as its momentum."""
    groups = []
    for group in getattr(optimizer, "param_groups", ()):
        settings = group.copy()
        for name in _NOT_SETTINGS.intersection(group):
            del settings[name]
        for index, beta in enumerate(group.get("betas") or (), 1):
            name = "momentum" if index == 1 and "momentum" not in group else f"beta{index}"
            settings[name] = beta
        groups.append(settings)
    return groups


def find_schedulers(optimizers: Sequence[Any]) -> list[Any]:
    """Return torch's schedulers of these optimizers."""
    if "torch" not in sys.modules:
        return []
    base = sys.modules["torch"].optim.lr_scheduler.LRScheduler
    return [each for each in any_schedulers(optimizers) if isinstance(each, base)]


def any_schedulers(optimizers: Sequence[Any]) -> list[Any]:
    """Return the schedulers of any library. An optimizer has no link to them, so all are tried."""
    inner = {id(leaf) for optimizer in optimizers for leaf in inner_optimizers(optimizer)}
    bases = [cls for cls in _families([object]) if cls.__name__.endswith(("Scheduler", "Schedule"))]
    classes = {cls for cls in _families(bases) if hasattr(cls, "step")}
    # An object refers to its class, and this scan is faster than one in Python.
    candidates = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    return [
        each
        for each in candidates
        if inner.intersection(map(id, inner_optimizers(getattr(each, "optimizer", None))))
    ]


def _families(bases: Iterable[type]) -> Iterable[type]:
    """Return these classes and all that derive from them."""
    found: dict[int, type] = {}
    pending = list(bases)
    while pending:
        if id(cls := pending.pop()) not in found:
            found[id(cls)] = cls
            pending += type.__subclasses__(cls)
    return found.values()


def describe_schedulers(schedulers: Iterable[Any]) -> dict[str, Collection[str]]:
    return {
        type(each).__name__: ("lr", "momentum")
        if getattr(each, "cycle_momentum", False)
        else ("lr",)
        for each in schedulers
        if each is not None
    }


def peak_rates(optimizers: Sequence[Any]) -> list[float]:
    for optimizer in filter(ignores_its_rate, optimizers):
        raise SetupError(
            f"This {type(optimizer).__name__} sets its own rate, so there is none to find. "
            "To search, give it lr= and relative_step=False."
        )
    return [rate for o in optimizers for rate in _peaks(o, find_schedulers([o]))]


def set_rates(optimizers: Sequence[Any], rates: Sequence[float]) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group, rate in zip(groups, rates, strict=True):
        if is_tensor(group["lr"]):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def rescale_rates(optimizers: Sequence[Any], rates: Sequence[float]) -> None:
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
                for name in vars(scheduler).keys() & SCHEDULER_RATES:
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
