import math
from typing import Any

import hookbus


class BestLoss:
    """Logs the lowest training loss so far."""

    def __init__(self) -> None:
        self.best = math.inf

    @hookbus.hookimpl
    def step_end(self, loop: hookbus.Loop) -> None:
        if loop.loss is not None:
            loop.log_later({"loss": loop.loss}, self.update)  # Never waits for a GPU.

    def update(self, values: dict[str, Any], step: int) -> dict[str, float]:
        self.best = min(self.best, float(values["loss"]))
        return {"train/best_loss": self.best}

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.best = state["best"]
