"""A home-made trainer, which knows nothing of hookbus."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class Coach:
    def __init__(self, model: Any, optimizer: Any, loss: Any, accumulate: int = 1) -> None:
        self.model, self.optimizer, self.loss, self.accumulate = model, optimizer, loss, accumulate
        self.listeners: list[Callable[[str, Any], None]] = []
        self.halt = False

    def tell(self, event: str, value: Any = None) -> None:
        for listener in self.listeners:
            listener(event, value)

    def fit(self, loader: Iterable[Any], epochs: int = 1, held_out: Iterable[Any] = ()) -> None:
        self.halt = False
        for epoch in range(epochs):
            self.tell("epoch", epoch)
            if self.halt:
                return
            self.model.train()
            for count, (x, y) in enumerate(loader, 1):
                self.tell("batch", (x, y))
                loss = self.loss(self.model(x), y)
                (loss / self.accumulate).backward()
                if count % self.accumulate == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                self.tell("loss", loss)
                if self.halt:
                    return
            self.check(held_out)

    @torch.no_grad()
    def check(self, loader: Iterable[Any]) -> None:
        self.tell("checking")
        self.model.eval()
        for x, y in loader:
            self.tell("batch", (x, y))
            self.tell("loss", self.loss(self.model(x), y))
        self.tell("checked")
