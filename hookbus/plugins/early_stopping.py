"""Stops a fit that has ceased to improve, or whose loss is no longer finite."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

from hookbus.errors import choices, expect, expect_count
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.torchkit import is_lead

_MOST_BAD_SKIPS = 8
"""A loss scaler recovers from a few batches whose loss is not finite."""


class EarlyStopping:
    """Stops once `monitor` has failed to improve `patience` times in a row.

    A loss or monitored value that is not finite stops the fit as failed.

    Args:
        monitor: A canonical name. A per-step metric is judged by its mean over each epoch.
        patience: Results in a row that may fail to improve. The last of them stops the fit.
        mode: Whether lower ("min") or higher ("max") is better.
        min_delta: How much better than the best a result must be to count.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        patience: int = 3,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        valid = isinstance(monitor, str) and monitor != ""
        expect("monitor", monitor, valid, 'a canonical name, such as "val/loss"')
        expect_count("patience", patience, least=0)
        expect("mode", mode, mode in ("min", "max"), '"min" or "max"')
        valid = isinstance(min_delta, int | float) and 0 <= min_delta < math.inf
        expect("min_delta", min_delta, valid, "a number from 0")
        self._monitor, self._patience, self._min_delta = monitor, patience, min_delta
        self._sign = 1 if mode == "min" else -1
        self._forget()

    def _forget(self) -> None:
        self._best: float | None = None
        self._misses = self._bad_skips = self._steps = 0
        self._total: Any = 0.0
        self._names: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        epoch = {"total": float(self._total), "steps": self._steps}
        return {"monitor": self._monitor, "best": self._best, "misses": self._misses, **epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["monitor"] == self._monitor:
            self._best, self._misses = state["best"], state["misses"]
            self._total, self._steps = state["total"], state["steps"]

    @hookimpl
    def fit_end(self, loop: Loop, error: BaseException | None) -> None:
        if error is None and self._names and self._monitor not in self._names and is_lead():
            known = choices(self._monitor, self._names)
            loop.notice("EarlyStopping", f"{self._monitor!r} was never reported. {known}")
        self._forget()  # Each fit is judged on its own.

    @hookimpl
    def step_end(self, loop: Loop, values: Mapping[str, Any]) -> None:
        self._names.update(values)
        self._bad_skips = 0
        if self._monitor in values:
            self._total, self._steps = self._total + values[self._monitor], self._steps + 1
        if type(loop.loss) is float:
            _check_loss(loop, {"loss": loop.loss}, loop.step)
        elif loop.loss is not None:
            loop.log_later({"loss": loop.loss}, functools.partial(_check_loss, loop))

    @hookimpl
    def step_skipped(self, loop: Loop, loss: Any) -> None:
        self._bad_skips = self._bad_skips + 1 if loss is not None and not math.isfinite(loss) else 0
        if self._bad_skips >= _MOST_BAD_SKIPS:
            _check_loss(loop, {"loss": loss}, loop.step)

    @hookimpl
    def metrics_reported(self, loop: Loop, values: Mapping[str, Any]) -> None:
        self._names.update(values)
        if self._monitor in values and loop.in_fit:
            self._judge(loop, float(values[self._monitor]))

    @hookimpl
    def epoch_end(self, loop: Loop) -> None:
        total, steps, self._total, self._steps = self._total, self._steps, 0.0, 0
        if steps:
            self._judge(loop, float(total) / steps)

    def _judge(self, loop: Loop, own: float) -> None:
        # Rank zero's is the value in the run, and the other ranks' may differ from it.
        if (value := loop.lead_value(f"EarlyStopping/{self._monitor}", own)) is None:
            return
        if not math.isfinite(value):
            loop.stop(f"{self._monitor} was {value} at step {loop.step}", failed=True)
        elif self._best is None or self._sign * (self._best - value) > self._min_delta:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
            if self._misses >= self._patience:
                loop.stop(
                    f"{self._monitor} did not improve on {self._best:.6g} in {self._misses} results"
                )


def _check_loss(loop: Loop, values: Mapping[str, Any], step: int) -> dict[str, Any]:
    if not math.isfinite(loss := float(values["loss"])):
        loop.stop(f"the loss was {loss} at step {step}", failed=True)
    return {}
