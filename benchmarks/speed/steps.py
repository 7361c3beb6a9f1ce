"""The wall time that logging adds to a training step, with couriers and uploaders running."""

import gc
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import hookbus
from benchmarks.speed import natives
from benchmarks.speed.fits import FITS
from benchmarks.speed.measuring import alternate, header, ms, ratio
from benchmarks.speed.workload import WARM_UP, Workload
from tests.support import processes, trackers

BLOCK_SECONDS = 1.5
"""Three of a courier's polls, so that it is at work while the clock runs."""
MOST_POINTS = 25_000
REALISTIC_STEPS = 16
TITLES = ("Job", "Tracker", "Bare step", "Native adds", "hookbus adds", "Times less")


class Contender:
    def __init__(
        self,
        framework: str,
        scalars: int,
        realistic: bool,
        native: str | None = None,
        sinks: Sequence[str] = (),
    ) -> None:
        self._fit, self._scalars, self._realistic = FITS[framework], scalars, realistic
        self._native, self._trackers = native, [native] if native else sinks
        self._folder = Path(tempfile.mkdtemp(dir=".")).resolve()
        self._bus = (
            hookbus.Bus(
                [sink(name, self._folder) for name in sinks], strict=True, close_timeout=300
            )
            if sinks
            else None
        )
        self._expected: Counter[float] = Counter()
        self._steps = WARM_UP + (4 if realistic or scalars > 100 else 30)
        timed = min(BLOCK_SECONDS / self(), MOST_POINTS / scalars)
        self._steps = WARM_UP + (REALISTIC_STEPS if realistic else max(round(timed), 5))

    def __call__(self) -> float:
        job = Workload(self._steps, self._scalars, self._realistic)
        gc.collect()
        gc.freeze()  # One pass over every framework's objects would outweigh a block's logging.
        self._fit(job, self._bus, self._native, self._folder)
        if self._bus:
            self._bus.flush()  # So that its courier does not slow the next contender.
        self._expected.update(map(float, range(1, self._steps + 1)))
        return job.seconds_a_step()

    def check_delivery(self) -> None:
        """The tracker's own reader must find the last extra scalar of every step."""
        if self._bus:
            self._bus.close()
        for name in self._trackers:
            if name == "mlflow-server":
                continue  # Shared by two contenders, so `compare` checks it.
            found = delivered(name.partition("-")[0], self._folder, self._scalars)
            assert found == self._expected, f"{name} lacks points, native={self._native}"

    @property
    def expected(self) -> Counter[float]:
        return self._expected


def sink(name: str, folder: Path) -> object:
    if name.startswith("mlflow"):
        return hookbus.sink("mlflow", tracking_uri=natives.mlflow_uri(folder))
    return trackers.sink(name, folder)


def delivered(tracker: str, place: Path | str, scalars: int) -> Counter[float]:
    if tracker == "aim":
        trackers.index_aim(place)
    last = f"m{scalars - 1}"
    runs = trackers.read(tracker, place, only=lambda name: re.split("[/ ]", name)[-1] == last)
    return Counter(value for run in runs for points in run.scalars.values() for _, value in points)


def compare(
    framework: str,
    names: Sequence[str],
    rounds: int,
    scalars: int = 10,
    realistic: bool = False,
    together: bool = False,
) -> Iterator[Sequence[str]]:
    job = (framework, scalars, realistic)
    contenders = {"bare": Contender(*job)}
    for name in names:
        contenders[f"native {name}"] = Contender(*job, native=name)
        contenders[name] = Contender(*job, sinks=[name])
    if together:
        contenders["all"] = Contender(*job, sinks=names)
    times = alternate(contenders, rounds)
    for contender in contenders.values():
        contender.check_delivery()
    if "mlflow-server" in names:
        both = contenders["mlflow-server"].expected + contenders["native mlflow-server"].expected
        assert delivered("mlflow", os.environ["BENCHMARK_MLFLOW_URL"], scalars) == both
    added = {
        name: [t - b for t, b in zip(found, times["bare"], strict=True)]
        for name, found in times.items()
    }
    label = f"{framework}, {scalars:,}" + ", ResNet-18" * realistic
    for name in names:
        theirs, ours = added[f"native {name}"], added[name]
        yield label, name, ms(times["bare"]), ms(theirs), ms(ours), ratio(theirs, ours)
    if together:
        yield label, "all four", ms(times["bare"]), "", ms(added["all"]), ""


def every_pair(rounds: int) -> Iterator[Sequence[str]]:
    yield from header(*TITLES)
    for framework in FITS:
        yield from compare(framework, trackers.TRACKERS, rounds, together=framework == "ignite")


def other_sizes(rounds: int) -> Iterator[Sequence[str]]:
    yield from header(*TITLES)
    for scalars, realistic in ((1, False), (1000, False), (10, True)):
        yield from compare("ignite", trackers.TRACKERS, rounds, scalars, realistic)
    yield from compare("ignite", ["mlflow-async"], rounds)
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    with processes.mlflow_server(folder) as url:
        os.environ["BENCHMARK_MLFLOW_URL"] = url
        try:
            yield from compare("ignite", ["mlflow-server"], rounds)
        finally:
            del os.environ["BENCHMARK_MLFLOW_URL"]
