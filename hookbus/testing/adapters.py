"""What every adapter must do."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from hookbus._journal.runs import read_run
from hookbus.bus import Bus
from hookbus.lr.finder import find_lr
from hookbus.plugins.watch import Watch
from hookbus.testing.recording import RecordingPlugin

_OPTIONAL = re.compile(
    r"\w+/(runtime|samples_per_second|steps_per_second|model_preparation_time)"
    r"|train/(epoch|total_flos|loss_(interval|overall|smooth))|grad/norm"
)


class Task:
    """A tiny classification job with dropout, batch norm and shuffling, seeded on creation.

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
        self.calls_until_error = 0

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
        return cross_entropy(scores, labels)

    def fail(self, error: BaseException, after: int) -> None:
        """Raise once, in the training batch that follows `after` good ones."""
        self.error, self.calls_until_error = error, after

    def weights(self) -> list[list[float]]:
        return [tensor.flatten().tolist() for tensor in self.model.state_dict().values()]

    def train_by_hand(self) -> dict[str, list[tuple[int, float]]]:
        """The stream that every adapter must give, from a plain loop that knows no hookbus."""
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
    """A trainer that is ready to run a task."""

    trainer: Any
    fit: Callable[[], object]
    wrap_options: Mapping[str, Any] = field(default_factory=dict)
    fit_args: Sequence[Any] = ()
    """What `find_lr` takes after the trainer."""


class AdapterSuite(ABC):
    """Subclass this as `TestMyAdapter`, and implement `rig`."""

    finds_rates: ClassVar[bool] = True
    """False for an adapter with no `run_quietly`."""

    @abstractmethod
    def rig(self, task: Task, folder: Path) -> Rig:
        """Set a trainer up for the task. It may write under `folder`."""

    @contextmanager
    def _wrapped(self, rig: Rig, folder: Path, *plugins: object) -> Iterator[Bus]:
        with mock.patch.dict("os.environ", HOOKBUS_DIR=str(folder / ".hookbus")):
            bus = Bus(plugins=plugins, strict=True)
        with bus:
            assert bus.wrap(rig.trainer, **rig.wrap_options) is rig.trainer
            yield bus

    def _stream(self, bus: Bus) -> dict[str, list[tuple[int, float]]]:
        scalars = read_run(bus.path).scalars
        return {name: list(zip(s.steps, s.values, strict=True)) for name, s in scalars.items()}

    def test_the_stream_is_that_of_a_loop_written_by_hand(self, tmp_path: Path) -> None:
        for accumulate in (1, 4):
            rig, spy = self.rig(Task(accumulate, noisy=False), tmp_path), RecordingPlugin()
            with self._wrapped(rig, tmp_path, spy) as bus:
                bus.wrap(rig.trainer, **rig.wrap_options)  # As a notebook cell that is run again.
                rig.fit()
            assert_same_stream(self._stream(bus), Task(accumulate, noisy=False).train_by_hand())
            assert spy.unclosed() == []
            assert [hook for hook, _, _ in spy.calls].count("epoch_start") == Task.epochs

    def test_wrapping_and_watching_change_no_bit_of_training(self, tmp_path: Path) -> None:
        plain = Task()
        self.rig(plain, tmp_path).fit()
        task = Task()
        rig = self.rig(task, tmp_path)
        with self._wrapped(rig, tmp_path, Watch(every=4)) as bus:
            rig.fit()
        assert task.weights() == plain.weights()
        assert [step for step, _ in self._stream(bus)["grad/norm"]] == [4, 8, 12, 16]

    def test_an_exception_passes_through_and_closes_every_scope(self, tmp_path: Path) -> None:
        task, spy, error, caught = Task(), RecordingPlugin(), ArithmeticError("planted"), None
        rig = self.rig(task, tmp_path)
        task.fail(error, after=3)
        try:
            with self._wrapped(rig, tmp_path, spy) as bus:
                rig.fit()
        except ArithmeticError as raised:
            caught = raised
        assert caught is error
        assert spy.unclosed() == []
        assert read_run(bus.path).status == "failed"
        assert [step for step, _ in self._stream(bus)["train/loss"]] == [1, 2, 3]

    def test_a_rate_search_leaves_no_trace_even_if_interrupted(self, tmp_path: Path) -> None:
        plain = Task()
        self.rig(plain, tmp_path).fit()
        task = Task()
        rig = self.rig(task, tmp_path)
        if self.finds_rates:
            options = {**rig.wrap_options, "progress": False}
            for error in (ArithmeticError("planted"), KeyboardInterrupt()):
                task.fail(error, after=5)
                try:
                    find_lr(rig.trainer, *rig.fit_args, budget=60, **options)
                except type(error):
                    continue
                raise AssertionError(f"find_lr swallowed {error!r}")
            first, second = (
                find_lr(rig.trainer, *rig.fit_args, budget=60, **options) for _ in "12"
            )
            assert repr(first.history) == repr(second.history)
            assert 0 < len(first.history["lr"]) <= 60
        rig.fit()
        assert task.weights() == plain.weights()
