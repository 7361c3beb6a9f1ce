"""Logs each step's loss, epoch and metrics."""

import math
from collections.abc import Mapping
from typing import Any

from hookbus.adapterkit import split_phase
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop

LOSS = "train/loss"


class Metrics:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._echoes: set[str] = set()

    @hookimpl
    def step_end(self, loop: Loop, values: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        if not self._seen.issuperset(metrics):
            for name, canonical in zip(metrics, values, strict=False):
                if name not in self._seen and split_phase(name) in (
                    (None, "loss"),
                    ("train", "loss"),
                ):
                    self._echoes.add(canonical)
            self._seen.update(metrics)
        loop.log_gathered("the loss", {**values, "epoch": float(loop.epoch)}, self._finish_step)

    def _finish_step(self, ranks: list[dict[str, Any]], step: int) -> dict[str, Any]:
        values = ranks[0]
        for name in self._echoes & values.keys():
            # Most modules log the loss that they return. It is a second metric once it differs.
            if LOSS in values and _same(float(values[name]), float(values[LOSS])):
                del values[name]
            else:
                self._echoes.discard(name)
        if len(ranks) > 1 and (losses := [float(rank[LOSS]) for rank in ranks if LOSS in rank]):
            values[LOSS] = sum(losses) / len(losses)
        return values


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))
