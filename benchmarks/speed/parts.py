"""Where a step's added time goes, beside the least that a logger with a journal could do."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

import hookbus
from benchmarks.speed.fits import FITS
from benchmarks.speed.measuring import alternate, header, ms
from benchmarks.speed.workload import Workload
from hookbus_lightning.private import step_values


class OneAppend:
    """Takes a bus's place: one callback reads the step's values and appends one line."""

    def __init__(self) -> None:
        self._file = os.open("floor.jsonl", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def _append(self, values: dict[str, float]) -> None:
        os.write(self._file, msgspec.json.encode(values) + b"\n")

    def wrap(self, trainer: Any, **_: Any) -> Any:
        from ignite.engine import Engine, Events
        from lightning.pytorch.callbacks import LambdaCallback

        def after_batch(*_: Any) -> None:
            self._append({x.name: x.value.item() for x in step_values(trainer, {})})

        if isinstance(trainer, Engine):
            trainer.on(Events.ITERATION_COMPLETED)(lambda: self._append(trainer.state.output))
        else:
            trainer.callbacks.append(LambdaCallback(on_train_batch_end=after_batch))
        return trainer


def parts(rounds: int) -> Iterator[Sequence[str]]:
    def step_time(framework: str, steps: int, logger: Any) -> float:
        job = Workload(steps, scalars=10)
        FITS[framework](job, logger, None, Path.cwd())
        return job.seconds_a_step()

    yield from header("Job", "One append", "A bus without schedule logging", "A bus")
    for framework, steps in (("ignite", 500), ("lightning", 60)):
        with hookbus.Bus(schedule=False) as lean, hookbus.Bus() as full:
            loggers = {"bare": None, "append": OneAppend(), "lean": lean, "full": full}
            timers = {n: partial(step_time, framework, steps, x) for n, x in loggers.items()}
            bare, *others = alternate(timers, rounds * 5).values()
        added = [[t - b for t, b in zip(times, bare, strict=True)] for times in others]
        yield f"{framework}, 10", *map(ms, added)
