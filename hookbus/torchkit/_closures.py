"""Finds the training state that a user's step function refers to."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hookbus.torchkit._models import unwrap_model
from hookbus.torchkit._optimizers import unwrap_optimizer

_SCALER_DEPTH = 3


def reachable(function: Callable[..., Any]) -> dict[str, Any]:
    """The variables that a function, method, partial or callable object can see, by name."""
    if isinstance(function, functools.partial):
        positional = {f"argument {index}": value for index, value in enumerate(function.args)}
        return {**reachable(function.func), **positional, **function.keywords}
    if not inspect.isfunction(function):
        return dict(getattr(getattr(function, "__self__", function), "__dict__", {}))
    found = {
        n: function.__globals__[n] for n in function.__code__.co_names if n in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    wrapped = getattr(function, "__wrapped__", None)
    return found if wrapped is None else {**reachable(wrapped), **found}


def trainable_state(function: Callable[..., Any]) -> list[Any]:
    """The modules, optimizers, schedulers and loss scalers that a step can change."""
    torch = sys.modules["torch"]
    kinds = (
        torch.nn.Module,
        torch.optim.Optimizer,
        torch.optim.lr_scheduler.LRScheduler,
        torch.amp.GradScaler,
    )
    values = list(reachable(function).values())
    found = [unwrap_optimizer(unwrap_model(v)) for v in values if isinstance(v, kinds)]
    others = (value for value in values if not isinstance(value, kinds))
    return [*found, *(scaler for value in others for scaler in _scalers_in(value, _SCALER_DEPTH))]


def _scalers_in(value: Any, depth: int) -> Iterator[Any]:
    """Find the loss scalers that a library's helper object keeps for the user."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.amp.GradScaler):
        yield value
    elif depth and not (inspect.ismodule(value) or inspect.isclass(value)):
        for attribute in list(getattr(value, "__dict__", {}).values()):
            yield from _scalers_in(attribute, depth - 1)
