"""Finds the rate that an update used, where the optimizer chooses it itself."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_KEYS = frozenset({"relative_step", "growth_rate", "scheduled_lr", "init_eta"})
_WARM_UP_KEYS = frozenset({"warmup", "warmup_steps", "warmup_updates"})
_WARM_UP_ATTRIBUTES = ("num_warm_up_iterations", "num_warmup_iters", "warmup_steps")


def ignores_its_rate(optimizer: Any) -> bool:
    """Say whether the optimizer takes no notice of `lr`, as Adafactor does with relative steps."""
    return any(_is_relative(group) for group in optimizer.param_groups)


class RateReader:
    """Reads one optimizer. Call `start` just before each update, and `finish` just after it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._warms_up = any(getattr(optimizer, name, 0) for name in _WARM_UP_ATTRIBUTES)
        keys = {key for group in optimizer.param_groups for key in group}
        self._plain = not (self._warms_up or keys & (_KEYS | _WARM_UP_KEYS) or "lr_max" in keys)
        self._before: list[Any] = []
        self._scales: list[Any] = []
        self._passed_on: list[Any] | None = None

    def start(self) -> None:
        groups = self._optimizer.param_groups
        self._before, self._passed_on = [group.get("lr") for group in groups], None
        if not self._plain:
            # Prodigy and D-Adaptation multiply `lr` by their estimate from the update before.
            self._scales = [g.get("d", 1.0) if "growth_rate" in g else 1.0 for g in groups]

    def parent_called(self) -> None:
        """Note the rates that a subclass's `step` hands to its parent's, which does the update."""
        self._passed_on = [group.get("lr") for group in self._optimizer.param_groups]

    def finish(self) -> list[Any] | None:
        """Return None if each group used its `lr`. Otherwise its rate, or None if unknowable."""
        groups, before, used = self._optimizer.param_groups, self._before, self._passed_on
        if used is None:
            after = [group.get("lr") for group in groups]
            if self._plain and _same(before, after):
                return None
            # A rate that changed within the step may be this update's or the next one's.
            used = before if _same(before, after) else [None] * len(groups)
        if self._plain:
            return None if _same(before, used) else used
        return list(map(self._rate, groups, used, self._scales))

    def _rate(self, group: Mapping[str, Any], setting: Any, scale: Any) -> Any:
        if _is_relative(group):
            return self._relative_rate(group)
        if "scheduled_lr" in group:
            return group["scheduled_lr"]
        hidden = self._warms_up or "init_eta" in group or any(map(group.get, _WARM_UP_KEYS))
        return None if hidden or setting is None else setting * scale

    def _relative_rate(self, group: Mapping[str, Any]) -> float | None:
        if group.get("scale_parameter"):
            return None  # Each parameter has a rate of its own.
        states = (self._optimizer.state.get(parameter, {}) for parameter in group["params"])
        step = group.get("step") or next((s["step"] for s in states if "step" in s), None)
        if not step:
            return None
        limit = 1e-6 * float(step) if group.get("warmup_init") else 1e-2
        return min(limit, 1 / math.sqrt(step))


def _is_relative(group: Mapping[str, Any]) -> bool:
    return bool(group.get("relative_step")) or group.get("lr") is None


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    # Comparing tensors would wait for their device.
    return len(first) == len(second) and all(
        a is b or (isinstance(a, float | int) and isinstance(b, float | int) and a == b)
        for a, b in zip(first, second, strict=True)
    )
