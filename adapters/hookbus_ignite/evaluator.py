"""Relays the runs of one evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ignite.engine import Events

from hookbus.loaders import LoaderNames, same_data
from hookbus.loop import Phase
from hookbus_ignite.handlers import is_searching, listening

if TYPE_CHECKING:
    from hookbus_ignite.adapter import IgniteAdapter


class Evaluator:
    def __init__(self, loop: IgniteAdapter, engine: Any, name: str) -> None:
        self._loop, self._engine, self._loaders = loop, engine, LoaderNames()
        head, _, rest = name.partition("/")
        phases: dict[str, Phase] = {"train": "train", "test": "test"}
        phases |= dict.fromkeys(("val", "valid", "validation"), "val")
        self._phase: Phase = phases.get(head, "val")
        self._name = rest if head in phases else name
        self._loader: str | None = None

    def run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loop, state = self._loop, self._engine.state
        if not loop.events.in_fit and is_searching(loop.trainer):
            return run(*args, **kwargs)
        events = loop.events
        handlers = {
            Events.STARTED: self._started,
            Events.ITERATION_STARTED: lambda: events.batch_start(state.batch, self._loader),
            Events.ITERATION_COMPLETED: self._iteration_completed,
        }
        try:
            with listening(self._engine, handlers):
                result = run(*args, **kwargs)
            events.report(self._engine.state.metrics, self._loader)
            return result
        finally:
            events.evaluation_end()

    def _started(self) -> None:
        loop, data = self._loop, self._engine.state.dataloader
        loop.end_iteration()
        phase: Phase
        if self._phase != "train" and same_data(data, loop.trainer.state.dataloader):
            phase, number = "train", None
        else:
            phase, number = self._phase, self._loaders.name(data, loop.step)
        self._loader = "/".join(filter(None, [self._name, number])) or None
        loop.events.evaluation_start(phase)

    def _iteration_completed(self) -> None:
        output = self._engine.state.output
        if isinstance(output, Mapping):
            self._loop.events.record(metrics=output)
            if "y_pred" in output:
                output = {"predictions": output["y_pred"], "ground_truths": output.get("y")}
        elif isinstance(output, tuple | list) and len(output) == 2 and _is_batched(output[0]):
            output = {"predictions": output[0], "ground_truths": output[1]}
        self._loop.events.batch_end(output)


def _is_batched(value: object) -> bool:
    return getattr(value, "ndim", 0) > 0
