"""Relays the runs of one evaluator."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Events

from hookbus.adapterkit._adapter import Adapter, Relay
from hookbus.adapterkit._guard import guarded, guarded_around
from hookbus.adapterkit._loaders import LoaderNames
from hookbus.adapterkit._outputs import OutputMetrics
from hookbus_ignite.handlers import is_searching, listening
from hookbus_ignite.relay import EngineRelay


class Evaluator(Relay):
    def __init__(self, loop: Adapter, training: EngineRelay, engine: Any, label: str) -> None:
        super().__init__(loop)
        self._training, self._engine = training, engine
        self._loaders, self._outputs = LoaderNames(label), OutputMetrics()
        self._loader: str | None = None

    @guarded_around
    def run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        events = self.loop.events
        if not events.in_fit and is_searching(self.loop.trainer):
            return run(*args, **kwargs)
        handlers = {
            Events.STARTED: self._started,
            Events.ITERATION_STARTED: self._iteration_started,
            Events.ITERATION_COMPLETED: self._iteration_completed,
        }
        try:
            with listening(self._engine, handlers):
                result = run(*args, **kwargs)
            if events.evaluating:
                events.report(self._engine.state.metrics, self._loader)
            return result
        finally:
            events.evaluation_end()

    @guarded
    def _started(self) -> None:
        training, data = self.loop.trainer.state, self._engine.state.dataloader
        if training.output is not None:  # Otherwise the step itself is evaluating.
            self._training.end_iteration()
        phase, self._loader = self._loaders.identify(
            data, self.loop.step, training=training.dataloader
        )
        self.loop.events.evaluation_start(phase, data)

    @guarded
    def _iteration_started(self) -> None:
        if self.loop.evaluating:
            self.loop.events.batch_start(self._engine.state.batch, self._loader)

    @guarded
    def _iteration_completed(self) -> None:
        events, state = self.loop.events, self._engine.state
        if not events.evaluating:
            return
        output = state.output
        if isinstance(output, Mapping):
            events.record(metrics=self._outputs.pick(output, state.batch))
            if "y_pred" in output:
                output = {"predictions": output["y_pred"], "ground_truths": output.get("y")}
        elif isinstance(output, tuple | list) and len(output) == 2 and _is_batched(output[0]):
            output = {"predictions": output[0], "ground_truths": output[1]}
        events.batch_end(output)


def _is_batched(value: object) -> bool:
    return getattr(value, "ndim", 0) > 0
