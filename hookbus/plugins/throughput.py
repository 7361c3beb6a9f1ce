"""Logs samples per second, time spent waiting for data, and peak memory."""

import sys
import time
from typing import Any

from hookbus.errors import expect_count
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.torchkit import batch_size, world_size


class Throughput:
    """Measures training alone, over `every` steps and at each epoch's end.

    Waiting for data is the time from one batch's end to the next one's start.
    """

    def __init__(self, every: int = 50) -> None:
        expect_count("every", every)
        self._every = every
        self._mark = 0.0
        self._logged_at = -1
        self._reset()

    def _reset(self) -> None:
        self._samples, self._batches, self._waiting, self._working = 0, 0, 0.0, 0.0

    def _lap(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before

    @hookimpl
    def epoch_start(self) -> None:
        self._lap()

    @hookimpl
    def evaluation_end(self) -> None:
        self._lap()

    @hookimpl
    def batch_start(self, loop: Loop) -> None:
        if not loop.evaluating:
            self._waiting += self._lap()

    @hookimpl
    def batch_end(self, loop: Loop, batch: Any) -> None:
        if not loop.evaluating:
            self._working += self._lap()
            self._samples += batch_size(batch) or 0
            self._batches += 1
            if loop.step % self._every == 0:
                self._log(loop)

    @hookimpl
    def epoch_end(self, loop: Loop) -> None:
        self._log(loop)

    def _log(self, loop: Loop) -> None:
        if not self._batches or loop.step in (0, self._logged_at):
            return
        seconds = self._waiting + self._working
        values = {
            "throughput/batches_per_second": self._batches / seconds,
            "throughput/data_wait_seconds": self._waiting / self._batches,
            "throughput/data_wait_fraction": self._waiting / seconds,
            **_peak_memory(),
        }
        if self._samples:
            values["throughput/samples_per_second"] = self._samples * world_size() / seconds
        self._logged_at = loop.step
        self._reset()
        loop.bus.log(values)


def _peak_memory() -> dict[str, float]:
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    peaks = {"memory/peak_host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        peaks["memory/peak_gpu_mib"] = cuda.max_memory_allocated() / 2**20
    return peaks
