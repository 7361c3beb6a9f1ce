"""Relays the runs of one evaluator."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Events

from hookbus.adapterkit import Adapter, LoaderNames, OutputMetrics, Relay, guarded, guarded_around
from hookbus.torchkit import world_size
from hookbus_ignite import private
from hookbus_ignite.handlers import is_searching, listening
from hookbus_ignite.relay import EngineRelay

_TRAINING_EVENTS = (Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)


class Evaluator(Relay):
    def __init__(self, loop: Adapter, training: EngineRelay, engine: Any, label: str) -> None:
        super().__init__(loop)
        self._training, self._engine = training, engine
        self._loaders, self._outputs = LoaderNames(label), OutputMetrics()
        self._loader: str | None = None
        self._is_reported = False

    def run_or_stop(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._fit_stops_here():
            raise private.termination()  # Returning would leave the handler without metrics.
        return self._run(run, *args, **kwargs)

    @guarded
    def _fit_stops_here(self) -> bool:
        engine, events = self.loop.trainer, self.loop.events
        if not events.in_fit or engine.last_event_name not in _TRAINING_EVENTS:
            return False
        if engine.last_event_name == Events.ITERATION_COMPLETED:
            self._training.end_iteration()
        # A rank that evaluates alone must not skip handlers that the others go through.
        if stops := world_size() == 1 and events.stops_before("evaluation"):
            engine.terminate()
        return stops

    @guarded_around
    def _run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        events = self.loop.events
        if not events.in_fit and is_searching(self.loop.trainer):
            return run(*args, **kwargs)
        handlers = {
            Events.STARTED: self._started,
            Events.ITERATION_STARTED: self._iteration_started,
            Events.ITERATION_COMPLETED: self._iteration_completed,
        }
        self._is_reported = False
        self._training.follow(self._report_if_complete)
        try:
            with listening(self._engine, handlers):
                result = run(*args, **kwargs)
            self._report()
            return result
        finally:
            self._training.follow(None)
            events.evaluation_end()

    def _report_if_complete(self) -> None:
        if self._engine.last_event_name == Events.COMPLETED:
            self._report()

    def _report(self) -> None:
        if self.loop.evaluating and not self._is_reported:
            self._is_reported = True
            self.loop.events.report(self._engine.state.metrics, self._loader)

    @guarded
    def _started(self) -> None:
        training, data = self.loop.trainer.state, self._engine.state.dataloader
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
