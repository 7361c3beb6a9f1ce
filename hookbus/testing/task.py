"""A tiny training job that every trainer can run, and the stream that it must give."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from hookbus.bus import Bus

_OPTIONAL = re.compile(
    r"\w+/(runtime|samples_per_second|steps_per_second|model_preparation_time)"
    r"|train/(epoch|total_flos|loss_(interval|overall|smooth))|grad/norm"
)


class Task:
    """Is a tiny classification job with dropout, batch norm and shuffling, seeded when made.

    Train `model` on `train_loader` with `loss(model(x), y)` and `make_optimizer(parameters)`,
    for `epochs` epochs and `accumulate` batches an update, and validate after each epoch.
    """

    batch_size = 8
    epochs = 2
    lr = 0.1

    def __init__(self, accumulate: int = 1, noisy: bool = True, **loader_options: Any) -> None:
        import torch
        from torch import nn
        from torch.utils.data import DataLoader, TensorDataset

        torch.manual_seed(0)
        inputs = torch.randn(84, 6)
        labels = (inputs @ torch.randn(6, 3)).argmax(1)
        noise = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
        self.model = nn.Sequential(nn.Linear(6, 16), *noise, nn.Tanh(), nn.Linear(16, 3))
        train, val = (
            TensorDataset(inputs[:64], labels[:64]),
            TensorDataset(inputs[64:], labels[64:]),
        )
        self.train_loader = DataLoader(train, self.batch_size, shuffle=noisy, **loader_options)
        self.val_loader = DataLoader(val, self.batch_size)
        self.accumulate = accumulate
        self.error: BaseException | None = None
        self.calls_until_error = self.batches_trained = 0

    def make_optimizer(self, parameters: Any) -> Any:
        import torch

        return torch.optim.SGD(parameters, lr=self.lr, momentum=0.9, weight_decay=0.01)

    def loss(self, scores: Any, labels: Any) -> Any:
        from torch.nn.functional import cross_entropy

        if self.error is not None and scores.requires_grad:
            self.calls_until_error -= 1
            if self.calls_until_error < 0:
                error, self.error = self.error, None
                raise error
        self.batches_trained += scores.requires_grad
        return cross_entropy(scores, labels)

    def fail(self, error: BaseException, after: int) -> None:
        """Raise once, in the training batch that follows `after` good ones."""
        self.error, self.calls_until_error = error, after

    def weights(self) -> list[list[float]]:
        return [tensor.flatten().tolist() for tensor in self.model.state_dict().values()]

    def train_by_hand(self) -> dict[str, list[tuple[int, float]]]:
        """Return the stream that every adapter must give, from a loop that knows no hookbus."""
        import torch

        optimizer, step, losses = self.make_optimizer(self.model.parameters()), 0, []
        settings = {"optim/lr": self.lr, "optim/momentum": 0.9, "optim/weight_decay": 0.01}
        stream: dict[str, list[tuple[int, float]]] = {}
        for epoch in range(self.epochs):
            self.model.train()
            for inputs, labels in self.train_loader:
                loss = self.loss(self.model(inputs), labels)
                (loss / self.accumulate).backward()
                losses.append(loss.item())
                if len(losses) == self.accumulate:
                    optimizer.step()
                    optimizer.zero_grad()
                    step += 1
                    values = {"train/loss": sum(losses) / len(losses), "epoch": epoch, **settings}
                    for name, value in values.items():
                        stream.setdefault(name, []).append((step, value))
                    losses = []
            self.model.eval()
            with torch.no_grad():
                sums = [self.loss(self.model(x), y).item() * len(y) for x, y in self.val_loader]
            count = sum(len(y) for _, y in self.val_loader)
            stream.setdefault("val/loss", []).append((step, sum(sums) / count))
        return stream


def assert_same_stream(
    found: Mapping[str, Sequence[tuple[int, float]]],
    expected: Mapping[str, Sequence[tuple[int, float]]],
) -> None:
    """Compare two streams, apart from the summaries and timings that only some trainers report."""
    names = sorted(name for name in found if name in expected or not _OPTIONAL.fullmatch(name))
    assert names == sorted(expected), f"the names are {names}"
    for name, points in expected.items():
        steps = [step for step, _ in found[name]]
        assert steps == [step for step, _ in points], f"the steps of {name} are {steps}"
        for (step, value), (_, wanted) in zip(found[name], points, strict=True):
            close = math.isclose(value, wanted, rel_tol=1e-4, abs_tol=1e-7)
            assert close, f"{name} at step {step} is {value}, not {wanted}"


@dataclass
class Rig:
    """Holds a trainer that is ready to run a task."""

    trainer: Any
    fit: Callable[[], object]
    wrap_options: Mapping[str, Any] = field(default_factory=dict)
    fit_args: Sequence[Any] = ()
    """What `find_lr` takes after the trainer."""


def bus_in(folder: Path, **options: Any) -> Bus:
    """Return a strict bus whose run is kept under `folder`."""
    with mock.patch.dict("os.environ", HOOKBUS_DIR=str(folder / ".hookbus")):
        return Bus(**{"strict": True, "close_timeout": 120, **options})
