"""Fits the training figures of `Trainer.log` into the canonical stream."""

import math
from collections.abc import Mapping
from typing import Any

from hookbus.adapterkit import Adapter

_COUNTERS = ("epoch", "num_input_tokens_seen")
_CANONICAL = {"grad_norm": "grad/norm", "learning_rate": "optim/lr"}


class TrainingLogs:
    def __init__(self, loop: Adapter) -> None:
        self._loop = loop
        self._counters: dict[str, Any] = {}

    def take_counters(self, logs: dict[str, Any]) -> None:
        """Remove the counters that come with every call, and log those that have moved."""
        counters = {name: logs.pop(name) for name in _COUNTERS if name in logs}
        moved = {
            name: value for name, value in counters.items() if self._counters.get(name) != value
        }
        self._counters.update(moved)
        self._loop.events.log(moved, "train")

    def log(self, logs: dict[str, Any]) -> None:
        events = self._loop.events
        own = {name: logs.pop(name) for name in _CANONICAL if type(logs.get(name)) in (float, int)}
        if own:
            events.supplement(lambda logged: _news(own, logged))
        # `train/loss` is each update's own. These are means over several.
        names = {"loss": "loss_interval"}
        if "total_flos" in logs:
            names["train_loss"] = "loss_overall"
        events.log({names.get(name, name): value for name, value in logs.items()}, "train")


def _news(own: Mapping[str, float], logged: Mapping[str, float]) -> dict[str, float]:
    """Leave out what the step has logged already, and keep apart what differs from it."""
    news = {}
    for name, value in own.items():
        canonical = _CANONICAL[name]
        known = [number for key, number in logged.items() if key.startswith(canonical)]
        if name == "grad_norm" and not known and math.isfinite(value):
            news[canonical] = value
        elif not any(math.isclose(value, number, rel_tol=1e-3) for number in known):
            news[f"train/{name}"] = value
    return news
