from typing import Any

import torch

import hookbus


class WeightAverage:
    """Evaluates with a moving average of the weights, and trains on with the real ones."""

    def __init__(self, decay: float = 0.99) -> None:
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}
        self.real: dict[str, torch.Tensor] = {}

    @hookbus.hookimpl
    @torch.no_grad()
    def step_end(self, loop: hookbus.Loop) -> None:
        for name, weight in loop.named_parameters():
            # A restored state is on the host.
            average = self.average.get(name, weight).to(weight)
            self.average[name] = average.lerp(weight, 1 - self.decay)

    @hookbus.hookimpl
    @torch.no_grad()
    def evaluation_start(self, loop: hookbus.Loop) -> None:
        # Outside a fit, the user may have loaded other weights, such as the best ones.
        for name, weight in loop.named_parameters() if loop.in_fit else ():
            if name in self.average:
                self.real[name] = weight.detach().clone()
                weight.data.copy_(self.average[name])

    @hookbus.hookimpl
    @torch.no_grad()
    def evaluation_end(self, loop: hookbus.Loop) -> None:
        for name, weight in loop.named_parameters():
            if name in self.real:
                weight.data.copy_(self.real.pop(name))

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]
