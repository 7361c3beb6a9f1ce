"""Finds the training state that a user's step function refers to."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from hookbus.torchkit._models import unwrap_model
from hookbus.torchkit._optimizers import unwrap_optimizer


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
    # Accelerate and Fabric keep the scaler for the user.
    values += [v.scaler for v in values if type(v).__name__ == "Accelerator"]
    values += [
        getattr(v.strategy.precision, "scaler", None)
        for v in values
        if type(v).__name__ == "Fabric"
    ]
    return [unwrap_optimizer(unwrap_model(v)) for v in values if isinstance(v, kinds)]
