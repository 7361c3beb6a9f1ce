"""Gives each of a framework's metrics its canonical name. See docs/events.md."""

import itertools
import re
from typing import Literal, TypeAlias

from hookbus.loop import Phase

LOSS = "train/loss"
Source: TypeAlias = Literal["step", "epoch", "eval", "logged"]
"""A step's batches, a training epoch, an evaluation, or a call of the framework's logger."""

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "predict"), "test"),
}


def split_phase(name: str) -> tuple[Phase | None, str]:
    """Split a name such as `valid_loss` or `test/ood` into its phase, if any, and the rest."""
    head, *rest = re.split("[_/]", name, maxsplit=1)
    return (_PHASES[head], "".join(rest)) if head in _PHASES else (None, name)


def without_phase(phase: Phase, name: str) -> str:
    found, rest = split_phase(name)
    return rest if found == phase and rest else name


class MetricNames:
    """Takes the first free spelling, so that two different metrics never share one."""

    def __init__(self) -> None:
        self._names: dict[tuple[Phase, Source, str, str | None], str] = {}
        self._sources = {LOSS: "update"}

    def name(self, phase: Phase, source: Source, name: str, loader: str | None = None) -> str:
        key = (phase, source, name, loader)
        if key not in self._names:
            self._names[key] = self._choose(*key)
        return self._names[key]

    def _choose(self, phase: Phase, source: Source, name: str, loader: str | None) -> str:
        named, rest = split_phase(name)
        if named and rest and source in ("epoch", "logged"):
            # Modules often log validation results at the end of a training epoch.
            phase = named
        if source == "logged" and phase != "train":
            return self.name(phase, "eval", name, loader)
        suffix = "" if loader is None else f"/{loader}"
        short = f"{phase}/{without_phase(phase, name)}"
        other_source = self._sources.get(short + suffix, source) != source
        spellings = itertools.chain(
            [short, f"{short}_{source}" if other_source else f"{phase}/{name}"],
            (f"{short}_{number}" for number in itertools.count(2)),
        )
        free = next(s + suffix for s in spellings if s + suffix not in self._sources)
        self._sources[free] = source
        return free
