"""Relays the events of the training engine."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from ignite.engine import Events

from hookbus.adapterkit import Adapter, OutputMetrics, Relay, guarded, guarded_around, loss_in
from hookbus_ignite.handlers import is_searching, listening

_STATE = "hookbus"


class EngineRelay(Relay):
    def __init__(self, loop: Adapter, transform: Callable[[Any], Any] | None) -> None:
        super().__init__(loop)
        self._transform, self._outputs = transform, OutputMetrics()
        self._seen: dict[str, Any] = {}
        self._saved: Mapping[str, Any] | None = None
        self._evaluator_report: Callable[[], None] | None = None

    def follow(self, report: Callable[[], None] | None) -> None:
        """Take the function that reports the results of the evaluator that is running."""
        self._evaluator_report = report

    @guarded_around
    def run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self.loop.trainer
        if is_searching(engine):
            return run(*args, **kwargs)
        handlers = {
            Events.EPOCH_STARTED: self._epoch_started,
            Events.ITERATION_STARTED: self._iteration_started,
            Events.ITERATION_COMPLETED: self._iteration_completed,
            Events.EPOCH_COMPLETED: self._epoch_completed,
        }
        self._seen = dict(engine.state.metrics)
        with self.loop.events.ending_fit(), listening(engine, handlers):
            try:
                return run(*args, **kwargs)
            finally:
                self.end_iteration()

    @guarded_around
    def state_dict(self, state_dict: Callable[[], Any], /) -> Any:
        state = state_dict()
        if self.loop.in_fit and self.loop.events.has_plugin_state:
            self._catch_up()
        state[_STATE] = self.loop.events.state_dict()
        return state

    @guarded_around
    def load_state_dict(self, load: Callable[[Any], Any], /, state_dict: Any) -> Any:
        result = load(state_dict)
        self._saved = state_dict.get(_STATE)
        return result

    @guarded
    def _epoch_started(self, batches_in: int = 0) -> None:
        events, state = self.loop.events, self.loop.trainer.state
        if not events.in_fit:
            done, window = state.iteration - batches_in, self.loop.accumulation()
            saved, self._saved = self._saved, None
            events.fit_start(done, done // window if window > 1 else None, saved if done else None)
        if not self._stop_before("epoch"):
            events.epoch_start(state.epoch - 1)
            self._stop_before("batch")

    @guarded
    def _iteration_started(self) -> None:
        if not self.loop.events.in_epoch:  # Going on after `interrupt` fires no start events.
            self._epoch_started(batches_in=1)
        if not self.loop.events.stopped:
            self.loop.events.batch_start(self.loop.trainer.state.batch)

    @guarded
    def end_iteration(self) -> None:
        events, engine = self.loop.events, self.loop.trainer
        if events.evaluating or not events.in_batch:
            return
        output = engine.state.output
        if output is not None:
            self._record_output(output)
        if engine.state.metrics:
            # A running average named like an output is a second metric.
            taken = {"loss", *(output if isinstance(output, Mapping) else ())}
            fresh = self._fresh_metrics().items()
            events.record(metrics={f"{k}_running" if k in taken else k: v for k, v in fresh})
        events.batch_end(output)

    @guarded
    def _iteration_completed(self) -> None:
        self.end_iteration()
        self._stop_before("evaluation")

    def _stop_before(self, what: Literal["batch", "epoch", "evaluation"]) -> bool:
        if stops := self.loop.events.stops_before(what):
            self.loop.trainer.terminate()
        return stops

    @guarded
    def _record_output(self, output: Any) -> None:
        events = self.loop.events
        if self._transform is not None:
            output = self._transform(output)
        if type(output) is float or not isinstance(output, Mapping):
            events.record(loss_in(output))
        elif self._transform is None:
            events.record(metrics=self._outputs.pick(output, self.loop.trainer.state.batch))
        else:
            events.record(metrics=output)

    @guarded
    def _epoch_completed(self) -> None:
        self._end_epoch()
        self._stop_before("epoch")

    def _end_epoch(self) -> None:
        self.loop.events.report(self._fresh_metrics())
        self.loop.events.epoch_end()

    def _catch_up(self) -> None:
        """Call the hooks that are due, since the user's handlers come before ours."""
        engine = self.loop.trainer
        if self._evaluator_report is not None:
            self._evaluator_report()
        elif engine.last_event_name == Events.ITERATION_COMPLETED:
            self.end_iteration()
        elif engine.last_event_name == Events.EPOCH_COMPLETED:
            self._end_epoch()

    def _fresh_metrics(self) -> dict[str, Any]:
        seen, self._seen = self._seen, dict(self.loop.trainer.state.metrics)
        return {name: value for name, value in self._seen.items() if value is not seen.get(name)}
