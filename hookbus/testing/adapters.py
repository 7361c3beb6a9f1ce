"""What every adapter must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from hookbus.bus import Bus
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.lr.finder import find_lr
from hookbus.plugins.watch import Watch
from hookbus.runs import read_run
from hookbus.testing.recording import RecordingPlugin
from hookbus.testing.task import Rig, Task, assert_same_stream, bus_in


class _Stop:
    """Stops the fit the first time that `hook` is called at or after `step`."""

    def __init__(self, hook: str, step: int) -> None:
        def stop(loop: Loop) -> None:
            if loop.step >= step:
                loop.stop("planted")

        vars(self)[hook] = hookimpl(stop)


class AdapterSuite(ABC):
    """Subclass this as `TestMyAdapter`, and implement `rig`."""

    finds_rates: ClassVar[bool] = True
    """False for an adapter with no `run_quietly`."""

    @abstractmethod
    def rig(self, task: Task, folder: Path) -> Rig:
        """Set a trainer up for the task. It may write under `folder`."""

    @contextmanager
    def _wrapped(self, rig: Rig, folder: Path, *plugins: object) -> Iterator[Bus]:
        with bus_in(folder, plugins=plugins) as bus:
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

    def test_a_plugin_stops_it_before_the_next_batch_or_evaluation(self, tmp_path: Path) -> None:
        cases = [("fit_start", 0, 0), ("step_end", 3, 0), ("step_end", 8, 0), ("epoch_end", 8, 1)]
        for hook, step, evaluations in cases:
            task, spy = Task(), RecordingPlugin()
            rig = self.rig(task, tmp_path)
            with self._wrapped(rig, tmp_path, _Stop(hook, step), spy) as bus:
                rig.fit()
            calls, where = [name for name, _, _ in spy.calls], f"after a stop in {hook} at {step}"
            assert task.batches_trained == step, f"{task.batches_trained} batches ran, {where}"
            assert calls.count("evaluation_start") == evaluations, f"it evaluated {where}"
            assert calls.count("epoch_start") == (step > 0), f"an epoch began {where}"
            assert spy.unclosed() == []
            assert read_run(bus.path).stop_reason == "planted"

    def test_closing_the_bus_detaches_it(self, tmp_path: Path) -> None:
        task, spy = Task(), RecordingPlugin()
        rig = self.rig(task, tmp_path)
        before = set(vars(rig.trainer))
        with self._wrapped(rig, tmp_path, spy):
            pass
        assert set(vars(rig.trainer)) <= before, "attributes were left on the trainer"
        rig.fit()  # A strict bus that is closed raises if it is told of this.
        assert (task.batches_trained, spy.calls) == (16, [])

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
