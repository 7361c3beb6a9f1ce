"""Logs the loss, the epoch and the user's own metrics under the canonical names."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop

LOSS = "train/loss"
_PHASE_WORDS = {"train": "training|train", "val": "validation|valid|val|eval", "test": "test"}
_PREFIXES = {phase: re.compile(rf"({words})[_/](?=.)") for phase, words in _PHASE_WORDS.items()}


class Metrics:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str, str | None], str] = {}
        self._sources = {LOSS: "update"}
        self._step_names: dict[str, str] = {}
        self._echoes: set[str] = set()

    @hookimpl
    def step_end(self, loop: Loop, metrics: Mapping[str, Any]) -> None:
        names = self._step_names
        values = {names.get(name) or self._step_name(name): v for name, v in metrics.items()}
        values["epoch"] = float(loop.epoch)
        if loop.loss is not None:
            values[LOSS] = loop.loss
        loop.log_gathered("the loss", values, self._finish_step)

    @hookimpl
    def metrics_reported(self, loop: Loop, metrics: Mapping[str, Any], loader: str | None) -> None:
        source = "eval" if loop.evaluating else "epoch"
        loop.bus.log({self._name(loop.phase, source, n, loader): v for n, v in metrics.items()})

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

    def _step_name(self, name: str) -> str:
        canonical = self._step_names[name] = self._name("train", "step", name, None)
        if _without_prefix("train", name) == "loss":
            self._echoes.add(canonical)
        return canonical

    def _name(self, phase: str, source: str, name: str, loader: str | None) -> str:
        """The first free spelling, so that two different metrics never share one."""
        key = (phase, source, name, loader)
        if key not in self._names:
            if source == "epoch":  # Modules often log validation results at the end of an epoch.
                phase = next((p for p, prefix in _PREFIXES.items() if prefix.match(name)), phase)
            suffix = "" if loader is None else f"/{loader}"
            short = f"{phase}/{_without_prefix(phase, name)}"
            other_source = self._sources.get(short + suffix, source) != source
            spellings = itertools.chain(
                [short, f"{short}_{source}" if other_source else f"{phase}/{name}"],
                (f"{short}_{number}" for number in itertools.count(2)),
            )
            free = next(s + suffix for s in spellings if s + suffix not in self._sources)
            self._names[key], self._sources[free] = free, source
        return self._names[key]


def _without_prefix(phase: str, name: str) -> str:
    prefix = _PREFIXES[phase].match(name)
    return name[prefix.end() :] if prefix else name


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))
