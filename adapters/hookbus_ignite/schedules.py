"""Ignite's own parameter schedulers, which write absolute values into the optimizer."""

from collections.abc import Iterator, Sequence
from typing import Any

from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler

from hookbus_ignite import private


def attached(engines: Sequence[Any]) -> list[Any]:
    return [
        handler
        for engine in engines
        for handler in private.handler_objects(engine)
        if isinstance(handler, BaseParamScheduler | ParamGroupScheduler)
    ]


def leaves(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield from leaves(scheduler.schedulers) if hasattr(scheduler, "schedulers") else [scheduler]


def rate_setters(engines: Sequence[Any], group: dict[str, Any]) -> list[Any]:
    return [
        scheduler
        for scheduler in dict.fromkeys(leaves(attached(engines)))
        if scheduler.param_name == "lr"
        and rates_of(scheduler)
        and any(each is group for each in scheduler.optimizer_param_groups)
    ]


def rates_of(scheduler: Any) -> list[float]:
    if hasattr(scheduler, "start_value"):
        return [scheduler.start_value, scheduler.end_value]
    return list(getattr(scheduler, "values", ()))


def multiply(scheduler: Any, factor: float) -> None:
    if hasattr(scheduler, "start_value"):
        scheduler.start_value *= factor
        scheduler.end_value *= factor
    else:
        scheduler.values = [value * factor for value in scheduler.values]
