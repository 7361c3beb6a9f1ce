"""One training job, and the clock that its data loader keeps."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

WARM_UP = 5


class _TimedSGD(torch.optim.SGD):
    """Adds up the model's own time: from `zero_grad` to the end of backward, and the update."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.computing = self._mark = 0.0
        self.register_step_pre_hook(self._lap)  # Ahead of any logger's hook.

    def _lap(self, *_: Any) -> None:
        before, self._mark = self._mark, time.perf_counter()
        self.computing += self._mark - before

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._mark = time.perf_counter()
        super().zero_grad(set_to_none)

    def step(self) -> None:
        self._mark = time.perf_counter()
        super().step()
        self._lap()


class Workload:
    """Trains for `steps` on one batch, and offers `scalars` extra numbers at each."""

    batch_size = 16

    def __init__(self, steps: int, scalars: int, realistic: bool = False) -> None:
        torch.manual_seed(0)
        if realistic:
            from torchvision.models import resnet18

            self.model, inputs = resnet18(num_classes=10), torch.randn(16, 3, 32, 32)
        else:
            self.model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
            inputs = torch.randn(16, 64)
        self.batch = inputs, torch.randint(10, (16,))
        # A large model's own time varies by more than any logger adds, so it is taken out.
        kind = _TimedSGD if realistic else torch.optim.SGD
        self.optimizer = kind(self.model.parameters(), 0.001, momentum=0.9)
        self.loss = nn.functional.cross_entropy
        self.steps, self.step = steps, 0
        self._names = [f"m{index}" for index in range(scalars)]
        self.stamps: list[float] = []

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        for self.step in range(1, self.steps + 1):  # noqa: B020
            self.stamps.append(time.perf_counter() - getattr(self.optimizer, "computing", 0.0))
            yield self.batch

    def extras(self) -> dict[str, float]:
        return dict.fromkeys(self._names, float(self.step))

    def seconds_a_step(self) -> float:
        """Wall time, with whatever else was running."""
        stamps = self.stamps[-self.steps :][WARM_UP:]
        return (stamps[-1] - stamps[0]) / (len(stamps) - 1)
