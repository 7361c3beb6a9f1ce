from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import hookbus
from hookbus.adapterkit import guarded, guarded_around
from hookbus.patching import patch
from hookbus_example.coach import Coach


class CoachAdapter(hookbus.Adapter):
    framework = "coach"

    @classmethod
    def accepts(cls, trainer: object) -> bool:
        return isinstance(trainer, Coach)

    @property
    def model(self) -> Any:
        return self.trainer.model

    @property
    def optimizers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def attach(self, cleanup: ExitStack) -> None:
        self.trainer.listeners.append(self.relay)
        cleanup.callback(self.trainer.listeners.remove, self.relay)
        patch(cleanup, self.trainer, "fit", self.around_fit)

    @guarded_around
    def around_fit(self, fit: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.events.ending_fit():
            self.events.fit_start()
            fit(*args, **kwargs)

    @guarded
    def relay(self, event: str, value: Any) -> None:
        events = self.events
        if event == "epoch":
            events.epoch_end()
            if not events.stops_before("epoch"):
                events.epoch_start(value)
            self.trainer.halt = events.stops_before("batch")
        elif event == "batch":
            events.batch_start(value)
        elif event == "loss":
            events.record(value)
            events.batch_end()
            self.trainer.halt = not self.evaluating and events.stops_before("evaluation")
        elif event == "checking":
            events.evaluation_start("val")
        elif event == "checked":
            events.evaluation_end(complete=True)

    def run_quietly(self, feed: Any, undo: Any, /, loader: Any) -> None:
        undo.keep(self.model, *self.optimizers)
        undo.keep_attributes(self.trainer)
        self.trainer.listeners = []
        with self.listening():
            self.trainer.fit(feed(loader))
