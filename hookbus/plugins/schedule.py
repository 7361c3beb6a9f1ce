"""Logs the hyperparameters that each update really used, and sums up each fit's schedule."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from hookbus.errors import FitRetried
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.media import Image, add_legend, new_figure, style_axes, thin
from hookbus.torchkit import is_tensor

_EVERY_STEP = ("lr", "momentum", "weight_decay")
_RATE = "optim/lr"
_MOST_POINTS = 4000


class _Trace:
    """One hyperparameter of one group. Thinning keeps its ends and extremes exact."""

    def __init__(self, setting: str, group: str) -> None:
        self.setting, self.group = setting, group
        self.steps: list[int] = []
        self.values: list[float] = []

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)
        if len(self.steps) > _MOST_POINTS:
            kept = thin(self.values, _MOST_POINTS // 2).tolist()
            self.steps = [self.steps[index] for index in kept]
            self.values = [self.values[index] for index in kept]


class _Group:
    """A parameter group: what is logged at each step, and what is only once it has changed."""

    def __init__(self, suffix: str, settings: dict[str, Any]) -> None:
        self.suffix = suffix
        self.keys = {name: f"optim/{name}{suffix}" for name in _EVERY_STEP if name in settings}
        self.steady = {
            name: value
            for name, value in settings.items()
            if name not in _EVERY_STEP and isinstance(value, float) and not math.isnan(value)
        }


class Schedule:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._traces: dict[str, _Trace] = {}
        self._optimizers: list[Any] = []
        self._groups: dict[int, list[_Group]] = {}
        self._used: dict[str, Any] = {}
        self._rate_keys: set[str] = set()
        self._params: dict[str, Any] = {}
        self._params_are_due = False
        self._kinds: set[type] = set()

    @hookimpl
    def fit_start(self, loop: Loop) -> None:
        self._reset()
        schedulers = loop.schedulers()
        driven = {name for names in schedulers.values() for name in names}
        sizes = [
            (math.prod(p.shape), getattr(p, "requires_grad", getattr(p, "trainable", True)))
            for _, p in loop.named_parameters()
        ]
        self._kinds = set(map(type, loop.updating_optimizers))
        self._params = {
            "framework": loop.framework,
            "optimizer": _names(loop.optimizers),
            "scheduler": ", ".join(sorted(schedulers)) or None,
            "total_parameters": sum(size for size, _ in sizes),
            "trainable_parameters": sum(size for size, trainable in sizes if trainable),
        }
        for optimizer in loop.updating_optimizers:
            for group, settings in _groups(loop, optimizer):
                for name, value in settings.items():
                    if name not in driven and value is not None:
                        self._params[f"optim/{name}{group}"] = value
        # They wait for the first step, before which a trainer may retry with a smaller batch.
        self._params_are_due = True

    def _log_first_params(self, loop: Loop) -> None:
        self._params_are_due = False
        _log_params(loop, {**self._params, **loop.describe()})

    @hookimpl
    def optimizer_before(self, loop: Loop, optimizer: Any) -> None:
        current = loop.hyperparameters(optimizer)
        if loop.updating_optimizers != self._optimizers:
            self._optimizers, self._groups = list(loop.updating_optimizers), {}
        if not current:
            name = type(optimizer).__name__
            loop.notice(
                "Schedule", f"{name} has no rates to log. Its adapter needs `hyperparameters`."
            )
        groups = self._groups.get(id(optimizer), ())
        if len(groups) != len(current):
            groups = self._regroup(loop, optimizer)
        for group, settings in zip(groups, current, strict=True):
            if not group.steady.items() <= settings.items():
                self._follow_changes(group, settings, loop.step)
            for name, key in group.keys.items():
                value: Any = settings.get(name)
                if isinstance(value, (float, int, numbers.Real)):
                    self._used[key] = float(value)
                elif is_tensor(value):
                    self._used[key] = value.clone()

    @hookimpl
    def optimizer_after(self, loop: Loop, optimizer: Any, rates: Sequence[Any] | None) -> None:
        if rates is None:
            return
        settings = loop.hyperparameters(optimizer)
        for group, rate, now in zip(self._groups[id(optimizer)], rates, settings, strict=True):
            key = _RATE + group.suffix
            self._params.pop(key, None)
            self._used.pop(key, None)
            if rate is None:
                self._params[key] = "set by the optimizer"
                key, rate = f"{_RATE}_setting{group.suffix}", now.get("lr")
                self._traces.setdefault(key, _Trace("lr_setting", group.suffix))
            if rate is not None:
                self._used[key] = rate.clone() if is_tensor(rate) else float(rate)

    def _regroup(self, loop: Loop, optimizer: Any) -> list[_Group]:
        known = {group.suffix: group for group in self._groups.get(id(optimizer), ())}
        groups = self._groups[id(optimizer)] = [
            known.get(suffix) or _Group(suffix, settings)
            for suffix, settings in _groups(loop, optimizer)
        ]
        for group in groups:
            for name, key in group.keys.items():
                self._traces.setdefault(key, _Trace(name, group.suffix))
            if group.suffix:
                self._rate_keys.add(_RATE + group.suffix)
                self._traces.setdefault(_RATE, _Trace("lr", ""))
        if type(optimizer) not in self._kinds:
            self._kinds.add(type(optimizer))
            if self._params_are_due:
                self._log_first_params(loop)
            _log_params(loop, {"optimizer": _names(self._optimizers)})
        return groups

    def _follow_changes(self, group: _Group, settings: dict[str, Any], step: int) -> None:
        for name in [name for name, first in group.steady.items() if settings.get(name) != first]:
            key = group.keys[name] = f"optim/{name}{group.suffix}"
            trace = self._traces.setdefault(key, _Trace(name, group.suffix))
            trace.add(step - 1, group.steady.pop(name))

    @hookimpl
    def step_end(self, loop: Loop) -> None:
        used, self._used = self._used, {}
        loop.log_later(used, self._trace)
        if self._params_are_due:
            self._log_first_params(loop)

    def _trace(self, used: dict[str, Any], step: int) -> dict[str, Any]:
        if self._rate_keys and (keys := self._rate_keys.intersection(used)):
            used[_RATE] = max(float(used[key]) for key in keys | ({_RATE} & used.keys()))
        for key, value in used.items():
            self._traces[key].add(step, float(value))
        return used

    @hookimpl(tryfirst=True)  # Ahead of plugins that upload a model, which takes long.
    def fit_end(self, loop: Loop, error: BaseException | None) -> None:
        if self._params_are_due and not isinstance(error, FitRetried):
            self._log_first_params(loop)
        traces = {key: trace for key, trace in self._traces.items() if trace.values}
        fixed = self._params
        self._reset()  # So as not to keep the optimizers, and with them the model.
        params: dict[str, float] = {}
        varying = set()
        for key, trace in traces.items():
            values = trace.values
            if min(values) < max(values):
                varying.add(trace.setting)
                summary = values[0], values[-1], min(values), max(values)
                names = (f"{key}/{name}" for name in ("initial", "final", "min", "max"))
                params.update(zip(names, summary, strict=True))
            elif fixed.get(key) != values[0]:
                params[key] = values[0]
        _log_params(loop, params)
        for setting in sorted(varying):
            figure = _plot(setting, [t for t in traces.values() if t.setting == setting])
            loop.bus.log({f"fit{loop.fit}/schedule/{setting}": Image(figure)})


def _groups(loop: Loop, optimizer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each group's suffix and settings. A lone group of a lone optimizer has no suffix."""
    optimizers, groups = loop.updating_optimizers, loop.hyperparameters(optimizer)
    prefix = f"/opt{list(optimizers).index(optimizer)}" if len(optimizers) > 1 else ""
    labels = [settings.pop("name", None) for settings in groups]
    if len(groups) == 1:
        yield prefix, groups[0]
        return
    if None in labels or len(set(map(str, labels))) < len(labels):
        labels = [f"group{index}" for index in range(len(groups))]
    for label, settings in zip(labels, groups, strict=True):
        yield f"{prefix}/{label}", settings


def _names(optimizers: Sequence[Any]) -> str:
    return ", ".join(type(optimizer).__name__ for optimizer in optimizers)


def _log_params(loop: Loop, params: dict[str, Any]) -> None:
    loop.bus.log_params({f"fit{loop.fit}/{name}": value for name, value in params.items()})


def _plot(setting: str, traces: list[_Trace]) -> Any:
    figure = new_figure()
    axes = figure.subplots()
    for trace in traces:
        axes.plot(trace.steps, trace.values, label=trace.group.lstrip("/") or setting)
    style_axes(axes, "step", setting)
    if 1 < len(traces) <= 10:
        add_legend(axes)
    return figure
